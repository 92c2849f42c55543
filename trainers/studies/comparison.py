"""Compares groups of runs that differ only in their seed."""

import collections
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from registry import comparable, tables
from registry.flat import affects_results
from robots.errors import UserError, abridged, did_you_mean
from trainers.checkpoint.names import json_object
from trainers.studies import intervals, listing
from trainers.studies.intervals import Interval
from trainers.studies.listing import Runs, Summary, shown
from trainers.studies.queue import FOLDER, RECORD

_IN_A_LABEL = 3
_PLACES = ("run_dir", "checkpoint_base_dir", "assets_base_dir")
_POINTS = 300  # of a curve


@attrs.frozen
class Group:
    """Runs that differ only in their seed.

    Attributes:
        values: The group's values of the fields in which the groups differ.
        runs: One run for each seed, finished or not.
    """

    label: str
    values: dict[str, Any]
    runs: list[Summary]

    def results(self, metric: str) -> dict[int, float]:
        """The last value of each finished run, by its seed."""
        found = ((own.values["seed"], own.result(metric)) for own in self.runs if own.state == "finished")
        return {seed: value for seed, value in found if value is not None}

    def curves(self, metrics: Sequence[str]) -> dict[str, dict[int, Interval]]:
        """For each metric, the mean and interval at some of the steps that all finished runs have logged."""
        counted = [own for own in self.runs if own.state == "finished"] or self.runs
        logs, curves = [{row["step"]: row for row in own.run.metrics} for own in counted], {}
        for metric in metrics:
            steps = [step for step in logs[0] if all(metric in rows.get(step, ()) for rows in logs)]
            steps = sorted({*steps[:: -(-len(steps) // _POINTS) or 1], *steps[-1:]})
            curves[metric] = {step: intervals.of_mean([rows[step][metric] for rows in logs]) for step in steps}
        return curves


@attrs.frozen
class Comparison:
    """The groups' means of a metric, and each group's difference from the first, with Student's 95% intervals.

    Attributes:
        groups: For each group its `label`, `n`, `mean`, `low` and `high`.
        differences: For each group but the first its `label`, `mean`, `low` and `high`, and whether it is `paired`.
        warnings: What limits the comparison, such as unfinished runs or a metric that does not compare.
        members: The groups with their runs, also those without a finished one.
    """

    metric: str
    groups: list[dict[str, Any]]
    differences: list[dict[str, Any]]
    warnings: list[str]
    members: list[Group] = attrs.field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {"groups": self.groups, "differences": self.differences, "warnings": self.warnings}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of a table for people."""

        def cells(own: dict[str, Any] | None, sign: str) -> list[str]:
            limits = own and own["low"] is not None and f"{own['low']:{sign}.4g} to {own['high']:{sign}.4g}"
            return [f"{own['mean']:{sign}.4g}", limits or "-"] if own else ["", ""]

        pairs = zip(self.groups, [None, *self.differences], strict=True)
        rows = [[group["label"], str(group["n"]), *cells(group, ""), *cells(own, "+")] for group, own in pairs]
        return ["group", "n", self.metric, "95% interval", "difference", "95% interval"], rows

    def verdicts(self) -> Iterator[str]:
        """A sentence on each difference."""
        for own in self.differences:
            found, first = Interval(own["mean"], own["low"], own["high"]), self.groups[0]["label"]
            how = "paired by seed" if own["paired"] else "not paired, as the seeds differ"
            if found.low is None:
                yield f"{own['label']}: one seed cannot tell its difference from {first} from the noise."
            elif found.excludes_zero:
                side = "higher" if found.mean > 0 else "lower"
                yield f"{own['label']}: {self.metric} is {side} than with {first}, by {abs(found.mean):.3g} ({how})."
            else:
                yield f"{own['label']}: the difference from {first} is within the noise ({how})."

    def _repr_html_(self) -> str:
        notes = [[text] for text in (*self.verdicts(), *self.warnings)]
        return tables.as_html(*self.table()) + (tables.as_html([""], notes) if notes else "")


def compare(
    *patterns: str | os.PathLike[str] | Runs,
    metric: str | None = None,
    baseline: str | None = None,
    checkpoint_base_dir: str | os.PathLike[str] = "checkpoints",
) -> Comparison:
    """Group the runs that differ only in their seed, and compare the groups by the last value of a metric.

    Args:
        patterns: What `trainers.runs` takes, or has returned.
        metric: The default is the first of success_rate, val_reward, val_action_error and the losses that is logged.
        baseline: A part of the label of the group that the others are compared with. The default is the first.
    """
    words = [word for own in patterns for word in (own if isinstance(own, Runs) else [own])]
    found = listing.runs(*words, checkpoint_base_dir=checkpoint_base_dir, metrics=[metric] if metric else ())
    known = {*(name for own in found.summaries for name in own.metrics), *found.usual_metrics}
    if (metric := metric or next((name for name in comparable.BEST_FIRST if name in known), "loss")) not in known:
        raise UserError(
            f"No run has {metric}.{did_you_mean(metric, known)} They have: {', '.join(sorted(known)) or 'nothing'}."
        )
    warnings = [f"{own.name} cannot be read, and is left out: {own.error}" for own in found.summaries if own.error]
    members = _grouped([own for own in found.summaries if not own.error], warnings)
    if baseline is not None:
        chosen = [own for own in members if own.label == baseline] or [own for own in members if baseline in own.label]
        if len(chosen) != 1:
            raise UserError(f"{baseline!r} must be in one label of {abridged([own.label for own in members], 20)}.")
        members.sort(key=lambda own: own is not chosen[0])

    every = [run for own in members for run in own.runs]
    if open_ended := [f"{own.name} ({own.state})" for own in every if own.state != "finished"]:
        warnings.append(f"{len(open_ended)} unfinished run(s) are left out: {abridged(open_ended, 3)}.")
    if lacking := [own.name for own in every if own.state == "finished" and own.result(metric) is None]:
        warnings.append(f"{len(lacking)} run(s) have no {metric}, and are left out: {abridged(lacking, 3)}.")
    warnings += Runs([own for own in every if own.state == "finished"]).warnings([metric])
    results = {own.label: values for own in members if (values := own.results(metric))}
    if not results:
        raise UserError(f"No finished run has {metric} yet. `trainbook runs` shows how far they are.")
    if single := [label for label, values in results.items() if len(values) == 1]:
        warnings.append(f"One seed gives no interval: {abridged(single, 3)}.")

    groups = [
        {"label": label, "n": len(own), **intervals.of_mean([*own.values()])._asdict()}
        for label, own in results.items()
    ]
    (_, first), *others = results.items()
    differences = [
        {"label": label, **interval._asdict(), "paired": paired}
        for label, values in others
        for interval, paired in [intervals.of_difference(values, first)]
    ]
    return Comparison(metric, groups, differences, warnings, members)


def _grouped(summaries: Sequence[Summary], warnings: list[str]) -> list[Group]:
    """Fields that only concern operation, such as the backend, make groups where they alone tell two runs apart."""
    differing = [path for path in Runs(summaries).differing_paths if path not in ("seed", *_PLACES)]
    paths = [path for path in differing if affects_results(path)]
    for twins in _by(summaries, [*paths, "seed"]):
        paths += [path for path in Runs(twins).differing_paths if path in differing and path not in paths]
    parts = _by(summaries, paths)
    if all(own.values.get("sweep") for own in summaries):  # their names are hashes, so the order is that of their jobs
        parts.sort(key=lambda runs: min(map(_submitted_at, runs)))

    labels, groups = _labels(parts, paths), []
    for label, runs in zip(labels, parts, strict=True):
        by_seed = [sorted(own, key=lambda run: run.state != "finished") for own in _by(runs, ["seed"])]
        if repeats := [run.name for own in by_seed for run in own[1:]]:
            warnings.append(f"These repeat a seed of {label}, and are left out: {abridged(repeats, 3)}.")
        groups.append(Group(label, {path: runs[0].values.get(path) for path in paths}, [own[0] for own in by_seed]))
    return groups


def _labels(parts: Sequence[Sequence[Summary]], paths: Sequence[str]) -> list[str]:
    """Each group's differing values. Where those are many, the name of an entry or a kind stands for its own."""
    firsts = [runs[0] for runs in parts]
    if not (with_name := not 0 < len(paths) <= _IN_A_LABEL):
        shown_paths = list(paths)
    else:
        within = {path for own in _by(firsts, ["name"]) for path in Runs(own).differing_paths}
        shown_paths = [path for path in paths if path in within]
        kinds = [path for path in shown_paths if path.endswith(".type")]
        if len(_by(firsts, ["name", *kinds])) == len(firsts):
            sections = tuple(path.removesuffix("type") for path in kinds)
            shown_paths = [path for path in shown_paths if path in kinds or not path.startswith(sections)]
    labels = [
        ", ".join([own.values["name"]] * with_name + [f"{path}={shown(own.values.get(path))}" for path in shown_paths])
        for own in firsts
    ]
    counts = collections.Counter(labels)
    return [label if counts[label] == 1 else f"{label} ({own.name})" for label, own in zip(labels, firsts, strict=True)]


def _by(summaries: Sequence[Summary], paths: Sequence[str]) -> list[list[Summary]]:
    parts = collections.defaultdict(list)
    for own in summaries:
        parts[json.dumps([own.values.get(path) for path in paths], sort_keys=True)].append(own)
    return list(parts.values())


def _submitted_at(summary: Summary) -> float:
    return json_object(summary.run.path / FOLDER / RECORD).get("first_submitted", 0)
