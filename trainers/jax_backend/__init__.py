"""pi0 in flax nnx, and its update in optax."""

from jax import local_device_count

from trainers.jax_backend.device import device
from trainers.jax_backend.learner import JaxLearner as learner  # noqa: N813
from trainers.jax_backend.network import load_network as network
from trainers.jax_backend.sharded import gather, join

__all__ = ["device", "gather", "join", "learner", "local_device_count", "network"]
