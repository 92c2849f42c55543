"""The SigLIP vision tower."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.attention import attention
from trainers.backends.on_torch.layers import Dense, LayerNorm, gelu, side_by_side
from trainers.backends.on_torch.stack import Stack
from trainers.backends.on_torch.weights import Weights, product
from trainers.models.pi0.architecture import Architecture


class EncoderBlock(nn.Module):
    """One transformer block of SigLIP."""

    def __init__(self, weights: Weights, served: bool) -> None:
        super().__init__()
        heads = weights / "MultiHeadDotProductAttention_0"
        self.attention_norm = LayerNorm(weights / "LayerNorm_0")
        inputs = [heads / name for name in ("query", "key", "value")]
        if served:  # the weights stay as they are, so one product can stand for three
            inputs = [side_by_side(inputs, -2)]
        self.inputs = nn.ModuleList(map(Dense, inputs))
        self.output = Dense(heads / "out", axes=2)
        self.mlp_norm = LayerNorm(weights / "LayerNorm_1")
        self.up = Dense(weights / "MlpBlock_0/Dense_0")
        self.down = Dense(weights / "MlpBlock_0/Dense_1")

    def forward(self, x: Tensor) -> Tensor:
        x, *normed = self.attention_norm.forked(x, len(self.inputs))
        heads = [project(y) for project, y in zip(self.inputs, normed, strict=True)]
        x = x + self.output(attention(*(heads if len(heads) == 3 else heads[0].chunk(3, dim=-2))))
        x, y = self.mlp_norm.forked(x, 1)
        # The compiler pads these rows, and cuBLAS would then need the bias copied into each. GELU's kernel adds it.
        return x + self.down(gelu(product(y, self.up.kernel, 1, bias=self.up.bias, bias_apart=True)))


class SigLIP(nn.Module):
    """Turns pictures into tokens of the language model's width."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        self.size = blueprint.architecture.vision
        self.dtype = getattr(torch, blueprint.dtype)
        self.patch_embedding = Dense(weights / "embedding", axes=3)
        self.position_embedding = weights["pos_embedding"]
        blocks = (EncoderBlock(layer, blueprint.options.served) for layer in layers)
        self.blocks = Stack(blocks, blueprint, selective=True)
        self.norm = LayerNorm(weights / "Transformer/encoder_norm")
        self.head = Dense(weights / "head")

    def forward(self, images: Tensor) -> Tensor:
        """Encode uint8 pictures [N, height, width, 3] as tokens [N, patches, language width]."""
        patch, across = self.size.patch, images.shape[1] // self.size.patch
        patches = images.reshape(-1, across, patch, across, patch, 3).swapaxes(2, 3)
        pixels = patches.reshape(-1, across * across, patch, patch, 3).float() / 255 * 2 - 1
        x = (self.patch_embedding(pixels) + self.position_embedding).to(self.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
