"""Gemma's projections and its norm."""

import torch
from torch import Tensor, nn

from trainers.backends.on_torch import norms
from trainers.backends.on_torch.fp8 import Fp8Product
from trainers.backends.on_torch.weights import Weights, like, product
from trainers.models.pi0.architecture import EPSILON
from trainers.models.pi0.chunking import by_step
from trainers.models.pi0.projections import Projection


class Einsum(nn.Module):
    """One of Gemma's projections, with its LoRA adapter if the weights hold one."""

    def __init__(self, weights: Weights, projection: Projection, *, fp8: bool = False) -> None:
        super().__init__()
        self.projection = projection
        self.weight = weights[projection.weight]
        self.lora_a = weights.get(projection.lora_a)
        self.lora_b = weights.get(projection.lora_b)
        self.in_fp8 = Fp8Product(self.weight) if fp8 else None

    def forward(self, x: Tensor) -> Tensor:
        return self._adapted(x, self.in_fp8(x) if self.in_fp8 else self._product(x, None), None)

    def pair(self, x: Tensor, again: Tensor) -> list[Tensor]:
        """The results of the two projections that the weight stacks. The second reads `x` as `again`."""
        if self.in_fp8:
            return [self._adapted(x, y, member) for member, y in enumerate(self.in_fp8(x).chunk(2, dim=-1))]
        return [self._adapted(own, self._product(own, member), member) for member, own in enumerate((x, again))]

    def _product(self, x: Tensor, member: int | None) -> Tensor:
        if self.projection.axes:
            return product(x, self.weight, self.projection.axes, member)
        return torch.einsum(self.projection.equation, x, like(x, self.weight, member))

    def _adapted(self, x: Tensor, y: Tensor, member: int | None) -> Tensor:
        projection = self.projection
        if self.lora_a is None or self.lora_b is None:
            return y
        low_rank = projection.lora_scale * torch.einsum(projection.down, x, like(x, self.lora_a, member))
        return y + torch.einsum(projection.up, low_rank, like(x, self.lora_b, member))


class RMSNorm(nn.Module):
    """Gemma's norm. In pi0.5's expert, a modulation [B or 1, 3 * width] has its scale and shift, and a gate."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.scale = weights.get("scale")

    def forward(self, x: Tensor, modulation: Tensor | None) -> tuple[Tensor, Tensor | None]:
        wide = x.float()
        if self.scale is not None:
            return norms.rms_norm(wide, 1 + like(wide, self.scale), EPSILON).to(x.dtype), None
        assert modulation is not None
        scale, shift, gate = by_step(modulation).chunk(3, dim=-1)
        return (norms.rms_norm(wide, 1 + scale.float(), EPSILON) + shift).to(x.dtype), gate

    def forked(self, x: Tensor, modulation: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """`x` for the residual path, its norm for each of two readers, and the gate."""
        if self.scale is not None and norms.has_kernel(x):
            x, y, again = norms.forked(x, 1 + like(x.float(), self.scale), None, EPSILON, 2)
            return x, y, again, None
        y, gate = self(x, modulation)
        return x, y, y, gate
