"""Checks, without a network, that a folder holds what a config pins and what its own `SHA256SUMS` lists."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from robots.errors import abridged
from robots.files import read_text
from trainers.system import git
from trainers.system.assets import digests
from trainers.system.assets.digests import SUMS
from trainers.system.assets.sources import AssetError

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_LINES = (
    re.compile(r"\\?(?P<digest>[0-9a-fA-F]{64})[ \t]+\*?(?P<name>.+)"),  # sha256sum
    re.compile(r"SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<digest>[0-9a-fA-F]{64})"),  # BSD and openssl
)


def check(folders: Sequence[Path], pins: Sequence[str], revision: str | None, section: str) -> None:
    """Raise one `AssetError` that lists every mismatch with the pins, the revision and the folders' `SHA256SUMS`.

    Args:
        folders: The folder that is loaded, and then the folders around it to which pins and sums may refer.
        pins: Each `FILE:HEX`, or a `HEX` that one of the files, or the first folder as a whole, must have.
        section: The config's section that holds the pins, as a flag.
    """
    folders = list(dict.fromkeys(folder.absolute() for folder in folders))
    # A training state is not loaded with weights, so it may be gone.
    problems = [
        problem for folder in folders for problem in against_sums(folder, lambda name: "train_state/" not in name)
    ]
    problems += [
        f"{problem}. Copy or download it again. If you mean other files, pass {section}.sha256 with theirs, or with []."
        for pin in pins
        for problem in _against_pin(folders, pin)
    ]
    if revision and _COMMIT.fullmatch(revision):
        found = next(filter(None, map(revision_of, folders)), None)
        if found is None and not pins:
            log.warning("%s does not record its revision. To pin its content, pass %s.sha256.", folders[0], section)
        elif found and not found.startswith(revision):
            problems.append(
                f"{folders[0]} is at revision {found}, not {revision}. Fetch that one, or correct {section}.revision."
            )
    if problems:
        raise AssetError(*problems)


def check_files(files: Sequence[Path], pins: Sequence[str], section: str) -> None:
    """Check single files against the pins and the `SHA256SUMS` beside them. A pin for another file is ignored."""
    problems = [problem for file in files for problem in against_sums(file.parent, lambda name, f=file: name == f.name)]  # type: ignore[misc]
    for name, _, digest in (pin.rpartition(":") for pin in pins):
        if name.lower() in ("", "sha256"):
            wrong = [] if digest.lower() in digests.of_files(files) else [f"No file has the SHA-256 {digest}"]
        else:
            named = (file for file in files if file.match(name))
            wrong = [text for file in named for text in _differences(file.parent, {file.name: digest})]
        problems += [f"{text}. Copy or download it again, or correct {section}.sha256." for text in wrong]
    if problems:
        raise AssetError(*problems)


def against_sums(folder: Path, is_wanted: Callable[[str], bool] = bool) -> list[str]:
    """Return messages about the files that do not match the folder's `SHA256SUMS`, if it has one."""
    if not (sums := folder / SUMS).is_file():
        return []
    if not (lines := list(_read_sums(sums))):
        return [f"{sums} lists no file. Write it again with sha256sum, or delete it."]
    listed = {name: digest for name, digest in lines if name != SUMS and is_wanted(name)}
    if wrong := list(_differences(folder, listed)):
        return [f"{sums} does not hold: {abridged(wrong, 3)}. Copy or download those files again."]
    return []


def revision_of(folder: Path) -> str | None:
    """Return the commit that a folder was downloaded or cloned at, if the folder records it."""
    for place in (folder, *folder.parents):
        if place.parent.name == "snapshots" and _COMMIT.fullmatch(place.name):
            return place.name
    for record in (folder / ".cache/huggingface/download").rglob("*.metadata"):
        if _COMMIT.fullmatch(commit := record.read_text(errors="replace").partition("\n")[0]):
            return commit
    return git.ask(folder, "rev-parse", "--verify", "--quiet", "HEAD") if (folder / ".git").exists() else None


def _against_pin(folders: Sequence[Path], pin: str) -> Iterator[str]:
    name, _, digest = pin.rpartition(":")
    if name and name.lower() != "sha256":
        folder = next((folder for folder in folders if (folder / name).is_file()), folders[0])
        yield from (f"In {folder}, {problem}" for problem in _differences(folder, {name: digest}))
    elif folders[0].is_file():
        yield from _differences(folders[0].parent, {folders[0].name: digest})
    elif digest.lower() not in (whole := digests.of_folder(folders[0]), *digests.listing(folders[0]).values()):
        yield f"{folders[0]} has the SHA-256 {whole}, and neither it nor any file in it has {digest}"


def _differences(folder: Path, expected: Mapping[str, str]) -> Iterator[str]:
    present = [name for name in expected if (folder / name).is_file()]
    found = dict(zip(present, digests.of_files([folder / name for name in present]), strict=True))
    for name, digest in expected.items():
        if name not in found:
            yield f"{name} is missing"
        elif found[name] != digest.lower():
            yield f"{name} has the SHA-256 {found[name]}, not {digest}"


def _read_sums(file: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(file)), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if not (match := next(filter(None, (form.fullmatch(line) for form in _LINES)), None)):
            raise AssetError(f"{file}, line {number}, is not a SHA-256 and a file's name. Write it with sha256sum.")
        name = PurePosixPath(match["name"].replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise AssetError(
                f"{file}, line {number}, names {name}, outside its folder. Run sha256sum in the folder itself."
            )
        yield str(name), match["digest"]
