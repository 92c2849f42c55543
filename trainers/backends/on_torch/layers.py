"""The small modules that transformers are made of. Weights are cast to their input's type where they are used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.backends.on_torch.weights import Weights, like, product

Rotation = tuple[Tensor, Tensor]
"""RoPE's cosines and sines."""


class Dense(nn.Module):
    """`x @ kernel + bias` over the last `axes` axes of `x`."""

    def __init__(self, weights: Weights, axes: int = 1) -> None:
        super().__init__()
        self.kernel = weights["kernel"]
        self.bias = weights["bias"]
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.kernel, self.axes, bias=self.bias)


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
        return F.layer_norm(wide, self.scale.shape, like(wide, self.scale), like(wide, self.bias), eps=1e-6).to(x.dtype)


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Llama's norm."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + epsilon) * scale).to(x.dtype)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE to heads [..., H], whose two halves make the pairs."""
    (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
