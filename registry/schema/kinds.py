"""Kinds of model, data, algorithm and schedule: the decorator that registers one, and the table of their tags."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

import attrs

from registry.schema.fields import ConfigError, Tagged, is_storable, setting, tag
from robots.named import LIST_THE_FILE, Named

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])

_caches: list[Any] = []


class Kind(Tagged):
    """A section of a config whose class can be chosen. Each direct subclass has a table of its own registered kinds."""

    __slots__ = ()
    registered: ClassVar[Named[type[Any]]]
    if TYPE_CHECKING:
        type: str

    def __init_subclass__(cls, noun: str = "") -> None:
        if noun:
            cls.registered = Named(f"kind of {noun}", error=ConfigError)

    @classmethod
    def named(cls, name: str) -> Callable[..., Self]:
        """The registered subclass whose tag is `name`."""
        return cls.registered.find(name, f"Known: {', '.join(sorted(cls.registered))}. Is it your own? {LIST_THE_FILE}")

    @classmethod
    def code_on(cls, backend: str) -> Any:
        """The class's `on_torch` or `on_jax`, or None. A subclass that sets one of the two inherits neither."""
        owner = next((own for own in cls.__mro__ if {"on_torch", "on_jax"} & vars(own).keys()), cls)
        return getattr(owner, f"on_{backend}") if f"on_{backend}" in vars(owner) else None

    def tiny(self) -> Self:
        """This section as `--tiny` runs it: small enough for a laptop, and without a download.

        By default the section stays as it is.
        """
        return self


@dataclass_transform(kw_only_default=True, frozen_default=True)
def section(cls: Class) -> Class:
    """Makes a class of settings frozen and keyword-only. A field with a plain default becomes a `setting`."""
    annotations = inspect.get_annotations(cls)
    for name, value in list(vars(cls).items()):
        if isinstance(value, _FIELD) and name not in annotations:
            raise ConfigError(f"{cls.__name__}.{name} needs a type, as in `{name}: int = ...`.")
    for name, annotation in annotations.items():
        if "ClassVar" not in str(annotation) and not isinstance(default := vars(cls).get(name, attrs.NOTHING), _FIELD):
            setattr(cls, name, setting(default, ""))
    made: Any = attrs.resolve_types(attrs.frozen(cls, kw_only=True))
    for field in attrs.fields(made):
        if not (field.metadata and is_storable(field.type)):
            raise ConfigError(
                f"{cls.__name__}.{field.name} cannot be stored as JSON. Declare it with registry.setting, as a bool, "
                "int, float, str or Literal of texts, or as a tuple[T, ...] of one of these, with or without None."
            )
    return made


@dataclass_transform(kw_only_default=True, frozen_default=True)
def kind(name: str) -> Callable[[Class], Class]:
    """Registers a subclass of `ModelConfig`, `DataConfig`, `AlgorithmConfig` or `Schedule`, so that configs take it.

    The class becomes frozen and keyword-only, and gets a field `type` whose value is `name`. That tag is what
    `config.json` stores and what a flag such as `--model.type` takes. A user's tag has a prefix, as in "my_lab.conv".
    """
    if not isinstance(name, str):
        raise ConfigError('A kind is registered under a tag: @registry.kind("my_lab.conv").')

    def register(cls: Class) -> Class:
        if not (isinstance(cls, type) and issubclass(cls, Kind)):
            raise ConfigError(f"The kind {name!r} must subclass ModelConfig, DataConfig, AlgorithmConfig or Schedule.")
        if not (cls.__module__.startswith("registry.") or all(name.partition("."))):
            raise ConfigError(f"The tag {name!r} needs a prefix of your own, as in 'my_lab.{name.strip('.')}'.")
        cls.__annotations__ = {"type": Literal[name], **inspect.get_annotations(cls)}
        cls.type = tag(name)
        made = section(cls)
        made.registered.add(name, made, made)
        forget_derived_tables()
        return made

    return register


def until_next_kind(function: Function) -> Function:
    """Caches a function whose result depends on which kinds are registered."""
    _caches.append(cached := functools.cache(function))
    return cached  # type: ignore[return-value]


def forget_derived_tables() -> None:
    """Clear the caches of `until_next_kind`, after a kind has been registered."""
    for cache in _caches:
        cache.cache_clear()


def kinds(annotation: Any) -> dict[str, type]:
    """The tagged classes that a field may hold, by tag."""
    if isinstance(annotation, type) and issubclass(annotation, Kind):
        return dict(annotation.registered)
    has_tag = attrs.has(annotation) and "type" in attrs.fields_dict(annotation)
    return {attrs.fields(annotation).type.default: annotation} if has_tag else {}


_FIELD = type(attrs.field())
