"""The small modules that the transformers are made of. Weights are cast to their input's type where they are used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.backends.on_torch.weights import Weights, like, product
from trainers.models.pi0.projections import Projection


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
    """A layer in Torch's own layout. It computes in `dtype`, whatever it holds, and may have an adapter."""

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


class Einsum(nn.Module):
    """One of Gemma's projections, with its LoRA adapter if the weights hold one."""

    def __init__(self, weights: Weights, projection: Projection) -> None:
        super().__init__()
        self.projection = projection
        self.weight = weights[projection.weight]
        self.lora_a = weights.get(projection.lora_a)
        self.lora_b = weights.get(projection.lora_b)

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        projection = self.projection
        if projection.axes:
            y = product(x, self.weight, projection.axes, member)
        else:
            y = torch.einsum(projection.equation, x, like(x, self.weight, member))
        if self.lora_a is None or self.lora_b is None:
            return y
        low_rank = projection.lora_scale * torch.einsum(projection.down, x, like(x, self.lora_a, member))
        return y + torch.einsum(projection.up, low_rank, like(x, self.lora_b, member))


class LayerNorm(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.scale = weights["scale"]
        self.bias = weights["bias"]

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return F.layer_norm(wide, self.scale.shape, like(wide, self.scale), like(wide, self.bias), eps=1e-6).to(x.dtype)


class RMSNorm(nn.Module):
    """Gemma's norm. In pi0.5's expert, a modulation [B or 1, 3 * width] has its scale and shift, and a gate."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.scale = weights.get("scale")

    def forward(self, x: Tensor, modulation: Tensor | None) -> tuple[Tensor, Tensor | None]:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + 1e-6)
        if self.scale is not None:
            return (normed * (1 + like(wide, self.scale))).to(x.dtype), None
        assert modulation is not None
        scale, shift, gate = modulation[:, None].chunk(3, dim=-1)
        return (normed * (1 + scale.float()) + shift).to(x.dtype), gate


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Llama's norm."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + epsilon) * scale).to(x.dtype)
