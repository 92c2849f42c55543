"""pi0 in Torch, and its update."""

from typing import Any

from trainers.backend import Blueprint
from trainers.torch_backend.device import device
from trainers.torch_backend.learner import TorchLearner
from trainers.torch_backend.network import load_network as network
from trainers.torch_backend.team import gather, join

__all__ = ["device", "gather", "join", "learner", "local_device_count", "network"]


def local_device_count() -> int:
    return 1


def learner(blueprint: Blueprint, *args: Any) -> TorchLearner:
    if blueprint.mesh is None:
        return TorchLearner(blueprint, *args)
    from trainers.torch_backend.sharded import ShardedLearner  # importing FSDP takes seconds

    return ShardedLearner(blueprint, *args)
