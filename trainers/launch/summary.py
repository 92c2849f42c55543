"""What follows from a config, worked out without its data and without a framework."""

from typing import Any

import registry
from registry.schema import RobotConfig, for_robot_grpo, for_robots
from registry.schema.sizes import OPENVLA_SIZES
from robots import SLOTS
from trainers.algorithms.grpo.sizes import sizes
from trainers.algorithms.robot_grpo import sizes as robot_sizes
from trainers.models import memory
from trainers.models.families import leaves_of
from trainers.models.openvla.architecture import patches
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import BatchShape, padded_length


def summarize(config: registry.TrainConfig) -> dict[str, Any]:
    """Tokens and memory are upper bounds: a run uses only the cameras and the prompt length that its data needs."""
    if isinstance(config.algorithm, registry.GRPO):  # a language model's sizes come with its weights
        return {"fingerprint": registry.fingerprint(config), **sizes(config.algorithm)}
    config = for_robots(config)
    leaves, (shape, tokens) = leaves_of(config.model), _largest_sample(config)
    rollout = {}
    if isinstance(config.algorithm, registry.RobotGRPO):
        grpo = for_robot_grpo(config)
        rollout = robot_sizes.sizes(grpo) | {"rollout_bytes": robot_sizes.rollout_bytes(grpo, shape)}
    micro_batch_size = config.micro_batch_size or 1
    return {
        "fingerprint": registry.fingerprint(config),
        "parameters": sum(leaf.size for leaf in leaves),
        "trainable_parameters": sum(leaf.size for leaf in leaves if leaf.trained),
        "tokens_per_sample": {"total": sum(tokens.values()), **tokens},
        "device_memory_bytes": {
            "state": memory.state_bytes(config),
            "step": memory.step_bytes(config, shape, micro_batch_size, recompute=True),
            "at_micro_batch_size": micro_batch_size,
        },
        "checkpoint_bytes": memory.checkpoint_bytes(config),
        **rollout,
    }


def _largest_sample(config: RobotConfig) -> tuple[BatchShape, dict[str, int]]:
    model, robot, text = config.model, config.data.robot, padded_length(config.model.max_token_len)
    if isinstance(model, registry.OpenVLAOFTConfig):
        shape = BatchShape(SLOTS[:1], text, model.action_horizon)
        pictures, actions = patches(OPENVLA_SIZES[model.variant]), model.action_horizon * model.action_dim
    else:
        architecture = Architecture.from_config(model)
        possible = [camera.slot for camera in robot.cameras if camera.slot] if robot else SLOTS
        shape = BatchShape(tuple(config.data.cameras.by_slot() or possible), text, model.action_horizon, text)
        pictures = shape.picture_tokens(architecture)
        actions = shape.suffix_length(architecture) if architecture.expert else 0  # pi0-FAST's are in its prompt
    return shape, {"pictures": pictures, "prompt": model.max_token_len, "actions": actions}
