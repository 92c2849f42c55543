"""pi0 in flax nnx, and its update in optax."""

from trainers.jax_backend.device import device
from trainers.jax_backend.learner import JaxLearner as learner  # noqa: N813
from trainers.jax_backend.network import load_network as network

__all__ = ["device", "learner", "network"]
