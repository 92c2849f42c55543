"""Which checkpoint a run continues from, and whether it may under today's config and data."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import registry
from registry.diff import Change, changes
from robots.errors import UserError
from trainers.checkpoint.folder import CONFIG, Checkpoint
from trainers.checkpoint.store import CheckpointError, DamagedError
from trainers.runs.run import Run
from trainers.runs.tally import Tally

log = logging.getLogger(__name__)

# More steps only extend a run. The checkpoint replaces the starting weights, the statistics and the tokenizers. The
# data is compared by its content, so that a dataset may move.
_FREE_TO_CHANGE = (
    "num_train_steps",
    "algorithm.max_epochs",
    "weight_loader.",
    "data.assets.",
    "data.statistics",
    "model.tokenizer",
    "model.action_tokenizer",
)
_NAME_THE_DATA = ("data.repo_id", "data.extra_repo_ids", "data.revision", "data.train_files", "data.val_files")


def find_checkpoint(
    run: Run, config: registry.TrainConfig, damaged: Sequence[Path]
) -> tuple[Checkpoint | None, list[Path]]:
    """The run's newest checkpoint that is not known to be damaged, or else the one that it was to continue.

    Returns:
        That checkpoint, and the newer ones.
    """
    passed_over: list[Path] = []
    for folder in (run.path.resolve() / str(step) for step in reversed(run.steps if config.resume else [])):
        try:
            if folder not in damaged:
                return _opened(Checkpoint(folder), config), passed_over
        except DamagedError as error:
            report_damage(error)
        passed_over.append(folder)
    if passed_over:
        raise CheckpointError(
            f"Every checkpoint in {run.path} is damaged, and none was changed. Restore one, or pass --overwrite to "
            "start again."
        )

    source = config.resume_from or (config.resume and (run.path / CONFIG).is_file() and run.values.get("resume_from"))
    if not source:
        return None, []
    checkpoint = Checkpoint(source)
    _ = checkpoint.train_state  # which explains what to do with a checkpoint that is not ours
    if checkpoint.folder.parent == run.path.resolve():
        raise CheckpointError(f"{source} belongs to this very run. Pass --resume, or give the new run another name.")
    return _opened(checkpoint, config, steps_left=1), []


def report_damage(error: DamagedError) -> None:
    log.warning("%s Trying the checkpoint before it.", str(error).rpartition(" Copy")[0] or error)


def check_unchanged(run: Run, config: registry.TrainConfig, step: int, damaged: Sequence[Path]) -> None:
    """Check, under the lock, that no other process has used the folder while this one loaded its weights."""
    run.check_may_start(config)
    newest = [saved for saved in run.steps if run.path.resolve() / str(saved) not in damaged][-1:]
    if config.resume and newest not in ([], [step]):
        raise UserError(f"Another process saved a checkpoint in {run.path} meanwhile. Run the command again.")


def saved_tally(checkpoint: Checkpoint | None) -> Tally:
    return Tally(**checkpoint.facts["tally"]) if checkpoint and "tally" in checkpoint.facts else Tally()


def _opened(checkpoint: Checkpoint, config: registry.TrainConfig, steps_left: int = 0) -> Checkpoint:
    checkpoint.check_files()
    if checkpoint.config and checkpoint.config.algorithm.type != config.algorithm.type:
        raise CheckpointError(
            f"{checkpoint.folder} is of {checkpoint.config.name}, another kind of run. Give that entry, or start from "
            "its weights with --weight-loader.params-path."
        )
    if checkpoint.step + steps_left > config.num_train_steps:
        raise UserError(f"The run is at step {checkpoint.step} already. Pass a larger --num-train-steps.")
    return checkpoint


def check_changes(checkpoint: Checkpoint, config: registry.TrainConfig, data_fingerprint: str) -> list[Change]:
    """The changes that make the rest of the run another experiment. Unless they are allowed, they are an error."""
    assert checkpoint.config is not None
    assert checkpoint.manifest is not None
    found = [
        change
        for change in changes(registry.flatten(checkpoint.config), registry.flatten(config))
        if change.affects_results and not change.path.startswith(_FREE_TO_CHANGE + _NAME_THE_DATA)
    ]
    if (before := checkpoint.manifest["data_fingerprint"]) != data_fingerprint:
        found.append(Change("the content of the data", before, data_fingerprint))
    if found and not config.allow_config_change:
        raise UserError(
            f"The run was trained differently up to {checkpoint.folder}:"
            + "".join(f"\n      {describe(change)}" for change in found)
            + "\n    Resume with the values that it had, or pass --allow-config-change."
        )
    return found


def describe(change: Change) -> str:
    def text(value: Any) -> str:
        return json.dumps(value["name"] if change.path == "data.robot" and value else value, ensure_ascii=False)

    return f"{change.path}: {text(change.old)} -> {text(change.new)}"
