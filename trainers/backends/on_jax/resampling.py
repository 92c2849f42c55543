"""Resizes pictures on the card."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from robots.resampling import resampled

_MOST_SIZES = 16
_compiler = ThreadPoolExecutor(1)
_programs: dict[tuple, Future[Callable[[np.ndarray], jax.Array]]] = {}


def resample(picture: np.ndarray, rows: int, columns: int) -> np.ndarray | None:
    """A `Resampler`. No request waits for the compiler: it declines a new size while that is compiled on a thread."""
    sizes = picture.shape, rows, columns
    if sizes not in _programs and len(_programs) < _MOST_SIZES:
        _programs[sizes] = _compiler.submit(_compiled, *sizes)
    program = _programs.get(sizes)
    return np.asarray(program.result()(picture)) if program and program.done() else None


def _compiled(shape: tuple[int, ...], rows: int, columns: int) -> Callable[[np.ndarray], jax.Array]:
    picture = jax.ShapeDtypeStruct(shape, np.uint8)
    return jax.jit(resampled, static_argnums=(1, 2)).lower(picture, rows, columns).compile()
