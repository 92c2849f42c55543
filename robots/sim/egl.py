"""Chooses the GPU on which a simulator's process renders."""

import contextlib
import ctypes
import ctypes.util
import os
from collections.abc import Iterator

_EGL_CUDA_DEVICE_NV = 0x323A
_MOST_DEVICES = 64


@contextlib.contextmanager
def on_own_gpu() -> Iterator[None]:
    """Point MuJoCo at the first GPU that this process sees, unless the user has chosen one. Import robosuite inside.

    robosuite reads `CUDA_VISIBLE_DEVICES` as an index of EGL's, but that variable may hold UUIDs, and in a container
    the two count differently. As it is imported, it also insists that the two agree, so the block does not see it.
    """
    if "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        ordinals = _cuda_ordinals()
        os.environ["MUJOCO_EGL_DEVICE_ID"] = (
            str(ordinals.index(0)) if 0 in ordinals else first if first.isdecimal() else "0"
        )
    visible = os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        yield
    finally:
        if visible is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _cuda_ordinals() -> list[int | None]:
    """For each of EGL's devices, its number among the GPUs that CUDA shows this process, or None."""
    find = ctypes.CDLL(ctypes.util.find_library("EGL")).eglGetProcAddress
    find.restype, pointer, number = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32
    addresses = find(b"eglQueryDevicesEXT"), find(b"eglQueryDeviceAttribEXT")
    if not all(addresses):
        return []
    list_devices = ctypes.CFUNCTYPE(ctypes.c_uint, number, pointer, pointer)(addresses[0])
    ask = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, number, pointer)(addresses[1])
    devices, count, ordinal = (pointer * _MOST_DEVICES)(), number(), ctypes.c_ssize_t()
    list_devices(_MOST_DEVICES, devices, ctypes.byref(count))
    return [
        ordinal.value if ask(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal)) else None
        for device in devices[: count.value]
    ]
