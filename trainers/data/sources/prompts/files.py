"""Prompts with their answers, read from the files that users of verl and RLinf have."""

import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from registry import places
from registry.schema import ConfigError, LanguageConfig, Prompts
from registry.schema.data.interface import BUILTIN
from robots.errors import DataError, Findings, abridged
from robots.files import is_lfs_pointer
from trainers.core.search import Search
from trainers.data.interface import DataSource, Example, Examples
from trainers.data.sources.prompts import sums
from trainers.data.sources.prompts.rows import NO_OBJECT, SHAPES, example_of
from trainers.system import assets, host, watchdog
from trainers.system.assets import pins

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**30

# What a file takes once its rows are Python's objects and their prompts are tokens.
_MEMORY_PER_BYTE, _MEMORY_PER_ROW = 4, 2500
_FORMATS = "Give parquet, JSON lines or a JSON list, the last two as uncompressed UTF-8."


class PromptFiles(DataSource):
    """Reads verl's parquet, AReaL-boba's JSON lines, raw GSM8K, and the built-in sums."""

    def open(self, search: Search, config: LanguageConfig) -> Examples | None:
        return open_examples(config.data, search.findings, fetch=search.fetch)

    def fetch(self, config: LanguageConfig, findings: Findings) -> None:
        for source in (*config.data.train_files, *config.data.val_files):
            with findings.check():
                log.info(
                    "Prompts: %s", source if source.startswith(BUILTIN) else locate(source, config.data, fetch=True)
                )


def open_examples(data: Prompts, findings: Findings, *, fetch: bool) -> Examples | None:
    """Read the training and validation prompts.

    Bad rows go into `findings`. Returns None if a file has yet to be downloaded and `fetch` is off.
    """
    if not data.train_files:
        raise ConfigError("There are no prompts to train on. Pass --data.train-files.")
    files: dict[str, Path | None] = {}
    rows: dict[str, list[Example]] = {}
    for source in dict.fromkeys((*data.train_files, *data.val_files)):
        with findings.check():
            if source.startswith(BUILTIN):
                rows[source] = _examples(enumerate(sums.rows(source), 1), source, "row", findings)
            elif file := files.setdefault(source, locate(source, data, fetch=fetch)):
                rows[source] = _read(file, findings)
    present = [file.absolute() for file in files.values() if file]
    if len(present) == len(files):
        with findings.check():
            pins.check_files(present, data.sha256, "--data")
    if rows.keys() != {*data.train_files, *data.val_files}:
        return None
    training, validation = (
        [row for source in part for row in rows[source]] for part in (data.train_files, data.val_files)
    )
    return Examples(training, validation, present)


def locate(source: str, data: Prompts, *, fetch: bool) -> Path | None:
    """Find a file of prompts.

    Without a scheme, `source` is a path, even if it looks like a Hub id (`data/train.parquet`).
    """
    if "://" in source:
        return assets.resolve(assets.at_revision(source, data.revision), fetch=fetch)
    if not (file := Path(places.located(source)).expanduser()).is_file():
        raise DataError(f"{file.absolute()} is not a file. Give a .parquet or .jsonl file of prompts.")
    return file


def _read(file: Path, findings: Findings) -> list[Example]:
    if (size := file.stat().st_size) > MAX_FILE_BYTES:
        raise DataError(f"{file} is larger than the {MAX_FILE_BYTES // 2**30} GiB that are read. Give a part of it.")
    try:
        if is_lfs_pointer(file):
            raise DataError(f"{file} is a Git LFS pointer. Run `git lfs pull` in its repository.")
        with file.open("rb") as content:
            head = content.read(2**20)
        if head.startswith(b"PAR1"):
            return _examples(enumerate(_parquet_rows(file), 1), str(file), "row", findings)
        start = head.decode(encoding := json.detect_encoding(head), errors="replace")
        if start.strip() and not re.search(r"(?:^|[\r\n])[ \t]*[\[{]", start.lstrip()[:4096]):
            raise DataError(f"{file} is in a format that is not read. {_FORMATS}")
        rows_in_head = len(re.findall('"(?:reward_model|solutions|answer)"', start))
        _check_memory(file, size, size * rows_in_head // max(1, len(head)))
        with file.open(encoding=encoding) as text:
            if start.lstrip().startswith("[") and isinstance(whole := _parsed(text.read()), list):
                return _examples(enumerate(whole, 1), str(file), "item", findings)
            text.seek(0)
            rows = ((number, _parsed(line)) for number, line in enumerate(text, 1) if line.strip())
            return _examples(rows, str(file), "line", findings)
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not UTF-8 text. {_FORMATS}") from error
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error


def _check_memory(file: Path, content_bytes: int, rows: int) -> None:
    if (needed := _MEMORY_PER_BYTE * content_bytes + _MEMORY_PER_ROW * rows) > (free := host.available_memory()):
        raise DataError(
            f"The rows of {file} need about {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB are free. "
            "Give a part of the file, or leave out the columns that the reward does not read."
        )


def _parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        batches = table.iter_batches(256)
        if first := next(batches, None):  # the file's own sizes are those of its compressed and encoded columns
            _check_memory(file, first.nbytes * table.metadata.num_rows // len(first), table.metadata.num_rows)
            for batch in itertools.chain([first], batches):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{file} is a damaged parquet file: {error}. Write or download it again.") from error


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _examples(rows: Iterator[tuple[int, Any]], source: str, unit: str, findings: Findings) -> list[Example]:
    good: list[Example] = []
    bad: dict[str, list[str]] = {}
    for number, row in watchdog.paced(rows):
        try:
            good.append(example_of(row, f"{source}, {unit} {number}"))
        except ValueError as error:
            bad.setdefault(str(error), []).append(str(number))
    advice = _FORMATS if not good and list(bad) == [NO_OBJECT] else "Mend or remove those."
    for complaint, numbers in bad.items():
        findings.add(f"{source}, {unit} {abridged(numbers, 10).replace(';', ',')}: {complaint}. {advice}")
    if not good and not bad:
        findings.add(f"{source} has no rows. Give a file with {SHAPES}.")
    return good
