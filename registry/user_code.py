"""Runs a user's config files, with errors that name their file and line."""

import contextlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from registry.project import VARIABLE, Project, as_frozen
from registry.schema import ConfigError
from robots.errors import Findings, UserError

_OUR_FOLDERS = (*(f"{Path(__file__).parents[1] / name}/" for name in ("registry", "robots", "trainers")), "<")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))

config_modules: list[types.ModuleType] = []
"""The modules of the files that were run."""


def load(project: Project) -> None:
    findings = Findings(ConfigError)
    # In a job, an installed project's own folders lead to the frozen code too.
    own = [Path(entry).absolute().is_relative_to(project.root) for entry in sys.path]
    sys.path[:] = [
        str(as_frozen(Path(entry))) if is_own and entry else entry for entry, is_own in zip(sys.path, own, strict=True)
    ]
    for source in dict.fromkeys(project.configs):
        with findings.check():
            _load(as_frozen(source) if isinstance(source, Path) else source, as_frozen(project.root))
    findings.raise_if_any()


@contextlib.contextmanager
def blaming(call: str) -> Iterator[None]:
    """Turns whatever the user's code raises in the block into one error that names `call`, the file and the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place, cause = place_of(error), str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{call} raised {type(error).__name__}{f' at {place}' * bool(place)}: {cause}.") from error


def _load(source: Path | str, root: Path) -> None:
    where = f"Correct {VARIABLE}, or configs under [tool.trainbook] in pyproject.toml."
    if isinstance(source, Path) and not source.is_file():
        raise ConfigError(f"The config file {source} does not exist. {where}")
    # Last on the path, so that a file of theirs never hides a library.
    if (folder := str(source.parent if isinstance(source, Path) else root)) not in sys.path:
        sys.path.append(folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints must not end up in a command's JSON
            _run_file(source) if isinstance(source, Path) else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no config module {source!r}. {where}") from error
        cause = error.msg if isinstance(error, SyntaxError) else error
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise ConfigError(f"{place_of(error) or source}: {kind}{cause}") from error


def _run_file(file: Path) -> None:
    """Run a config file once, also if the user's program or another config file imports it before or after."""
    if _is_among(file, sys.modules.values()):
        return
    module = types.ModuleType(file.stem)
    module.__file__ = str(file)
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() and file.stem not in sys.modules else None
    importable = spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file
    if not importable:  # another module has its name
        module.__name__ = f"trainbook config {file}"
    sys.modules[module.__name__] = module
    config_modules.append(module)
    # From the source: Python's bytecode cache misses an edit that keeps the size within the same second.
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)


def _is_among(file: Path, modules: Iterable[object]) -> bool:
    paths = [vars(module).get("__file__") for module in list(modules) if isinstance(module, types.ModuleType)]
    return any(isinstance(path, str) and path.endswith(file.name) and Path(path).resolve() == file for path in paths)


def place_of(error: BaseException) -> str | None:
    """The file and line to blame: the innermost of the user's own code, or else of an installed module."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OUR_FOLDERS)
    ]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    frames = own or [frame for frame in frames if frame.name == "<module>"]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
