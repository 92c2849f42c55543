"""The sampler's copy of the model: whole, in the compute type, with adapters merged and projections fused."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.compiler import compiled, has_hopper_kernels, varying
from trainers.backends.on_torch.norms import rms_norm
from trainers.core.leaves import Leaf
from trainers.models.causal_lm.architecture import EMBEDDING, HEAD, Sized
from trainers.models.causal_lm.on_torch.model import rotations

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""A function from a layer's number, queries [T, N, H], and keys with values [T, 2, K, H] to what the queries see."""


class Layer(NamedTuple):
    """The weights of one decoder layer, fused for sampling."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def merged_weight(blueprint: Blueprint[Sized], whole: Callable[[Leaf], Tensor]) -> Callable[[str], Tensor]:
    """A function from a leaf's name to its present values, with its adapter merged and in the compute type."""
    leaves = {leaf.name: leaf for leaf in blueprint.leaves}

    def merged(name: str) -> Tensor:
        weight, module = whole(leaves[name]), name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in leaves:
            down, up = (whole(leaves[f"{module}.lora_{factor}.weight"]) for factor in "AB")
            weight = torch.addmm(weight.float(), up, down, alpha=blueprint.architecture.lora_scale)
        return weight.to(getattr(torch, blueprint.dtype))

    return merged


class Decoder:
    """Runs a copy of the model for sampling. `whole` gives the present values of a leaf.

    Attributes:
        has_kernels: Whether the card and the model's widths suit `decoder_kernels`.
    """

    def __init__(self, blueprint: Blueprint[Sized], whole: Callable[[Leaf], Tensor]) -> None:
        leaves, self.size = {leaf.name: leaf for leaf in blueprint.leaves}, blueprint.architecture.size
        self.dtype = getattr(torch, blueprint.dtype)

        merged = merged_weight(blueprint, whole)

        def fused(prefix: str, modules: Sequence[str], kind: str = "weight") -> Tensor:
            return torch.cat([merged(f"{prefix}{module}_proj.{kind}") for module in modules])

        def scale(name: str) -> Tensor:
            return whole(leaves[f"{name}.weight"]).float()

        def layer(prefix: str) -> Layer:
            attention, family = f"{prefix}self_attn.", self.size.family
            return Layer(
                attention_norm=scale(f"{prefix}input_layernorm"),
                qkv=fused(attention, "qkv"),
                qkv_bias=fused(attention, "qkv", "bias") if family == "qwen2" else None,
                query_norm=scale(f"{attention}q_norm") if family == "qwen3" else None,
                key_norm=scale(f"{attention}k_norm") if family == "qwen3" else None,
                output=merged(f"{attention}o_proj.weight"),
                mlp_norm=scale(f"{prefix}post_attention_layernorm"),
                gate_up=fused(f"{prefix}mlp.", ("gate", "up")),
                down=merged(f"{prefix}mlp.down_proj.weight"),
            )

        self.layers = [layer(f"model.layers.{index}.") for index in range(self.size.depth)]
        self._embedding, self.norm = merged(EMBEDDING), scale("model.norm")
        self._head = self._embedding if self.size.tied else merged(HEAD)
        self.rotations = rotations(blueprint)
        self._before, self._norm, self._gated = (
            compiled(function, blueprint.compile_mode) for function in (_before_attention, rms_norm, _gated)
        )
        widths = math.gcd(*self.layers[0].qkv.shape, *self.layers[0].output.shape, self.size.mlp_width)
        self.has_kernels = widths % 128 == 0 and has_hopper_kernels(blueprint)
        if self.has_kernels:
            from trainers.models.causal_lm.on_torch.product_kernel import gated, in_reading_order

            self._gated = gated
            for number, own in enumerate(self.layers):  # one by one, as the card may lack room for a second copy
                self.layers[number] = own._replace(gate_up=in_reading_order(own.gate_up))

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._embedding)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        """The head's input at the `wanted` tokens, or at all."""
        x, (cos, sin) = self.embed(tokens), (varying(table[positions], 0) for table in self.rotations)
        epsilon = self.size.norm_epsilon
        for number, layer in enumerate(self.layers):
            seen = attend(number, *self._before(varying(x, 0), layer, cos, sin, self.size.kv_heads, epsilon))
            if wanted is not None and layer is self.layers[-1]:
                x, seen = varying(x[wanted], 0), seen[wanted]
            x.addmm_(seen.flatten(1), layer.output.T)
            x.addmm_(self._gated(varying(self._norm(x, layer.mlp_norm, epsilon), 0), layer.gate_up), layer.down.T)
        return self._norm(x, self.norm, epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._head)


def _before_attention(
    x: Tensor, layer: Layer, cos: Tensor, sin: Tensor, kv_heads: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    def rotated(heads: Tensor, scale: Tensor | None) -> Tensor:
        heads = heads if scale is None else rms_norm(heads, scale, epsilon)
        first, second = heads.chunk(2, dim=-1)
        return (heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(x.dtype)

    heads = F.linear(rms_norm(x, layer.attention_norm, epsilon), layer.qkv, layer.qkv_bias).unflatten(
        1, (-1, cos.shape[1])
    )
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    return rotated(query, layer.query_norm).contiguous(), torch.stack([rotated(key, layer.key_norm), value], dim=1)


def _gated(x: Tensor, weight: Tensor) -> Tensor:
    gate, content = F.linear(x, weight).chunk(2, dim=-1)
    return F.silu(gate) * content
