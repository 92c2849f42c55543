"""The JAX backend, and the layers that families of models are made of."""

from jax import local_device_count

from trainers.backends.on_jax.device import device, staged
from trainers.backends.on_jax.mirrored import learner_for as learner
from trainers.backends.on_jax.network import load_network as network
from trainers.backends.on_jax.sharded import gather, join

__all__ = ["device", "gather", "join", "learner", "local_device_count", "network", "staged"]
