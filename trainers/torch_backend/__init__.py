"""The robot policies in Torch, and their updates."""

from trainers.torch_backend.device import device, local_device_count
from trainers.torch_backend.learner import TorchLearner as learner  # noqa: N813
from trainers.torch_backend.network import load_network as network
from trainers.torch_backend.team import gather, join

__all__ = ["device", "gather", "join", "learner", "local_device_count", "network"]
