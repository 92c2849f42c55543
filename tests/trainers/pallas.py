"""Runs Pallas kernels without a GPU."""

import functools

import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.pallas import mosaic_gpu as plgpu

from trainers.backends.on_jax import kernels

needs_hopper = pytest.mark.skipif("getattr(jax.devices()[0], 'compute_capability', 0) != '9.0'", reason="needs Hopper")
on_a_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="the card runs the kernels themselves")


def interpret(monkeypatch):
    def product(left, right):
        """JAX's interpreter has no tensor cores for a transposed tile, or for one in registers."""
        return left[...] @ (right.ref[...].T if hasattr(right, "transforms") else right[...])

    monkeypatch.setattr(plgpu, "kernel", functools.partial(plgpu.kernel, interpret=InterpretGPUParams()))
    monkeypatch.setattr(kernels, "product", product)
