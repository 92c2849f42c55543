"""The small modules that transformers are made of. Weights are cast to their input's type where they are used."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.backends.on_torch import norms
from trainers.backends.on_torch.weights import Weights, like, product
from trainers.core.leaves import Scope

Rotation = tuple[Tensor, Tensor]
"""RoPE's cosines and sines."""

_EPSILON = 1e-6


class Dense(nn.Module):
    """`x @ kernel + bias` over the last `axes` axes of `x`."""

    def __init__(self, weights: Weights, axes: int = 1) -> None:
        super().__init__()
        self.kernel = weights["kernel"]
        self.bias = weights["bias"]
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.kernel, self.axes, bias=self.bias)


def side_by_side(layers: Sequence[Weights], axis: int) -> Weights:
    """A copy of the weights of `Dense` layers with one input, as one layer. Their outputs lie along that axis."""
    joined = {leaf: torch.cat([own[leaf] for own in layers], dim=axis) for leaf in ("kernel", "bias")}
    return Scope({leaf: nn.Parameter(own, requires_grad=False) for leaf, own in joined.items()})


class Linear(nn.Module):
    """A linear layer in Torch's own layout. It computes in `dtype`, whatever it holds, and may have an adapter."""

    def __init__(self, weights: Weights, dtype: torch.dtype, lora_scale: float) -> None:
        super().__init__()
        self.weight, self.bias = weights["weight"], weights.get("bias")
        self.lora_a, self.lora_b = weights.get("lora_A.weight"), weights.get("lora_B.weight")
        self.dtype, self.lora_scale = dtype, lora_scale

    def forward(self, x: Tensor, outputs: slice | None = None) -> Tensor:
        def wanted(tensor: Tensor) -> Tensor:
            return (tensor if outputs is None else tensor[outputs]).to(self.dtype)

        x = x.to(self.dtype)
        y = F.linear(x, wanted(self.weight).flatten(1), None if self.bias is None else wanted(self.bias))
        if self.lora_a is None or self.lora_b is None:
            return y
        return y + self.lora_scale * F.linear(F.linear(x, self.lora_a.to(self.dtype)), wanted(self.lora_b))


class LayerNorm(nn.Module):
    """Layer normalisation, computed in float32."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.scale = weights["scale"]
        self.bias = weights["bias"]

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale, bias = like(wide, self.scale), like(wide, self.bias)
        if torch.compiler.is_compiling():
            return norms.layer_norm(x, scale, bias, _EPSILON)
        return F.layer_norm(wide, scale.shape, scale, bias, eps=_EPSILON).to(x.dtype)

    def forked(self, x: Tensor, readers: int) -> Sequence[Tensor]:
        """`x` for the residual path, and its norm for each of so many `readers`."""
        if norms.has_kernel(x):
            return norms.forked(x, like(x.float(), self.scale), like(x.float(), self.bias), _EPSILON, readers)
        return x, *[self(x)] * readers


def gelu(x: Tensor) -> Tensor:
    """GELU's approximation by tanh. Compiled, a tanh takes longer than reading its input, and a sigmoid does not."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    wide = x.float()
    return (wide * torch.sigmoid(wide * (1.5957691216 + 0.0713548163 * wide * wide))).to(x.dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE to heads [..., H], whose two halves make the pairs."""
    (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
