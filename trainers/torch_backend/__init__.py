"""pi0 in Torch, and its update."""

from trainers.torch_backend.device import device
from trainers.torch_backend.learner import TorchLearner as learner  # noqa: N813
from trainers.torch_backend.network import load_network as network

__all__ = ["device", "learner", "network"]
