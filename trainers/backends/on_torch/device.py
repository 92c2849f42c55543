"""The device that Torch computes on, and moving arrays to and from it."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch

from trainers.backends.gpu import check_cpu_is_meant
from trainers.backends.interface import Blueprint, Device
from trainers.backends.on_torch.compiler import has_compiler
from trainers.core.batch import Arrays, map_arrays
from trainers.system import host


def torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def local_device_count() -> int:
    return 1


def check_device() -> None:
    """Refuse the CPU where the user expects a GPU."""
    if not torch.cuda.is_available():
        cuda = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
        check_cpu_is_meant("Torch", cuda, "Install a build of torch for CUDA.")


def device() -> Device:
    check_device()
    if not torch.cuda.is_available():
        return Device("CPU", host.available_memory(), is_accelerator=False, has_compiler=False)
    free, _ = torch.cuda.mem_get_info()
    size = free + torch.cuda.memory_reserved()
    return Device(torch.cuda.get_device_name(), size, is_accelerator=True, has_compiler=has_compiler())


@contextlib.contextmanager
def precision_for(blueprint: Blueprint) -> Iterator[None]:
    """Let the few float32 products of a bfloat16 model use tensor cores, as in JAX. In float32, none do."""
    if blueprint.options.deterministic and not torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        with _deterministic(), precision_for(blueprint):
            yield
        return
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = matmul.fp32_precision, convolution.fp32_precision
    matmul.fp32_precision = convolution.fp32_precision = "ieee" if blueprint.dtype == "float32" else "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision, convolution.fp32_precision = before


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)  # also keeps the compiler from choosing kernels by timing them
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the host that shares the array's memory."""
    if array.dtype == ml_dtypes.bfloat16:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.asarray(array, order="C"))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def type_name(tensor: torch.Tensor) -> str:
    """The name that NumPy has for the tensor's type."""
    return str(tensor.dtype).removeprefix("torch.")


def copy_to_host(tensor: torch.Tensor) -> np.ndarray:
    # Filling the array maps its pages on this thread. Left to the copy, all threads would queue for the driver.
    array = np.full(tensor.shape, 0, type_name(tensor))
    from_numpy(array).copy_(tensor.detach())
    return array


def pinned(array: np.ndarray) -> torch.Tensor:
    """The array in page-locked memory, from which a GPU copies by itself."""
    if not (tensor := from_numpy(array)).is_pinned():
        tensor = torch.empty_like(tensor, pin_memory=True)
        np.copyto(to_numpy(tensor), array)  # Torch's own copy would set all cores spinning
    return tensor


def staged(arrays: Arrays) -> Arrays:
    return map_arrays(lambda array: to_numpy(pinned(array)), arrays) if torch.cuda.is_available() else arrays


def to_device(arrays: Arrays) -> Arrays:
    """Copy arrays to the device without waiting for the work that is queued there."""
    if not torch.cuda.is_available():
        return map_arrays(from_numpy, arrays)
    return map_arrays(lambda array: pinned(array).cuda(non_blocking=True), arrays)


class Arriving:
    """A tensor on its way to the host. Reading it does not wait for what is queued later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def tolist(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()
