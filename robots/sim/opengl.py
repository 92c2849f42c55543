"""Chooses how MuJoCo renders without a screen."""

import contextlib
import ctypes.util
import os
from collections.abc import Iterator
from pathlib import Path

from robots.sim import egl

_LIBRARIES = {"osmesa": ("OSMesa", "libosmesa6"), "egl": ("EGL", "libegl1")}


def missing_libraries(simulator: str, *others: tuple[str, str]) -> Iterator[str]:
    """A problem if the renderer's library is absent, or one of `others`. Each is a name and its Debian package."""
    needed = [_LIBRARIES.get(_renderer()), *others]
    if missing := [package for name, package in filter(None, needed) if not ctypes.util.find_library(name)]:
        yield f"{simulator} lacks libraries to render with {_renderer()}. Run `apt-get install {' '.join(missing)}`."


def chosen() -> contextlib.AbstractContextManager:
    """Choose the renderer and its GPU. MuJoCo reads those as it is imported, so import it in this context."""
    os.environ["MUJOCO_GL"] = _renderer()
    os.environ.setdefault("PYOPENGL_PLATFORM", _renderer())
    return egl.on_own_gpu() if _renderer() == "egl" else contextlib.nullcontext()


def _renderer() -> str:
    has_gpu = Path("/proc/driver/nvidia/version").exists()
    return os.environ.get("MUJOCO_GL", "").lower() or ("egl" if has_gpu else "osmesa")
