"""Resolves pointers: texts such as "trainers.models.pi0.family:Pi0", by which a config's class names its code."""

import pkgutil
from typing import Any

from robots.errors import UserError

Pointer = Any
"""The text "module:name", or the object itself."""


def resolve(pointer: Pointer) -> Any:
    """The object that a pointer names. Its module is imported now, if it was not before."""
    if not isinstance(pointer, str):
        return pointer
    try:
        return pkgutil.resolve_name(pointer)
    except (AttributeError, ImportError, ValueError) as error:
        raise UserError(
            f"{pointer!r} cannot be loaded: {error}. A pointer has the form 'module:name', and its module is installed "
            "or lies beside the config file."
        ) from error


def class_of(pointer: Pointer, interface: Any) -> Any:
    """The class that a pointer names, which must subclass `interface` and have all its methods."""
    if not (isinstance(found := resolve(pointer), type) and issubclass(found, interface)):
        raise UserError(f"{pointer!r} must be a subclass of {interface.__module__}.{interface.__name__}.")
    if lacking := sorted(getattr(found, "__abstractmethods__", ())):
        raise UserError(f"{found.__name__} lacks the method {' and '.join(lacking)}. Add it.")
    return found


def instance_of(pointer: Pointer, interface: Any) -> Any:
    """The object that a pointer names, which must fill `interface`. A class is called without arguments."""
    return found if isinstance(found := resolve(pointer), interface) else class_of(pointer, interface)()
