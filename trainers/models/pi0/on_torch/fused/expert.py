"""The expert's layers, in eight kernels each. Guidance goes back through them, to the input alone."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, Norm, Tile, add_and_norm, gated, split_product, sum_of, wait
from trainers.backends.on_torch.layers import Rotation
from trainers.core.batch import map_arrays
from trainers.models.pi0.architecture import EPSILON
from trainers.models.pi0.chunking import by_step
from trainers.models.pi0.on_torch.fused.attention import Attention, heads_of

_NARROWING, _WIDENING = Tile(64, 64, 6), Tile(32, 64, 6)
_SPLITS = 8  # of a narrowing product


class Layer(NamedTuple):
    """The weights of a layer: [N, width, H], [2, width, H], [N * H, width], [2, width, F] and [F, width]."""

    query: Tensor
    key_value: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor


class Suffix(NamedTuple):
    """All but the input of one pass. It has a norm and a gate for each branch, and for the end."""

    layers: Sequence[Layer]
    norms: Sequence[Norm]
    gates: Sequence[Tensor | None]
    cache: Sequence[tuple[Tensor, Tensor]]
    rotation: Rotation
    mask: Tensor


def transform(
    expert: Any, x: Tensor, cache: Iterable[Any], rotation: Rotation, mask: Tensor, modulations: Sequence[Tensor]
) -> Tensor:
    """What an `ActionExpert` gives."""
    plain = [stage.layer for stage in expert.layers]
    layers = [
        Layer(
            own.query.weight,
            own.key_value.weight[:, 0],
            own.output.weight.flatten(0, 1),
            own.gate_up.weight,
            own.down.weight,
        )
        for own in plain
    ]
    modules = [*(norm for own in plain for norm in (own.attention_norm, own.mlp_norm)), expert.norm]
    factors = [by_step(own).chunk(3, dim=-1) for own in modulations] or [(own.scale, None, None) for own in modules]
    norms, gates = [Norm(EPSILON, scale, 1.0, shift) for scale, shift, _ in factors], [gate for *_, gate in factors]
    x, cache, mask = map_arrays(Tensor.contiguous, (x, tuple(cache), mask))  # a sample's noise draws share theirs
    return _Transform.apply(x, Suffix(layers, norms, gates, cache, rotation, mask))


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, suffix: Suffix) -> Tensor:
        inputs: list[Tensor] = []
        ctx.suffix, ctx.inputs, ctx.kept = suffix, inputs, []

        def normed(branch: Tensor | None) -> Tensor:
            """Add the last branch, and give the next one's input."""
            before, gate = (inputs[-1], suffix.gates[len(inputs) - 1]) if inputs else (x, None)
            total, y = add_and_norm(before, branch, suffix.norms[len(inputs)], gate)
            inputs.append(total)
            return y

        y = normed(None)
        for layer, prefix in zip(suffix.layers, suffix.cache, strict=True):
            heads = heads_of(y, layer.query, layer.key_value, suffix.rotation, *prefix)
            attention = Attention(heads, *prefix, suffix.mask)
            seen, log_totals = attention.seen(layer.output, layer.gate_up[0])
            y = normed(split_product(seen.flatten(1), layer.output, _NARROWING, _SPLITS))
            slopes = y.new_empty(2, len(y), len(layer.down)) if ctx.needs_input_grad[0] else None
            opened = gated(y, layer.gate_up, _WIDENING, slopes)
            y = normed(split_product(opened, layer.down, _NARROWING, _SPLITS))
            ctx.kept.append((attention, seen, log_totals, slopes))
        return y.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, None]:
        """It uses up what `forward` has kept."""
        suffix, inputs, gradient = ctx.suffix, ctx.inputs, torch.zeros_like(ctx.inputs[0])

        def before_norm(parts: Tensor) -> Tensor:
            """Add what comes back through a norm to the `gradient`, and give that of the branch before it."""
            (size, length, width), x = gradient.shape, inputs.pop()
            norm, gate = suffix.norms[len(inputs)], suffix.gates[len(inputs) - 1]
            branch, strides = x.new_empty(size * length, width), norm.scale.expand_as(x).stride()
            _pull_back_norm[size, length](
                x, parts, gate, *norm[:3], gradient, branch, *strides[:2], len(parts), width, **EARLY
            )
            return branch

        branch = before_norm(error.contiguous()[None])
        for layer, (attention, seen, log_totals, slopes) in zip(suffix.layers[::-1], ctx.kept[::-1], strict=True):
            opened = split_product(branch, layer.down.T, _WIDENING, 1)
            _multiply[len(branch), 2](slopes, opened, len(layer.down), **EARLY)
            branch = before_norm(split_product(slopes, layer.gate_up.mT, _NARROWING, _SPLITS // 2))
            wanted = split_product(branch, layer.output.T, _WIDENING, 1)
            heads = attention.pulled_back(wanted, seen, log_totals, suffix.rotation).swapaxes(0, 1)
            parts = branch.new_empty(len(heads), *branch.shape)
            split_product(heads[:-2], layer.query.mT, _NARROWING, 1, parts[:-2])
            split_product(heads[-2:], layer.key_value.mT, _NARROWING, 1, parts[-2:])
            branch = before_norm(parts)
        return gradient, None


@triton.jit
def _pull_back_norm(
    x, parts, gate, epsilon, scale, offset, gradient, branch, sample_stride, token_stride,
    splits: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    dims, count = tl.arange(0, width), tl.num_programs(0) * tl.num_programs(1)
    at = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * width + dims
    own = tl.program_id(0) * sample_stride + tl.program_id(1) * token_stride + dims
    wait()
    row, total = tl.load(x + at).to(tl.float32), tl.load(gradient + at).to(tl.float32)
    opening = 1.0 if gate is None else tl.load(gate + own).to(tl.float32)
    error = sum_of(parts + at, True, count * width, splits) * (offset + tl.load(scale + own).to(tl.float32))
    factor = tl.rsqrt(tl.sum(row * row) / width + epsilon)
    total += factor * (error - row * factor * factor * tl.sum(error * row) / width)
    tl.store(gradient + at, total)
    tl.store(branch + at, total * opening)


@triton.jit
def _multiply(slopes, errors, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    own = slopes + tl.program_id(1) * tl.num_programs(0) * width + at
    wait()
    tl.store(own, tl.load(own) * tl.load(errors + at))
