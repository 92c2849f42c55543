"""Checks that a checkpoint is as it was saved, and that a run has all that a finished one must."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import attrs

from robots.errors import Findings, UserError
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.names import is_checkpoint
from trainers.checkpoint.store import Tree
from trainers.runs.run import METRICS, Run
from trainers.runs.tracking.tensorboard_sink import logged_steps
from trainers.system.assets import pins
from trainers.system.assets.digests import SUMS


@attrs.frozen
class Verdict:
    """The result of `verify`: the checkpoints that were read, and the problems that were found."""

    path: Path
    checkpoints: list[Path]
    problems: list[str]


def verify(path: Path) -> Verdict:
    if (run := Run(path)).exists:
        checkpoints = [path / str(step) for step in run.steps]
        problems = [*_run_problems(run), *itertools.chain(*map(_checkpoint_problems, checkpoints))]
        return Verdict(path, checkpoints, problems)
    folder = path.resolve().parent if path.name == "params" else path
    if not (is_checkpoint(folder) or (folder / SUMS).is_file()):
        raise UserError(f"{path} is neither a run nor a checkpoint. Give the folder of one.")
    return Verdict(path, [folder], _checkpoint_problems(folder))


def _checkpoint_problems(folder: Path) -> list[str]:
    findings = Findings()
    with findings.check():
        findings.problems += pins.against_sums(folder)
        checkpoint = Checkpoint(folder) if is_checkpoint(folder) else None
        if checkpoint is None or checkpoint.manifest is None:
            if not (folder / SUMS).is_file():
                findings.add(f"{folder} has neither trainbook's manifest nor a {SUMS} to be checked against.")
            return findings.problems
        checkpoint.check_files()
        has_state = "train_state" in checkpoint.manifest["arrays"]  # `gc` may have dropped it
        for tree in (checkpoint.params, *([checkpoint.train_state] if has_state else [])):
            assert isinstance(tree, Tree)
            for array in tree.paths:
                with findings.check():
                    tree.verify(array)
    return findings.problems


def _run_problems(run: Run) -> Iterator[str]:
    try:
        values, status, logged = run.values, run.status, [row["step"] for row in run.metrics]
        state, target = run.state, values["num_train_steps"]
    except UserError as error:
        yield from error.problems
        return
    if state != "finished":
        yield f"The run is {state}, not finished. {status.get('reason', '')}".strip()
    if target not in run.steps:
        yield f"There is no checkpoint of the last step, {target}. The newest is {max(run.steps, default='none')}."
    if target not in logged:
        yield f"{METRICS} has no row for the last step, {target}."
    if logged != sorted(set(logged)):
        yield f"{METRICS} has steps twice or out of order."
    if target not in logged_steps(run.path / "tensorboard"):
        yield f"TensorBoard's events do not reach the last step, {target}."
