"""Follows a name through a user's Python files, to every statement that decides what the name stands for.

The files are parsed and never run. So this needs no framework, and finds the same in every checkout.
"""

import ast
import contextlib
import dis
import importlib.machinery
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from robots.named import OUR_PACKAGES

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)

Dotted = tuple[str, ...]


class Module(NamedTuple):
    """A Python file, and the package to which its relative imports refer."""

    file: Path
    package: str = ""


class _Statement(NamedTuple):
    """A statement at the top of a module.

    Attributes:
        binds: The module's names that it assigns, or whose values it may change.
        reads: The module's names that it uses, each with the attributes that it takes of them.
        imports: What each name stands for that it imports, at any depth. A star is a name too.
    """

    node: ast.stmt
    binds: set[str]
    reads: list[Dotted]
    imports: list[tuple[str, Dotted]]


class Sources:
    """Yields the text of each deciding statement once. A library's code is not read: it counts by its name.

    Args:
        packages: Packages that are the user's even if they are installed.
        folders: Where modules are looked for after `sys.path`.
        ignored: The members that are left out of classes, by the class's name.
    """

    def __init__(self, packages: Collection[str], folders: Sequence[str], ignored: Mapping[str, Collection[str]]):
        self._packages, self._folders, self._ignored = packages, folders, ignored
        self._statements: dict[Module, list[_Statement]] = {}
        self._seen: set[object] = set()

    def is_users(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        is_installed = file.startswith(_LIBRARY_FOLDERS) or "-packages/" in file
        is_own = package in self._packages and package not in sys.stdlib_module_names
        return package not in OUR_PACKAGES and (is_own or not is_installed)

    def defines(self, module: Module, name: str) -> bool:
        return any(name in statement.binds for statement in self._read(module))

    def is_new(self, key: object) -> bool:
        """Whether `key` is met for the first time."""
        return not (key in self._seen or self._seen.add(key))  # type: ignore[func-returns-value]

    def of_name(self, module: Module, dotted: Dotted) -> Iterator[str]:
        """The code behind a module's name with its attributes. Without a name, that is all of the module."""
        if not self.is_new((module, dotted)):
            return
        statements = self._read(module)
        deciding = [own for own in statements if not dotted or dotted[0] in own.binds]
        for statement in deciding:
            wanted = [dotted] if dotted else [(name,) for name, _ in statement.imports]
            if not isinstance(statement.node, _IMPORTS) and self.is_new(statement.node):
                yield _text(statement.node)
                yield from (part for read in statement.reads for part in self.of_name(module, read))
                wanted += _chains(statement.node)
            for name, target in statement.imports:
                yield from (part for own in wanted if own[0] == name for part in self.of_import((*target, *own[1:])))
        stars = [target for statement in statements for name, target in statement.imports if name == "*"]
        yield from (part for target in stars if not deciding for part in self.of_import((*target, *dotted)))

    def of_import(self, dotted: Dotted) -> Iterator[str]:
        """The code behind an absolute dotted path."""
        spec, depth = self._find(dotted[0]), 1
        while spec and spec.submodule_search_locations and depth < len(dotted):
            inner = importlib.machinery.PathFinder.find_spec(dotted[depth], list(spec.submodule_search_locations))
            if inner is None or (spec.origin and not self.is_users(dotted[0], spec.origin)):
                break
            spec, depth = inner, depth + 1
        if spec and spec.origin and spec.origin.endswith(".py") and self.is_users(dotted[0], spec.origin):
            package = dotted[: depth if spec.submodule_search_locations else depth - 1]
            yield from self.of_name(Module(Path(spec.origin), ".".join(package)), dotted[depth:])
        else:
            yield ".".join(dotted)

    def _find(self, package: str) -> importlib.machinery.ModuleSpec | None:
        with contextlib.suppress(ValueError):  # a config file that has been run has no spec
            if spec := importlib.util.find_spec(package):
                return spec
        return importlib.machinery.PathFinder.find_spec(package, [*sys.path, *self._folders])

    def _read(self, module: Module) -> list[_Statement]:
        if module not in self._statements:
            self._statements[module] = []
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # whoever runs the file reports that
                _strip(tree := ast.parse(module.file.read_bytes()), self._ignored)
                imported = {name for own in tree.body if isinstance(own, _IMPORTS) for name, _ in _imports(own, module)}
                self._statements[module] = [_statement(node, module, imported) for node in tree.body]
        return self._statements[module]


def _strip(tree: ast.Module, ignored: Mapping[str, Collection[str]]) -> None:
    """Remove what does not run: docstrings and annotations. The `ignored` members of classes go too."""
    for node in ast.walk(tree):
        if isinstance(node, (*_SCOPES, ast.Module)):
            left_out = ignored.get(node.name, ()) if isinstance(node, ast.ClassDef) else ()
            node.body = [
                own
                for own in node.body
                if not (isinstance(own, ast.Expr) and isinstance(own.value, ast.Constant))
                and getattr(own, "name", getattr(getattr(own, "target", None), "id", None)) not in left_out
                and not isinstance(own, ast.Pass)
            ] or [ast.Pass()]
        if isinstance(node, ast.AnnAssign):
            node.annotation = ast.Constant(None)
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.returns = None
    ast.fix_missing_locations(tree)


def _statement(node: ast.stmt, module: Module, imported: Collection[str]) -> _Statement:
    """Python's compiler tells which names are the module's, and which belong to a function."""
    code = compile(ast.Module([node], []), "", "exec", dont_inherit=True)
    steps = list(_instructions(code))
    binds = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
    binds |= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    binds |= {name for name, is_call in _changed(node) if not (is_call and name in imported)}
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return _Statement(node, binds, [own for own in _chains(node) if own[0] in read], list(_imports(node, module)))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    yield from (step for own in code.co_consts if isinstance(own, types.CodeType) for step in _instructions(own))


def _changed(node: Any) -> Iterator[tuple[str, bool]]:
    """The names whose values a statement may change in place, and whether it does so by calling a method."""
    calls = [node.value] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", [])
    methods = [own for call in calls if isinstance(own := getattr(call, "func", call), ast.Attribute)]
    is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    for part in [node] if is_store else methods:
        while isinstance(part, ast.Attribute | ast.Subscript):
            part = part.value
        yield from [(part.id, not is_store)] if isinstance(part, ast.Name) else ()
    for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
        yield from _changed(child)


def _chains(node: ast.AST) -> list[Dotted]:
    """Each name under `node`, with the attributes that are taken of it."""
    attributes: Dotted = ()
    while isinstance(node, ast.Attribute):
        attributes, node = (node.attr, *attributes), node.value
    if isinstance(node, ast.Name):
        return [(node.id, *attributes)]
    return [chain for child in ast.iter_child_nodes(node) for chain in _chains(child)]


def _imports(statement: ast.stmt, module: Module) -> Iterator[tuple[str, Dotted]]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            for alias in node.names:
                path = tuple(alias.name.split("."))
                yield (alias.asname, path) if alias.asname else (path[0], path[:1])
        elif isinstance(node, ast.ImportFrom):
            above = module.package.split(".")[: module.package.count(".") + 2 - node.level] if node.level else []
            base = tuple(filter(None, (*above, *(node.module or "").split("."))))
            for alias in node.names:
                yield alias.asname or alias.name, base if alias.name == "*" else (*base, alias.name)


def _text(node: Any) -> str:
    """A tree as text, without the empty fields that each release of Python adds."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = [f"{name}={_text(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({','.join(fields)})"
    return f"[{','.join(map(_text, node))}]" if isinstance(node, list) else repr(node)
