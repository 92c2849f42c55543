"""What follows from a config, worked out without its data and without a framework."""

from typing import Any

import registry
from registry.schema import for_robots
from robots import SLOTS
from trainers.grpo.sizes import sizes
from trainers.pi0 import memory
from trainers.pi0.architecture import Architecture
from trainers.pi0.inputs import BatchShape, padded_length
from trainers.pi0.table import leaves_of


def summarize(config: registry.TrainConfig) -> dict[str, Any]:
    """Tokens and memory are upper bounds: a run uses only the cameras and the prompt length that its data needs."""
    if isinstance(config.algorithm, registry.GRPO):  # a language model's sizes come with its weights
        return {"fingerprint": registry.fingerprint(config), **sizes(config.algorithm)}
    config = for_robots(config)
    model, robot = config.model, config.data.robot
    architecture, leaves = Architecture.from_config(model), leaves_of(model)
    possible = [camera.slot for camera in robot.cameras if camera.slot] if robot else SLOTS
    text = padded_length(model.max_token_len)
    shape = BatchShape(tuple(config.data.cameras.by_slot() or possible), text, model.action_horizon, text)
    tokens = {
        "pictures": shape.picture_tokens(architecture),
        "prompt": model.max_token_len,
        "actions": shape.suffix_length(architecture) if architecture.expert else 0,  # pi0-FAST's are in its prompt
    }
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
    }
