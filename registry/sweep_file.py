"""Reads wandb's sweep files, for a search that needs no server."""

import itertools
import math
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml

from registry.distributions import Distribution, read_distribution
from registry.schema import ConfigError
from registry.schema.fields import conforms
from robots.errors import Findings, did_you_mean
from robots.files import read_text

MAX_TRIALS = 10_000
_MAX_BYTES = 2**20
_MAX_VALUES = 100_000  # aliases let a small file stand for a vast one

_KEYS = ("command", "program", "method", "metric", "parameters", "name", "run_cap", "early_terminate")
_WANDB_KEYS = ("description", "project", "entity", "job", "launch", "controller", "scheduler")


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads `1e-4` as a number and refuses repeated keys.

    YAML 1.1 gives text, and keeps the last.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, limit=_MAX_BYTES)
    try:
        content = yaml.load(text, _Loader)
        too_large = next(itertools.islice(_values_in(content), _MAX_VALUES, None), False)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}.") from None
    if too_large:
        raise ConfigError(f"{path} holds over {_MAX_VALUES:,} values, the limit for a sweep file.")
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must be a YAML mapping, with keys such as {', '.join(_KEYS)}.")
    return content


@attrs.frozen(kw_only=True)
class Sweep:
    """The content of a sweep file.

    Attributes:
        arguments: What follows `train` in the file's command, less wandb's `${args...}` macros.
        parameters: By dotted path; nested ones are flattened.
        bands: At so many logged values of the metric, hyperband lets one trial in `eta` go on.
    """

    name: str
    method: str
    arguments: list[str]
    parameters: Mapping[str, Distribution]
    metric: str | None
    maximize: bool
    run_cap: int | None
    bands: list[int] = attrs.Factory(list)
    eta: float = 3

    def trials(self, count: int | None, seed: int) -> list[dict[str, Any]]:
        """The swept values of each trial.

        They depend on the file and the seed alone, and a larger count only adds trials.
        """
        axes = [parameter.choices or () for parameter in self.parameters.values()]
        limits = [count or self.run_cap, math.prod(map(len, axes)) if self.method == "grid" else None]
        if (count := min(filter(None, limits), default=None)) is None:
            raise ConfigError(
                f"A {self.method} search has no end of its own. Set run_cap in the file, or pass --count."
            )
        if count > MAX_TRIALS:
            raise ConfigError(f"The sweep has {count:,} trials, and the limit is {MAX_TRIALS:,}. Pass --count.")
        if self.method == "grid":
            points = itertools.product(*(axis[:count] for axis in axes))  # which would list a vast range
            return [dict(zip(self.parameters, point, strict=True)) for point in itertools.islice(points, count)]
        return [
            {
                path: parameter.draw(random.Random(f"{seed} {trial} {path}"))
                for path, parameter in self.parameters.items()
            }
            for trial in range(count)
        ]


def read_sweep(path: Path) -> Sweep:
    content, findings = read_yaml(path), Findings(ConfigError)
    for key in content.keys() - {*_KEYS, *_WANDB_KEYS}:
        findings.add(f"{key} is not a key of a sweep file.{did_you_mean(str(key), _KEYS)}")

    method, run_cap, metric = content.get("method"), content.get("run_cap"), content.get("metric") or {}
    if method not in ("grid", "random", "bayes"):
        findings.add(f"method must be grid, random or bayes, not {method!r}.")
    if (method == "bayes" or content.get("early_terminate")) and not (isinstance(metric, dict) and "name" in metric):
        findings.add("bayes and early_terminate need a metric with a name.")
    with findings.check():
        bands, eta = _hyperband(content.get("early_terminate"))
    if run_cap is not None and not (type(run_cap) is int and run_cap > 0):
        findings.add(f"run_cap must be a whole number above 0, not {run_cap!r}.")
    if not isinstance(metric, dict) or metric.get("goal", "minimize") not in ("minimize", "maximize"):
        findings.add("metric must have a name, and a goal of minimize or maximize.")

    parameters = dict(_parameters(content.get("parameters"), "", findings))
    if method == "grid" and (endless := [path for path, parameter in parameters.items() if parameter.choices is None]):
        findings.add(f"A grid needs a list of values for {', '.join(endless)}. Give one, or use method: random.")
    with findings.check():
        arguments = _arguments(content)
    if findings.problems:
        raise ConfigError(*(f"{path}: {problem}" for problem in findings.problems))
    return Sweep(
        name=str(content.get("name") or path.stem),
        method=str(method),
        arguments=arguments,
        parameters=parameters,
        metric=str(metric["name"]) if "name" in metric else None,
        maximize=metric.get("goal") == "maximize",
        run_cap=run_cap,
        bands=bands,
        eta=eta,
    )


def ablation(seeds: Sequence[int], varied: Sequence[str]) -> Sweep:
    """The grid over each `FIELD=A,B` of `varied`, and over the seeds. A comma within brackets parts nothing."""
    lists: dict[str, list[Any]] = {}
    for text in varied:
        field, equals, values = text.partition("=")
        if not (field and equals and values) or (field := field.removeprefix("--").replace("-", "_")) in lists:
            raise ConfigError(f"--vary needs FIELD=A,B, with each field once, not {text!r}.")
        lists[field] = re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", values)
    if seeds and "seed" in lists:
        raise ConfigError("The seeds are given twice. Pass either --seeds or --vary seed=...")
    lists |= {"seed": list(seeds)} if seeds else {}
    parameters = {path: read_distribution(path, {"values": values}) for path, values in lists.items()}
    return Sweep(
        name="study", method="grid", arguments=[], parameters=parameters, metric=None, maximize=False, run_cap=None
    )


def _hyperband(given: Any) -> tuple[list[int], float]:
    """The bands and `eta` of a file's `early_terminate`."""
    if not given:
        return [], 3
    wanted = "early_terminate needs type: hyperband, and min_iter, or max_iter with s. eta is above 1."
    if not isinstance(given, dict) or given.keys() - {"type", "min_iter", "max_iter", "s", "eta", "strict"}:
        raise ConfigError(wanted)
    eta, first, last, count = given.get("eta", 3), given.get("min_iter"), given.get("max_iter"), given.get("s")
    is_whole = all(type(own) is int and 0 < own < 2**40 for own in ([first] if first else [last, count]))
    if given.get("type") != "hyperband" or not (conforms(eta, float) and 1 < eta <= 1000 and is_whole):
        raise ConfigError(wanted)
    powers = range(40) if first else range(-min(40, given["s"]), 0)
    return sorted({int((first or last) * eta**power + 1e-9) for power in powers} - {0}), eta


def _parameters(section: Any, prefix: str, findings: Findings) -> Iterator[tuple[str, Distribution]]:
    if not isinstance(section, dict) or not section:
        findings.add(f"{prefix}parameters must name at least one field, such as `seed: {{values: [0, 1]}}`.")
        return
    for name, description in section.items():
        if isinstance(description, dict) and "parameters" in description:
            yield from _parameters(description["parameters"], f"{prefix}{name}.", findings)
        else:
            with findings.check():
                yield f"{prefix}{name}", read_distribution(f"{prefix}{name}", description)


def _arguments(content: Mapping[str, Any]) -> list[str]:
    """The words after `train` in the file's command.

    The command is never executed: a trial is always our own `train`.
    """
    command = content.get("command")
    words = (
        [str(content.get("program") if word == "${program}" else word) for word in command]
        if isinstance(command, list)
        else []
    )
    words = [re.sub(r"\$\{envvar:(\w+)\}", lambda match: os.environ.get(match[1], ""), word) for word in words]
    start = next((index for index, word in enumerate(words) if word.rpartition("/")[2] == "train"), None)
    if start is None:
        raise ConfigError('command must run train, as in `command: [train, pi05_libero, "${args}"]`.')
    if not (arguments := [word for word in words[start + 1 :] if not re.fullmatch(r"\$\{args\w*\}", word)]):
        raise ConfigError('command must name an entry after train, as in `command: [train, pi05_libero, "${args}"]`.')
    return arguments


def _values_in(value: Any) -> Iterator[bool]:
    yield True
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _values_in(item)
