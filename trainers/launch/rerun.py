"""Repeats the first steps of a run with today's code, data and machine, and compares them with its metrics."""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import registry
from registry import code
from robots.errors import UserError
from trainers.algorithms.interface import Ingredients, PolicyIngredients
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import Metrics
from trainers.errors import RunFailedError, SkippedUpdate
from trainers.launch import origins
from trainers.launch.preflight import Preflight
from trainers.launch.starter import Starter
from trainers.runs import provenance
from trainers.runs.interface import Training
from trainers.runs.run import Run
from trainers.runs.tally import Tally

log = logging.getLogger(__name__)

_BY_CHANCE = ("_seconds", "_per_second", "simulator_restarts")
_LIBRARIES = ("trainbook", "torch", "jax", "jaxlib", "flax", "optax", "numpy", "pillow", "av", "transformers", "triton")


@attrs.frozen(kw_only=True)
class Rerun:
    """The result of repeating a run.

    Attributes:
        steps: The steps whose rows were compared.
        difference: The first step that differs, with its metrics, or why the run could not be repeated.
        changed: What is not as it was at the run's first launch: code, data, versions and device.
    """

    steps: list[int]
    difference: str | None
    changed: list[str]


def rerun(run: Run, steps: int, tolerance: float) -> Rerun:
    """Repeat the first `steps` steps, or up to the first row of metrics if that comes later. The run is only read."""
    if not (run.exists and run.metrics and run.launches):
        raise UserError(f"{run.path} is no run that has logged a step. Give --rerun the folder of one.")
    first, stored = run.launches[0], {row["step"]: row for row in run.metrics}
    end = max(first["step"] + steps, min((step for step in stored if step > first["step"]), default=0))
    stored = {step: row for step, row in stored.items() if step <= end}
    beside = run.path.parent if os.access(run.path.parent, os.W_OK) else None  # where there is room for such a run
    with tempfile.TemporaryDirectory(prefix=".rerun-", dir=beside) as scratch, Starter(None) as starter:
        config = attrs.evolve(_as_first_launched(run), run_dir=f"{scratch}/run", sweep="rerun", keep_best=False)
        config = attrs.evolve(config, save_interval=config.num_train_steps, allow_changed_code=True)
        changed = list(_changed_code(run, config))
        try:
            ingredients = Preflight(config, fetch=True).ingredients
            assert ingredients is not None
            training = starter.start(ingredients := _with_own_statistics(ingredients, run))
            changed += _changed_inputs(first, ingredients, training)
            for step, row in _rows(training, ingredients.first_step, stored):
                if wrong := _differences(stored[step], row, tolerance):
                    compared = [own for own in stored if own <= step]
                    return Rerun(steps=compared, difference=f"Step {step} differs: {wrong}.", changed=changed)
                log.info("Step %d agrees.", step)
        except (UserError, RunFailedError) as error:
            return Rerun(steps=[], difference=f"The run cannot be repeated. {error}", changed=changed)
    return Rerun(steps=list(stored), difference=None, changed=changed)


def _as_first_launched(run: Run) -> registry.TrainConfig:
    """The run's config, without the changes that later launches were allowed."""
    config = run.config
    known, changes = registry.flatten(config), [own for launch in run.launches[:0:-1] for own in launch["changes"]]
    return registry.with_values(
        config, {own["path"]: own["old"] for own in changes if own["path"] in known}, follow=False
    )


def _with_own_statistics(ingredients: Ingredients, run: Run) -> Ingredients:
    """On the same data the run's statistics are used, as fresh ones would hide a transform that scales otherwise."""
    if isinstance(ingredients, PolicyIngredients) and run.checkpoint:
        with contextlib.suppress(UserError):
            if (saved := Checkpoint(run.path / str(run.steps[0]))).facts["data_fingerprint"] == ingredients.fingerprint:
                return attrs.evolve(ingredients, statistics=ingredients.model.statistics_in(saved))
    return ingredients


def _rows(training: Training, first_step: int, stored: Mapping[int, Metrics]) -> Iterator[tuple[int, Metrics]]:
    """The metrics at the steps of the `stored` rows, each averaged over the same steps as that row."""
    tally = Tally()
    if first_step == 0 and 0 in stored:
        yield 0, training.evaluate()
    for step in range(first_step + 1, max(stored) + 1):
        try:
            tally.add(training.step(step - 1))
        except SkippedUpdate:
            tally.skip()
        if step in stored:
            row = tally.take_row() | training.inspect(step)
            was_evaluated = any(name.startswith("val_") or name == "success_rate" for name in stored[step])
            yield step, row | (training.evaluate() if was_evaluated else {})


def _differences(stored: Metrics, now: Metrics, tolerance: float) -> str:
    return ", ".join(
        f"{name} was {value:.8g} and is {now[name]:.8g}"
        for name, value in stored.items()
        if name in now and not name.endswith(_BY_CHANCE)
        if not math.isclose(value, now[name], rel_tol=tolerance, abs_tol=tolerance / 100)
    )


def _changed_code(run: Run, config: registry.TrainConfig) -> Iterator[str]:
    recorded = run.launches[0].get("code", {})
    paths = [path for path, now in code.digests(config).items() if recorded.get(path, now) != now]
    with contextlib.suppress(IndexError, UserError):  # the outputs of transforms are in the checkpoints
        paths += [change.path for change in origins.changed_code(Checkpoint(run.path / str(run.steps[0])), config)]
    for path in dict.fromkeys(paths):
        _, noun, name = path.split(".", 2)
        yield f"the code of the {noun} {name}"


def _changed_inputs(first: Mapping[str, Any], ingredients: Ingredients, training: Training) -> Sequence[str]:
    now = provenance.describe_launch(
        ingredients.config, training.devices, ingredients.identify(), resumed=None, changes=(), damaged=()
    )
    found = []
    if first["data"]["fingerprint"] != ingredients.fingerprint:
        found.append(f"the data in {', '.join(now['datasets']) or 'the simulator'}")
    if first["weights"].get("sha256") != now["weights"].get("sha256"):
        found.append("the starting weights")
    pairs: dict[str, list[Any]] = {
        "the commit": [(launch["git"] or {}).get("commit") for launch in (first, now)],
        "the device": [f"{len(launch['devices'])} x {launch['device']}" for launch in (first, now)],
        "the host": [launch["host"] for launch in (first, now)],
        "the version of Python": [launch["python"] for launch in (first, now)],
        **{f"the version of {name}": [launch["packages"].get(name) for launch in (first, now)] for name in _LIBRARIES},
    }
    return found + [f"{what} ({old} -> {new})" for what, (old, new) in pairs.items() if old != new]
