"""A transformer layer's products in Pallas, for so few rows that reading the weights and launching take all the time.

Each product is cut into enough blocks to fill a Hopper card. Its tensor cores take 64 rows at once. A block copies only
the rows that it has, and what comes of the others never leaves it. Nothing is summed atomically, so results repeat.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from trainers.backends.on_jax.kernels import GRAIN, ROWS, Ref, fetch, kernel, nth, store

_COLUMNS, _DEPTH = 64, 128  # of the piece of a weight that is read at once
_STAGES = 4  # reads that overlap


def split_product(x: jax.Array, weights: Sequence[jax.Array], splits: int) -> jax.Array:
    """The parts [splits, rows, width] whose sum is the product of `x` with the `weights` side by side."""
    (count, depth), height = x.shape, _height(x)
    starts = [0, *itertools.accumulate(weight.shape[1] // _COLUMNS for weight in weights)]

    def split_product(x: Ref, weights: Sequence[Ref], parts: Ref, *, part: Any, column: Any, row: Any) -> None:
        rows, along = nth(row, height), nth(part, depth // splits)

        def multiply(weight: Ref, start: int) -> None:
            (total,) = _products(x.at[rows, along], weight.at[along, nth(column - start, _COLUMNS)])
            store(total, parts.at[part, rows, nth(column, _COLUMNS)])

        for weight, (start, end) in zip(weights, itertools.pairwise(starts), strict=True):
            pl.when((start <= column) & (column < end))(functools.partial(multiply, weight, start))

    parts = jax.ShapeDtypeStruct((splits, count, starts[-1] * _COLUMNS), x.dtype)
    return kernel(split_product, parts, part=splits, column=starts[-1], row=count // height)(x, weights)


def gated(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    """`gelu(x @ gate) * (x @ up)`."""
    out, height = jax.ShapeDtypeStruct((len(x), gate.shape[1]), x.dtype), _height(x)

    def gated(x: Ref, gate: Ref, up: Ref, out: Ref, *, column: Any, row: Any) -> None:
        rows, columns = nth(row, height), nth(column, _COLUMNS)
        opening, content = _products(x.at[rows], gate.at[:, columns], up.at[:, columns])
        store(jax.nn.gelu(opening, approximate=True) * content, out.at[rows, columns])

    return kernel(gated, out, column=out.shape[1] // _COLUMNS, row=len(x) // height)(x, gate, up)


def _height(x: jax.Array) -> int:
    """The rows of a block: the most that share out those of `x` evenly."""
    return next(rows for rows in range(ROWS, 0, -GRAIN) if len(x) % rows == 0)


def _products(x: Ref, *weights: Ref) -> list[jax.Array]:
    """Within a kernel, the product of `x` with each of the `weights`, in float32."""
    steps = x.shape[1] // _DEPTH
    stages = min(steps, _STAGES)

    def run(rows: Ref, pieces: Sequence[Ref], arrived: Ref) -> list[jax.Array]:
        def start(step: int) -> None:
            along, stage = nth(step, _DEPTH), step % stages
            fetch(x.at[:, along], rows.at[stage], arrived.at[stage])
            for weight, piece in zip(weights, pieces, strict=True):
                fetch(weight.at[along], piece.at[stage], arrived.at[stage])

        def add_up(*totals: Ref) -> list[jax.Array]:
            for step in range(steps):
                plgpu.barrier_wait(arrived.at[step % stages])
                for total, piece in zip(totals, pieces, strict=True):
                    plgpu.wgmma(total, rows.at[step % stages], piece.at[step % stages])
                if step + stages < steps:
                    plgpu.wgmma_wait(0)
                    start(step + stages)
            return [total[...] for total in totals]

        for step in range(stages):
            start(step)
        return pl.run_scoped(add_up, *(plgpu.ACC((ROWS, _COLUMNS)) for _ in weights))

    return pl.run_scoped(
        run,
        plgpu.SMEM((stages, ROWS, _DEPTH), x.dtype),
        [plgpu.SMEM((stages, _DEPTH, _COLUMNS), x.dtype) for _ in weights],
        plgpu.Barrier(num_arrivals=1 + len(weights), num_barriers=stages),
    )
