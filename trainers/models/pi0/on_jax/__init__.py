"""The pi0 family in Flax NNX."""

from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.weights import Slices
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.on_jax.pi0 import Pi0
from trainers.models.pi0.on_jax.pi0_fast import Pi0Fast


def build(slices: Slices, blueprint: Blueprint[Architecture]) -> nnx.Module:
    return (Pi0 if blueprint.architecture.expert else Pi0Fast)(slices, blueprint)
