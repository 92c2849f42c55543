"""A norm's backward pass in Triton. It reads each row once, where the compiler takes a second pass for the weights."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor


def pull_back(
    x: Tensor, scale: Tensor, passed: Tensor, errors: Sequence[Tensor], epsilon: float, out: Tensor, sums: Tensor
) -> None:
    """Write the gradient of `x` to `out`, with the one that has `passed` the norm. All tensors must be contiguous.

    Args:
        errors: The parts of the gradient of the norm's result.
        sums: [blocks, 1 or 2, width], for each block's part of the gradient of the scale, and of the bias if the norm
            has one and so centres its input. Nothing is summed atomically.
    """
    blocks, weights, width = sums.shape
    _pull_back[(blocks,)](
        x, scale, passed, tuple(errors), out, sums, x.numel() // width, epsilon, weights, width,
        triton.next_power_of_2(width),
    )  # fmt: skip


@triton.jit
def _pull_back(
    inputs, scale, passed, errors, out, sums, count, epsilon,
    weights: tl.constexpr, width: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, WIDTH)
    inside = dims < width
    factors = tl.load(scale + dims, inside, 0.0)
    of_scale, of_bias = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        at, error = tl.cast(row, tl.int64) * width + dims, tl.zeros([WIDTH], tl.float32)
        x, beside = tl.load(inputs + at, inside, 0.0).to(tl.float32), tl.load(passed + at, inside)
        for index in tl.static_range(len(errors)):
            error += tl.load(errors[index] + at, inside, 0.0)
        if weights == 2:
            x = tl.where(inside, x - tl.sum(x) / width, 0.0)
        inverse = tl.rsqrt(tl.sum(x * x) / width + epsilon)
        normed, pull = x * inverse, error * factors
        of_scale, of_bias = of_scale + error * normed, of_bias + error
        gradient = pull - normed * (tl.sum(pull * normed) / width)
        if weights == 2:
            gradient -= tl.sum(pull) / width
        tl.store(out + at, beside + inverse * gradient, inside)
    own = sums + tl.program_id(0) * weights * width + dims
    tl.store(own, of_scale, inside)
    if weights == 2:
        tl.store(own + width, of_bias, inside)
