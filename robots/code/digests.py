"""The digest of a user's class or function: of its own code, and of all of the user's code that it uses.

Comments, docstrings, annotations, layout and unused definitions do not count. Code is read from its files. Only what
has none, as in a notebook, is read from its bytecode and from the present values of its constants.
"""

import dis
import hashlib
import sys
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from robots.code.sources import Module, Sources

_SCALARS = (bool, bytes, complex, float, int, str, types.NoneType)
_WRAPPED = ("func", "args", "keywords", "fget", "__func__", "__self__", "__wrapped__")

_known: dict[tuple[Any, ...], tuple[str, object]] = {}


class InFile(NamedTuple):
    """A function in a Python file that is not imported by name."""

    file: Path
    name: str


def digest(*things: Any, ignored: Collection[str] = ()) -> str:
    """16 hex digits for classes, functions, pointers such as "nets:Conv", and `InFile`s.

    Args:
        ignored: Members of the classes that do not count, such as fields whose values a config holds.
    """
    if (key := (*(id(thing) if callable(thing) else thing for thing in things), *ignored)) in _known:
        return _known[key][0]
    walk = _Walk(things, ignored)
    text = "\n".join(part for thing in things for part in walk.thing(thing))
    found = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
    # An object stays as it was imported, whatever becomes of its files. A notebook's names may be bound anew.
    if any(map(callable, things)) and not walk.has_read_bytecode:
        _known[key] = found, things
    return found


class _Walk:
    """Yields the parts of one digest."""

    def __init__(self, things: Collection[Any], ignored: Collection[str]) -> None:
        self._ignored, self.has_read_bytecode = ignored, False
        self._sources = Sources(
            {str(getattr(thing, "__module__", "")).partition(".")[0] for thing in things if callable(thing)},
            [str(thing.file.parent) for thing in things if isinstance(thing, InFile)],
            {own.__name__: ignored for thing in things for own in getattr(thing, "__mro__", ())},
        )

    def thing(self, thing: Any) -> Iterator[str]:
        if isinstance(thing, InFile):
            return self._sources.of_name(Module(thing.file), (thing.name,))
        if isinstance(thing, str):
            return self._sources.of_import(tuple(thing.replace(":", ".").split(".")))
        return self._values(thing)

    def _values(self, *values: Any) -> Iterator[str]:
        for value in values:
            if isinstance(value, _SCALARS):
                yield repr(value)
            elif isinstance(value, set | frozenset):
                yield from sorted(self._values(*value))
            elif isinstance(value, tuple):
                yield from self._values(*value)
            elif not self._sources.is_new(id(value)):
                continue
            elif isinstance(value, list | dict):
                yield from self._values(*(value.items() if isinstance(value, dict) else value))
            elif isinstance(value, types.ModuleType):
                yield from self._sources.of_import(tuple(value.__name__.split(".")))
            elif isinstance(value, type | types.FunctionType):
                yield from self._definition(value)
            elif hasattr(value, "tolist"):
                yield repr(value.tolist())
            else:  # a partial, a method, a property, or an object that is called
                own = (item for name, item in getattr(value, "__dict__", {}).items() if _is_constant(name, item))
                yield from self._values(type(value), *(getattr(value, name, None) for name in _WRAPPED), *own)

    def _definition(self, value: Any) -> Iterator[str]:
        name, home = value.__qualname__, sys.modules.get(value.__module__)
        file, outermost = getattr(home, "__file__", None), name.partition(".")[0]
        if value.__module__ in sys.builtin_module_names or (
            file and not self._sources.is_users(value.__module__, file)
        ):
            yield name
            return
        members = self._members(value) if isinstance(value, type) else {}
        module = Module(Path(file or ""), getattr(home, "__package__", None) or "")
        if is_in_file := file and self._sources.defines(module, outermost):
            yield from self._sources.of_name(module, (outermost,))
        elif isinstance(value, type):
            yield from self._values(*value.__bases__, *members.items())
        else:
            self.has_read_bytecode = True
            yield from self._bytecode(value.__code__, value)
            yield from self._values(value.__defaults__, value.__kwdefaults__)
        if "<locals>" in name or not is_in_file:  # a function has made it, and given it values
            cells = (cell for own in (value, *members.values()) for cell in getattr(own, "__closure__", None) or ())
            yield from self._values(*(item for cell in cells for item in _content(cell) if _is_constant("", item)))

    def _members(self, cls: type) -> dict[str, Any]:
        """What the body of a class has defined, without what Python and attrs have added."""
        return {
            name: member
            for name, member in vars(cls).items()
            if name not in (*self._ignored, "_abc_impl")
            and (not name.startswith("__") or name in ("__init__", "__call__", "__attrs_post_init__"))
            and not getattr(getattr(member, "__code__", None), "co_filename", "").startswith("<attrs")
        }

    def _bytecode(self, code: types.CodeType, function: Any) -> Iterator[str]:
        for step in dis.get_instructions(code):
            if isinstance(step.argval, types.CodeType):
                yield from self._bytecode(step.argval, function)
            elif step.opname != "NOP":
                is_jump = step.opcode in dis.hasjrel
                yield from self._values(step.opname, None if is_jump else step.argval)
            if step.opname == "LOAD_GLOBAL" and _is_constant(step.argval, own := function.__globals__.get(step.argval)):
                yield from self._values(own)


def _is_constant(name: str, value: object) -> bool:
    """Whether a value counts. Lists and the like count only under names in capitals, as others may be caches."""
    return name.isupper() or callable(value) or isinstance(value, (*_SCALARS, tuple, frozenset, types.ModuleType))


def _content(cell: types.CellType) -> list[Any]:
    return [] if cell == types.CellType() else [cell.cell_contents]
