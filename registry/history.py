"""Entries as they were at a git revision. They are read from its snapshots; its code is never run."""

import io
import subprocess
from pathlib import Path

from registry import snapshot
from registry.flat import Flat
from registry.schema import ConfigError


def entries_at(revision: str, folder: Path) -> dict[str, Flat]:
    """The flat values of every entry that had a snapshot in `folder` at the git `revision`."""
    existing = next(parent for parent in (folder, *folder.parents) if parent.is_dir())

    def git(*args: str, stdin: bytes = b"") -> bytes:
        try:
            return subprocess.run(["git", *args], cwd=existing, input=stdin, capture_output=True, check=True).stdout
        except FileNotFoundError:
            raise ConfigError("Reading a revision needs git. Install it.") from None
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip().removeprefix("fatal: ") or "git does not know it"
            raise ConfigError(
                f"Cannot read the revision {revision!r} in {existing}: {cause}. Name a commit, branch or tag of the "
                f"repository that holds the snapshots; a shallow clone may have to fetch it first."
            ) from None

    commit = git("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    listing = git("--literal-pathspecs", "ls-tree", "-z", commit, "--", f"{folder.relative_to(existing)}/")
    blobs = {}
    for row in filter(None, listing.decode(errors="replace").split("\0")):
        _, kind, blob, path = row.split(maxsplit=3)
        if kind == "blob" and path.endswith(snapshot.SUFFIX):
            blobs[Path(path).stem] = blob

    contents, entries = io.BytesIO(git("cat-file", "--batch", stdin="\n".join(blobs.values()).encode())), {}
    for name in blobs:
        size = int(contents.readline().split()[-1])
        if snapshot.is_snapshot(text := contents.read(size + 1).decode(errors="replace")):
            entries[name] = snapshot.parse(text, f"{name}{snapshot.SUFFIX} at {revision}")
    return entries
