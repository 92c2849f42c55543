"""The record of what a `norm_stats.json` was computed from. It lies beside the file, which stays in openpi's format."""

import contextlib
import hashlib
from pathlib import Path

from robots.errors import DataError, UserError
from robots.files import read_json, write_bytes, write_json
from robots.norm_stats.files import NormStats, read_norm_stats, to_bytes

FILE_NAME = "norm_stats.origin.json"


def of(path: Path) -> str | None:
    """The fingerprint of the data that the statistics at `path` come from. None if somebody wrote or edited them."""
    return (_record_of(path) or {}).get("fingerprint")


def write(path: Path, stats: NormStats, fingerprint: str) -> None:
    """Write statistics with their origin.

    The origin goes first, and keeps the record of the file that is replaced. So whichever of the two files a full disk
    or a kill leaves at `path`, its origin is known.
    """
    replaced = None
    with contextlib.suppress(UserError):
        replaced = _record_of(path)
    write_json(path.with_name(FILE_NAME), {"sha256": _digest(stats), "fingerprint": fingerprint, "replaced": replaced})
    write_bytes(path, to_bytes(stats))


def _record_of(path: Path) -> dict[str, str] | None:
    if not (file := path.with_name(FILE_NAME)).is_file():
        return None
    digest = _digest(read_norm_stats(path))
    try:
        records = [newest := read_json(file), newest.get("replaced") or newest]
        return next(
            ({"sha256": digest, "fingerprint": own["fingerprint"]} for own in records if own["sha256"] == digest), None
        )
    except (AttributeError, KeyError, TypeError, UserError) as error:
        raise DataError(
            f"{file} is damaged, so it is not known whether {path.name} is of this data. Run compute-norm-stats, or "
            "delete the damaged file to use the statistics as they are."
        ) from error


def _digest(stats: NormStats) -> str:
    """A hash of the numbers, which a change of line ends or of indentation leaves as it is."""
    return hashlib.sha256(to_bytes(stats)).hexdigest()
