"""The device that JAX computes on, and how programs are compiled for it."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from trainers.backends.gpu import check_cpu_is_meant
from trainers.backends.interface import Blueprint, Device
from trainers.backends.on_jax.sharded import device_mesh
from trainers.core.batch import Arrays
from trainers.system import compile_cache, host

# JAX reserves 75% of a GPU by default, and the state of a full fine-tune alone is 79% of an 80 GB card.
if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")

_PINNED_BYTES = 2**28
_SMALL_ARRAYS_BYTES = 2**26

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS needs no long tuning, and adds a bias and GELU as it writes
        "xla_gpu_dot_merger_threshold_mb": 0,  # to merge two products, XLA would copy their weights
    },
    "cpu": {"xla_backend_optimization_level": 1},  # compiles a third sooner, and runs as fast
}


def device() -> Device:
    first = jax.local_devices()[0]
    if first.platform == "cpu":
        if "cpu" not in (jax.config.values["jax_platforms"], jax.config.values["jax_platform_name"]):
            cuda = next((major for major in (13, 12) if importlib.util.find_spec(f"jax_cuda{major}_plugin")), None)
            check_cpu_is_meant("JAX", cuda, "Run `pip install '.[jax-cuda]'` in trainbook's clone.")
        return Device("CPU", host.available_memory(), is_accelerator=False)
    return Device(first.device_kind, first.memory_stats()["bytes_limit"], is_accelerator=True)


def has_hopper_kernels(blueprint: Blueprint) -> bool:
    """Whether a model may use the kernels that are cut to fit an H100 or H200.

    Pallas promises no stable interface, so they are used only under the versions of JAX that they were tested with.
    """
    is_tested = (0, 10, 2) <= jax.__version_info__ < (0, 12)
    is_suitable = is_tested and blueprint.dtype == "bfloat16"
    return is_suitable and getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


@functools.cache
def keep_compiled_code() -> None:
    """Cache compiled GPU code for the next launch, unless the user has chosen a folder for JAX's own cache."""
    if jax.default_backend() == "gpu" and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # loading takes a hundred small programs
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # those are rewritten in place
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)  # cuDNN's differs in each launch
        compilation_cache.set_cache_dir(str(compile_cache.folder_for("jax")))
        compilation_cache.reset_cache()


def fence_off_small_arrays() -> list[jax.Array]:
    """Leave a gap in each GPU's memory, which stays apart from the rest for as long as the result is held.

    XLA's allocator takes the smallest gap that fits, so batches and results then go there. Otherwise they would shift a
    pass's working memory, and XLA would rewrite the pass's CUDA graph each time, which takes a host 27 ms for pi0.5.
    """
    gpus = [own for own in jax.local_devices() if own.platform == "gpu"]
    gaps_and_fences = [[jnp.zeros(_SMALL_ARRAYS_BYTES, jnp.uint8, device=gpu) for _ in range(2)] for gpu in gpus]
    return [fence for _, fence in jax.block_until_ready(gaps_and_fences)]


def copy_to_host(array: jax.Array) -> np.ndarray:
    """Copy an array to the host through pinned memory.

    Unlike `np.asarray`, that lets several threads copy at once. JAX never frees pinned memory.
    """
    (owner,) = array.devices()
    if owner.platform != "gpu" or not (array.ndim and array.size):
        return np.array(array)
    pinned = jax.sharding.SingleDeviceSharding(owner, memory_kind="pinned_host")
    copy, rows = np.empty(array.shape, array.dtype), max(1, len(array) * _PINNED_BYTES // array.nbytes)
    for start in range(0, len(array), rows):
        block = (
            array if rows >= len(array) else jax.lax.dynamic_slice_in_dim(array, start, min(rows, len(array) - start))
        )
        copy[start : start + rows] = np.asarray(jax.device_put(block, pinned))
    return copy


def compile_for(blueprint: Blueprint, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` of `function(blueprint, ...)`, in which float32 means float32 on a GPU too."""

    def on_mesh() -> contextlib.AbstractContextManager:
        mesh = blueprint.mesh
        return jax.sharding.use_abstract_mesh(device_mesh(mesh).abstract_mesh) if mesh else contextlib.nullcontext()

    def with_precision(*args: Any) -> Any:
        with jax.default_matmul_precision("highest" if blueprint.dtype == "float32" else None), on_mesh():
            return function(blueprint, *args)

    with_precision.__name__ = function.__name__
    defaults, users = _COMPILER_OPTIONS.get(jax.default_backend(), {}), os.environ.get("XLA_FLAGS", "")
    compiler_options = {name: value for name, value in defaults.items() if name not in users}
    if blueprint.options.deterministic and jax.default_backend() == "gpu":
        compiler_options = compiler_options | {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
    return jax.jit(with_precision, compiler_options=compiler_options, **options)


def staged(arrays: Arrays) -> Arrays:
    return arrays  # JAX stages on threads of its own
