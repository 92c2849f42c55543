"""The Torch backend, and the layers that several families of models are made of."""

from trainers.backends.on_torch.device import device, local_device_count, staged
from trainers.backends.on_torch.learner import TorchLearner as learner  # noqa: N813
from trainers.backends.on_torch.network import load_network as network
from trainers.backends.on_torch.team import gather, join

__all__ = ["device", "gather", "join", "learner", "local_device_count", "network", "staged"]
