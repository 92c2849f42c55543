"""The record of what a `norm_stats.json` was computed from. It lies beside the file, which stays in openpi's format."""

import contextlib
import hashlib
from pathlib import Path

from filelock import FileLock

from robots.errors import DataError, UserError
from robots.files import read_json, write_bytes, write_json
from robots.norm_stats.files import NormStats, read_norm_stats, to_bytes

FILE_NAME = "norm_stats.origin.json"

_REMEMBERED = 1000


def of(path: Path, stats: NormStats | None = None) -> str | None:
    """The fingerprint of the data that the statistics at `path` come from. None if somebody wrote or edited them.

    Args:
        stats: What has been read from `path`, which another launch may have replaced since.
    """
    return (_record_of(path, stats) or {}).get("fingerprint")


def write(path: Path, stats: NormStats, fingerprint: str) -> None:
    """Write statistics with their origin.

    The origin goes first, and keeps the records of the files that it replaces. So whichever of them a full disk, a kill
    or another launch leaves at `path`, its origin is known.
    """
    file, earlier = path.with_name(FILE_NAME), []
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".norm_stats.lock")):
        with contextlib.suppress(AttributeError, TypeError, UserError):
            earlier = _records(file)[:_REMEMBERED]
        write_json(file, {"sha256": _digest(stats), "fingerprint": fingerprint, "earlier": earlier})
        write_bytes(path, to_bytes(stats))


def _records(file: Path) -> list[dict[str, str]]:
    newest = read_json(file)
    return [{key: value for key, value in newest.items() if key != "earlier"}, *newest.get("earlier", ())]


def _record_of(path: Path, stats: NormStats | None) -> dict[str, str] | None:
    if not (file := path.with_name(FILE_NAME)).is_file():
        return None
    digest = _digest(stats or read_norm_stats(path))
    try:
        return next(({"fingerprint": own["fingerprint"]} for own in _records(file) if own["sha256"] == digest), None)
    except (AttributeError, KeyError, TypeError, UserError) as error:
        raise DataError(
            f"{file} is damaged, so it is not known whether {path.name} is of this data. Run compute-norm-stats, or "
            "delete the damaged file to use the statistics as they are."
        ) from error


def _digest(stats: NormStats) -> str:
    """A hash of the numbers, which a change of line ends or of indentation leaves as it is."""
    return hashlib.sha256(to_bytes(stats)).hexdigest()
