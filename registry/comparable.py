"""Says why a metric of one run cannot be compared with the same metric of another.

The rules work on flat values. Those of a run may also have digests of its code, and of the data that it held out.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from registry.flat import CODE, Flat

HELD_OUT = "held_out"
"""The key of a digest of the frames that a run held out, and of the joints that its `val_action_error` counts."""

BEST_FIRST = ("success_rate", "val_reward", "val_action_error", "val_loss", "reward", "loss")
"""The metrics by which runs are compared if none is named: the first that they have logged."""

RECORDING = (
    "data.repo_id",
    "data.revision",
    "data.extra_repo_ids",
    "data.weights",
    "data.episodes",
    "data.exclude_episodes",
)
ACTION_SPACE = (
    "data.robot",
    "data.state_keys",
    "data.action_sequence_keys",
    "data.state_joints",
    "data.action_joints",
    "data.joints_by_name",
    "data.transforms",
    f"{CODE}transform",
    "data.adapt_to_pi",
    "data.use_delta_joint_actions",
    "data.delta_from",
    "data.relative_poses",
    "data.pose_rotation",
    "model.action_horizon",
)
_TARGETS = (
    *ACTION_SPACE,
    *("model.normalization", "model.pi05", "model.action_dim", "model.action_tokenizer"),
    *("data.statistics", "data.assets"),
)
_LOSS = (
    "model.type",
    "model.max_delay",
    "model.kl_weight",
    "algorithm.mask_padded_steps",
    "algorithm.mask_padded_dimensions",
)
_OBJECTIVE = ("algorithm.type", f"{CODE}algorithm", "algorithm.aggregation")  # val_loss is the model's own in any case
_REWARD = (
    *(f"algorithm.reward{end}" for end in ("", "_file", "_function", "_kwargs", "_right", "_wrong", "_coef")),
    f"{CODE}reward",
)
_TASK = ("algorithm.simulator", f"{CODE}simulator", "algorithm.max_episode_steps")


def more_is_better(metric: str) -> bool:
    return any(word in metric for word in ("success", "reward", "accuracy"))


def differing(flats: Sequence[Flat], fields: Sequence[str]) -> list[str]:
    """The paths at or below `fields` in which the configs differ.

    A field that only some have is passed over: it came with a release or with a kind, or is not recorded.
    """
    below = tuple(f"{field}." for field in fields)
    paths = [path for path in sorted(set().union(*flats)) if path in fields or path.startswith(below)]
    found = [path for path in paths if _differ([flat[path] for flat in flats if path in flat])]
    return sorted(found, key=lambda path: next(n for n, own in enumerate(fields) if f"{path}.".startswith(f"{own}.")))


def warning(metric: str, flats: Sequence[Flat]) -> str | None:
    """A sentence on why `metric` cannot be compared between the runs. None if nothing is known against it."""
    if not (found := list(reasons(metric, flats))):
        return None
    is_mended = metric == "val_loss" and not list(reasons("val_action_error", flats))
    return f"{metric} is not comparable between these runs: {'; '.join(found)}.{' Use val_action_error.' * is_mended}"


def reasons(metric: str, flats: Sequence[Flat]) -> Iterator[str]:
    def because(what: str, fields: Sequence[str]) -> list[str]:
        return [f"{what} ({', '.join(paths)})"] if (paths := differing(flats, fields)) else []

    if metric.startswith("val_"):
        if causes := split_differences(flats):
            yield f"they hold out different data ({', '.join(causes)})"
        yield from because("they evaluate on different samples", ("algorithm.val_samples", "algorithm.val_prompts"))
    if metric in ("loss", "val_loss"):
        yield from because("their targets are defined or normalised differently", _TARGETS)
        yield from because("they have different losses", _LOSS + _OBJECTIVE * (metric == "loss"))
        yield from because("they learn from different data, with its own statistics", (*RECORDING, "data.train_files"))
    if metric == "val_action_error":
        steps = [flat.get("algorithm.val_action_steps") or flat.get("model.action_horizon") for flat in flats]
        if _differ(steps):
            yield "they predict different numbers of steps, unless --algorithm.val-action-steps gives all the same"
    if "reward" in metric or "accuracy" in metric:
        yield from because("they have different rewards", _REWARD)
    if metric in ("reward", "accuracy"):
        yield from because("they train on different prompts", ("data.train_files",))
    if metric == "reward" or metric in ("success_rate", "rollout_success_rate"):
        yield from because("they play different tasks", _TASK)


def split_differences(flats: Sequence[Flat]) -> list[str]:
    """What makes the configs hold out different data. Empty if they hold out the same, or if one holds out none."""
    flats = [flat for flat in flats if any(flat.get(f"data.val_{end}") for end in ("fraction", "episodes", "files"))]
    splits = [_split(flat) for flat in flats]
    causes = [
        path
        for path in dict.fromkeys(key for own in splits for key in own)
        if _differ([own.get(path) for own in splits])
    ]
    if flats and all(HELD_OUT in flat for flat in flats):
        return (causes or ["the content of the data"]) if differing(flats, [HELD_OUT]) else []
    return causes


def _split(flat: Flat) -> Flat:
    """The values that decide what a config holds out."""
    if flat.get("data.val_files"):
        return {"data.val_files": flat["data.val_files"]}
    paths = ["data.repo_id", "data.revision", "data.extra_repo_ids", "data.train_files", "data.val_episodes"]
    if not flat.get("data.val_episodes") or flat.get("data.extra_repo_ids"):
        seed = "seed" if flat.get("data.split_seed") is None else "data.split_seed"
        paths += ["data.val_fraction", seed, "data.episodes", "data.exclude_episodes"]
    return {path: flat.get(path) for path in paths}


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)
