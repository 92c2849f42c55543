"""The device that Torch computes on, and moving arrays to and from it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch

from trainers import host
from trainers.backend import Blueprint, Device


def torch_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device() -> Device:
    if not torch.cuda.is_available():
        return Device("CPU", host.available_memory(), is_accelerator=False)
    free, _ = torch.cuda.mem_get_info()
    return Device(torch.cuda.get_device_name(), free + torch.cuda.memory_reserved(), is_accelerator=True)


@contextlib.contextmanager
def precision_for(blueprint: Blueprint) -> Iterator[None]:
    """Let the few float32 products of a bfloat16 model use tensor cores, as in JAX. In float32, none do."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee" if blueprint.dtype == "float32" else "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the host that shares the array's memory. It is only ever read."""
    if array.dtype == ml_dtypes.bfloat16:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.ascontiguousarray(array))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_device(arrays: Any) -> Any:
    """Copy an array, or named tuples of them, to the device without waiting for the work that is queued there."""
    if isinstance(arrays, tuple):
        return type(arrays)(*map(to_device, arrays))
    tensor = from_numpy(arrays)
    return tensor.pin_memory().cuda(non_blocking=True) if torch.cuda.is_available() else tensor
