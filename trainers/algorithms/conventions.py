"""The conventions in which a run differs from the policy that it starts from."""

import registry
from registry import code
from registry.comparable import differing
from registry.diff import Change
from registry.flat import flatten_stored
from registry.schema import RobotConfig
from trainers.checkpoint.folder import Checkpoint
from trainers.data import probes

# A policy that is handed other inputs than it was trained on, or whose outputs are read otherwise, never succeeds.
_HOW_IT_SEES_THE_ROBOT = (
    "model.discrete_state_input",
    "model.action_horizon",
    "model.normalization",
    "data.use_delta_joint_actions",
    "data.delta_from",
    "data.relative_poses",
    "data.pose_rotation",
    "data.adapt_to_pi",
    "data.transforms",
)


def differences(parent: Checkpoint, config: RobotConfig) -> list[Change]:
    """The settings, and the transforms' code, that differ. Empty for weights that do not record their own."""
    if parent.origin is None:
        return []
    before, now = flatten_stored(parent.origin["config"]), registry.flatten(config)
    before = dict.fromkeys(now.keys() & set(_HOW_IT_SEES_THE_ROBOT)) | before
    paths = differing((before, now), ("data.robot", *_HOW_IT_SEES_THE_ROBOT))
    return [*(Change(path, before[path], now[path]) for path in paths), *probes.changes(parent.origin, config)]


def is_code(change: Change) -> bool:
    return change.path.startswith(code.TRANSFORM)
