"""Prompts with their answers, read from the files that users of verl and RLinf have."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from registry.schema import ConfigError, LanguageConfig, Prompts
from registry.schema.data.interface import BUILTIN
from robots.errors import DataError, Findings, abridged
from robots.files import is_lfs_pointer, read_text
from trainers.core.search import Search
from trainers.data.interface import DataSource, Example, Examples, Prompt
from trainers.data.sources.prompts import sums
from trainers.system import assets
from trainers.system.assets import pins

log = logging.getLogger(__name__)

GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
MAX_FILE_BYTES = 4 * 2**30

_SHAPES = "question and answer (GSM8K), prompt and reward_model (verl), or prompt and solutions (AReaL-boba)"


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
    if not (file := Path(source).expanduser()).is_file():
        raise DataError(f"{file.absolute()} is not a file. Give a .parquet or .jsonl file of prompts.")
    return file


def _read(file: Path, findings: Findings) -> list[Example]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{file} is larger than the {MAX_FILE_BYTES // 2**30} GiB that are read. Give a part of it.")
    if is_lfs_pointer(file):
        raise DataError(f"{file} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    with file.open("rb") as content:
        is_parquet = content.read(4) == b"PAR1"
    if is_parquet:
        return _examples(enumerate(_parquet_rows(file), 1), str(file), "row", findings)
    if (text := read_text(file)).lstrip().startswith("[") and isinstance(whole := _parsed(text), list):
        return _examples(enumerate(whole, 1), str(file), "item", findings)
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)  # not splitlines(): JSON strings may hold U+2028
    return _examples(((number, _parsed(line)) for number, line in lines if line.strip()), str(file), "line", findings)


def _parquet_rows(file: Path) -> list[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(file).read().to_pylist()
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
    for number, row in rows:
        try:
            prompt, answers, reward = _understand(row)
            good.append(
                Example(prompt=prompt, answers=answers, reward=reward, row=row, place=f"{source}, {unit} {number}")
            )
        except ValueError as error:
            bad.setdefault(str(error), []).append(str(number))
    for complaint, numbers in bad.items():
        findings.add(f"{source}, {unit} {abridged(numbers, 10).replace(';', ',')}: {complaint}. Mend or remove those.")
    if not good and not bad:
        findings.add(f"{source} has no rows. Give a file with {_SHAPES}.")
    return good


def _understand(row: Any) -> tuple[Prompt, tuple[str, ...], str]:
    if not isinstance(row, dict):
        raise ValueError("not a JSON object")
    if "reward_model" in row:
        truth = row["reward_model"].get("ground_truth") if isinstance(row["reward_model"], dict) else None
        reward = {"openai/gsm8k": "gsm8k", "gsm8k": "gsm8k", "sums": "leading_integer"}.get(str(row.get("data_source")))
        return _prompt(row), _answers(truth, "reward_model.ground_truth"), reward or "boxed_math"
    if "solutions" in row:
        return _prompt(row), _answers(row["solutions"], "solutions"), "boxed_math"
    if "question" in row and "answer" in row:
        if not _is_text(row["question"]):
            raise ValueError("question is empty or not text")
        _, marker, answer = str(row["answer"]).rpartition("####")
        if not (marker and answer.strip()):
            raise ValueError("answer does not end in '#### N'")
        chat = [{"role": "user", "content": f"{row['question']} {GSM8K_INSTRUCTION}"}]
        return chat, (answer.strip().replace(",", ""),), "gsm8k"
    raise ValueError(f"the fields are not {_SHAPES}")


def _prompt(row: Mapping[str, Any]) -> Prompt:
    prompt = row.get("prompt")
    is_chat = isinstance(prompt, list) and all(
        isinstance(turn, dict) and _is_text(turn.get("role")) and isinstance(turn.get("content"), str)
        for turn in prompt
    )
    if not (_is_text(prompt) or (is_chat and any(_is_text(turn["content"]) for turn in row["prompt"]))):
        raise ValueError("prompt is empty, or neither text nor a list of turns with role and content")
    return row["prompt"]


def _answers(given: Any, field: str) -> tuple[str, ...]:
    answers = given if isinstance(given, list) else [given]
    if not answers or not all(_is_text(answer) or type(answer) in (int, float) for answer in answers):
        raise ValueError(f"{field} is empty or not text")
    return tuple(map(str, answers))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
