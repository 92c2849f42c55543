"""What the Pallas kernels for a Hopper card share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
"""Within a kernel, an array in the card's memory or in the block's."""

GRAIN = 8
"""Rows are copied in multiples of this."""

ROWS = 64
"""The tensor cores take so many rows at once."""


def padded(array: jax.Array, axis: int, multiple: int = GRAIN) -> jax.Array:
    return jnp.pad(array, [(0, -size % multiple * (own == axis)) for own, size in enumerate(array.shape)])


def kernel(body: Callable[..., None], out_type: Any, **grid: int) -> Callable[..., Any]:
    """A kernel whose `body` takes its inputs, its outputs, and by name the block's place on each axis of the `grid`."""

    @functools.wraps(body)
    def block(*refs: Ref) -> None:
        body(*refs, **{name: jax.lax.axis_index(name) for name in grid})

    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=True)
    return plgpu.kernel(
        block, out_type=out_type, grid=tuple(grid.values()), grid_names=tuple(grid), compiler_params=options
    )


def nth(index: jax.Array | int, size: int) -> pl.Slice | slice:
    return pl.ds(index * size, size)


def fetch(source: Ref, tile: Ref, arrived: Ref) -> None:
    """Start to copy `source` into the first rows of a `tile` in the block's memory."""
    plgpu.copy_gmem_to_smem(source, tile.at[: source.shape[0]], arrived)


def store(value: jax.Array, target: Ref) -> None:
    """Write the first rows of a `value` to `target`."""

    def through(tile: Ref) -> None:
        tile[...] = value.astype(tile.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile.at[: target.shape[0]], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(through, plgpu.SMEM(value.shape, target.dtype))


def product(left: Ref | jax.Array, right: Ref) -> jax.Array:
    """Within a kernel, the product of two tiles, in float32."""

    def run(total: Ref) -> jax.Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(run, plgpu.ACC((left.shape[0], right.shape[1])))
