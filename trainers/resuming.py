"""Whether a run may continue from a checkpoint under today's config and data."""

import json
from typing import Any

import registry
from registry.diff import Change, changes
from robots.datasets import Mixture
from robots.errors import UserError
from robots.norm_stats import compute
from trainers.checkpoint.folder import Checkpoint

# More steps only extend a run. The checkpoint replaces the starting weights, the statistics and the tokenizer. The
# data is compared by its content, so that a dataset may move.
_FREE_TO_CHANGE = ("num_train_steps", "weight_loader.", "data.assets.", "data.statistics", "model.tokenizer")
_NAME_THE_DATA = ("data.repo_id", "data.extra_repo_ids", "data.revision")


def data_fingerprint(data: Mixture) -> str:
    """Covers the episodes, their numbers and their tasks. Pictures are too many to read.

    Checkpoints store it, so the way in which it is computed is part of their format.
    """
    return compute.fingerprint(data, sorted(data.tasks))


def check_changes(checkpoint: Checkpoint, config: registry.TrainConfig, data: Mixture) -> list[Change]:
    """The changes that make the rest of the run another experiment. Unless they are allowed, they are an error."""
    assert checkpoint.config is not None
    assert checkpoint.manifest is not None
    found = [
        change
        for change in changes(registry.flatten(checkpoint.config), registry.flatten(config))
        if change.affects_results and not change.path.startswith(_FREE_TO_CHANGE + _NAME_THE_DATA)
    ]
    if (before := checkpoint.manifest["data_fingerprint"]) != (now := data_fingerprint(data)):
        found.append(Change("the content of the data", before, now))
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
