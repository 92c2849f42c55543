"""The two Gemma transformers.

The prefix never attends to the suffix. So the language model runs first and leaves each layer's keys and values, and
the action expert reads them: in training and in sampling alike.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from registry.schema.models.sizes import GemmaSize
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch import fp8_mlp
from trainers.backends.on_torch.attention import few_queries_attention, prefix_attention, prefix_mask
from trainers.backends.on_torch.compiler import has_hopper_kernels
from trainers.backends.on_torch.device import from_numpy, torch_device
from trainers.backends.on_torch.layers import Dense, Rotation, gelu, rotate, side_by_side
from trainers.backends.on_torch.stack import Stack
from trainers.backends.on_torch.weights import Weights, rows_of
from trainers.models.pi0.architecture import FUSED_EXPERT, MOST_FUSED_ROWS, Architecture
from trainers.models.pi0.inputs import Context, Observation, rope_frequencies
from trainers.models.pi0.on_torch.layers import Einsum, RMSNorm
from trainers.models.pi0.projections import gemma_projections, modulators

KeyValue = tuple[Tensor, Tensor]


def rotation_at(positions: Tensor, head_dim: int) -> Rotation:
    """RoPE's cosines and sines for `positions` [B or 1, S]: float32 [B or 1, S, 1, head_dim / 2]."""
    angles = positions[:, :, None, None] * _frequencies(head_dim)
    return angles.cos(), angles.sin()


@functools.cache
def _frequencies(head_dim: int) -> Tensor:
    return from_numpy(rope_frequencies(head_dim)).to(torch_device())  # waits for the copy, as any stream may read it


class GemmaLayer(nn.Module):
    """One Gemma layer: attention and a gated MLP."""

    def __init__(self, weights: Weights, size: GemmaSize, suffix: str, *, fp8: bool = False) -> None:
        super().__init__()
        projections = gemma_projections(size, suffix)
        self.attention_norm = RMSNorm(weights / f"pre_attention_norm{suffix}")
        self.query = Einsum(weights, projections.query)
        self.key_value = Einsum(weights, projections.key_value)
        self.output = Einsum(weights, projections.output)
        self.mlp_norm = RMSNorm(weights / f"pre_ffw_norm{suffix}")
        self.gate_up = Einsum(weights, projections.gate_up, fp8=fp8)
        self.down = Einsum(weights, projections.down, fp8=fp8)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        mask: Tensor,
        prefix: KeyValue | None = None,
        modulations: Sequence[Tensor | None] = (None, None),
        keys_only: bool = False,
    ) -> tuple[Tensor | None, KeyValue]:
        """The next `x` [B, S, width] unless `keys_only`, and this layer's own keys and values."""
        x, y, again, gate = self.attention_norm.forked(x, modulations[0])
        key, value = self.key_value(y).unbind(2)
        own = key, value = rotate(key, rotation), value.contiguous()
        if keys_only:
            return None, own
        query = rotate(self.query(again), rotation)
        if prefix is None:
            heads = prefix_attention(query, key, value, mask)
        else:
            key, value = torch.cat([prefix[0], key], dim=1), torch.cat([prefix[1], value], dim=1)
            heads = few_queries_attention(query, key, value, mask)
        return self._after_mlp(_add(x, gate, self.output(heads)), modulations[1]), own

    def _after_mlp(self, x: Tensor, modulation: Tensor | None) -> Tensor:
        gate_up, down = self.gate_up.in_fp8, self.down.in_fp8
        if gate_up is not None and down is not None and self.down.lora_a is None and fp8_mlp.is_possible(x, down):
            y, gate = self.mlp_norm(x, modulation)
            return _add(x, gate, fp8_mlp.gated_mlp(y, gate_up, down))
        x, y, again, gate = self.mlp_norm.forked(x, modulation)
        opening, content = self.gate_up.pair(y, again)
        return _add(x, gate, self.down(gelu(opening) * content))


def _add(x: Tensor, gate: Tensor | None, branch: Tensor) -> Tensor:
    return x + (branch if gate is None else gate * branch)


class LanguageModel(nn.Module):
    """PaliGemma's Gemma, which turns the prefix into each layer's keys and values."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        self.size = blueprint.architecture.language
        self.dtype = getattr(torch, blueprint.dtype)
        self.embedding = weights["embedder/input_embedding"]
        built = (GemmaLayer(layer, self.size, "", fp8=blueprint.fp8) for layer in layers)
        self.layers = Stack(built, blueprint, selective=True)

    def embed(self, tokens: Tensor) -> Tensor:
        return (rows_of(self.embedding, tokens).float() * self.size.width**0.5).to(self.dtype)

    def forward(self, x: Tensor, positions: Tensor, length: Tensor, whole: bool) -> Iterator[tuple[Tensor, KeyValue]]:
        """Each layer's output, keys and values [B, S, K, H], for tokens of which the first `length` are valid.

        A layer runs when it is asked for. The last one's output is computed only if `whole`.
        """
        rotation, mask = rotation_at(positions, self.size.head_dim), prefix_mask(x, length)
        for index in range(self.size.depth):
            x, key_value = self.layers[index](x, rotation, mask, keys_only=index == self.size.depth - 1 and not whole)
            yield x, key_value


def read_on(
    layers: Stack, x: Tensor, context: Context, modulations: Sequence[Tensor] = ()
) -> tuple[Tensor, list[KeyValue]]:
    """Transform a suffix `x` [B, U, width] that attends to the cache. Also gives its own keys and values."""
    (cache, rotation, mask), own = context, []
    for index, (layer, prefix) in enumerate(zip(layers, cache, strict=True)):
        pair = tuple(modulations[2 * index : 2 * index + 2]) or (None, None)
        x, key_value = layer(x, rotation, mask, prefix, pair)
        own.append(key_value)
    return x, own


class ActionExpert(nn.Module):
    """The smaller Gemma, which reads the prefix's keys and values and transforms the action tokens."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        assert blueprint.architecture.expert is not None
        self.size = blueprint.architecture.expert
        self.layers = Stack((GemmaLayer(layer, self.size, "_1") for layer in layers), blueprint, selective=True)
        self.norm = RMSNorm(weights / "final_norm_1")
        dense = modulators(weights, layers) if blueprint.architecture.pi05 else []
        if dense and blueprint.options.served:
            dense = [side_by_side(dense, -1)]
        self.modulators = nn.ModuleList(map(Dense, dense))
        self.is_fused = self.size == FUSED_EXPERT and has_hopper_kernels(blueprint)

    def modulations(self, condition: Tensor) -> list[Tensor]:
        """The modulation of each norm."""
        outputs = [modulator(condition) for modulator in self.modulators]
        return list(outputs[0].split(3 * self.size.width, dim=-1)) if len(outputs) == 1 else outputs

    def context(self, observation: Observation, cache: Iterable[KeyValue]) -> Context:
        """All Euler steps share it."""
        mask = observation.suffix_mask
        positions = observation.prefix.length[:, None] + torch.arange(mask.shape[1], device=mask.device)
        return Context(cache, rotation_at(positions, self.size.head_dim), mask)

    def forward(self, x: Tensor, context: Context, modulations: Sequence[Tensor]) -> Tensor:
        """Transform the suffix `x` [B, U, width]."""
        if self.is_fused and not self.training and x.shape[:2].numel() <= MOST_FUSED_ROWS:
            from trainers.models.pi0.on_torch.fused.expert import transform

            return transform(self, x, *context, modulations)
        x, _ = read_on(self.layers, x, context, modulations)
        return self.norm(x, modulations[-1] if modulations else None)[0]
