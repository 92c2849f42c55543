"""OpenVLA-OFT: two vision towers, and a Llama in which every token sees every other."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from registry.schema.models.sizes import VisionSize
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.attention import attention
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Parameters
from trainers.backends.on_torch.layers import Linear, Rotation, rotate
from trainers.backends.on_torch.norms import rms_norm
from trainers.backends.on_torch.stack import Stack
from trainers.backends.on_torch.weights import Weights
from trainers.core.leaves import Scope
from trainers.models.openvla.architecture import ACTION_TOKENS, DINO, EMBEDDING, SIGLIP, Architecture
from trainers.models.openvla.model import Choices, Scene


def _linear(weights: Weights, name: str, blueprint: Blueprint[Architecture]) -> Linear:
    scope = Scope(weights.tensors, f"{weights.prefix}{name}.")
    return Linear(scope, getattr(torch, blueprint.dtype), blueprint.architecture.model.lora_scale)


class Branch(nn.Module):
    """The norm before a branch of a vision block, and DINOv2's scale after it."""

    def __init__(self, weights: Weights, number: int) -> None:
        super().__init__()
        self.weight, self.bias = weights[f"norm{number}.weight"], weights[f"norm{number}.bias"]
        self.scale = weights.get(f"ls{number}.scale_factor")

    def enter(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight.float(), self.bias.float(), eps=1e-6)

    def leave(self, y: Tensor) -> Tensor:
        return y if self.scale is None else y * self.scale.to(y.dtype)


class VisionBlock(nn.Module):
    """One transformer block of a vision tower."""

    def __init__(self, weights: Weights, heads: int, blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, Branch(weights, 1), Branch(weights, 2)
        self.qkv, self.output, self.up, self.down = (
            _linear(weights, name, blueprint) for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.first.enter(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.first.leave(self.output(attention(query, key, value).flatten(2)))
        return x + self.second.leave(self.down(F.gelu(self.up(self.second.enter(x)))))


class Tower(nn.Module):
    """A vision tower. Its features are those before its last block, without a norm."""

    def __init__(self, weights: Weights, size: VisionSize, blueprint: Blueprint[Architecture], number: int) -> None:
        super().__init__()
        self.patch, self.embedding = size.patch, _linear(weights, "patch_embed.proj", blueprint)
        self.mean, self.deviation = (
            torch.tensor(colours[number], device=torch_device())
            for colours in (blueprint.architecture.constants.means, blueprint.architecture.constants.deviations)
        )
        self.positions = weights["pos_embed"]
        self.class_token, self.registers = weights.get("cls_token"), weights.get("reg_token")
        blocks = (Scope(weights.tensors, f"{weights.prefix}blocks.{index}.") for index in range(size.depth - 1))
        self.blocks = Stack((VisionBlock(block, size.num_heads, blueprint) for block in blocks), blueprint)

    def forward(self, image: Tensor) -> Tensor:
        """Encode uint8 pictures [B, height, width, 3] as features [B, patches, width]."""
        pixels = (image.float() / 255 - self.mean) / self.deviation
        squares = pixels.unfold(1, self.patch, self.patch).unfold(2, self.patch, self.patch)  # channels come first
        x = self.embedding(squares.flatten(3).flatten(1, 2))
        x = x + self.positions.to(x.dtype)
        leading = [
            own.to(x.dtype).expand(len(x), -1, -1) for own in (self.class_token, self.registers) if own is not None
        ]
        x = torch.cat([*leading, x], dim=1)
        for block in self.blocks:
            x = block(x)
        return x[:, -self.positions.shape[1] :]


class LlamaLayer(nn.Module):
    """One Llama layer, with bidirectional attention."""

    def __init__(self, weights: Weights, blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        self.heads, self.epsilon = (
            blueprint.architecture.size.llama.num_heads,
            blueprint.architecture.constants.norm_epsilon,
        )
        self.attention_norm, self.mlp_norm = (
            weights["input_layernorm.weight"],
            weights["post_attention_layernorm.weight"],
        )
        self.query, self.key, self.value, self.output = (
            _linear(weights, f"self_attn.{name}_proj", blueprint) for name in "qkvo"
        )
        self.gate, self.up, self.down = (
            _linear(weights, f"mlp.{name}_proj", blueprint) for name in ("gate", "up", "down")
        )

    def forward(self, x: Tensor, rotation: Rotation, valid: Tensor) -> Tensor:
        y = rms_norm(x, self.attention_norm, self.epsilon)
        query, key, value = (part(y).unflatten(-1, (self.heads, -1)) for part in (self.query, self.key, self.value))
        x = x + self.output(attention(rotate(query, rotation), rotate(key, rotation), value, valid[:, None]).flatten(2))
        y = rms_norm(x, self.mlp_norm, self.epsilon)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class OpenVLA(nn.Module):
    """The whole of OpenVLA-OFT, from a picture and a prompt to the logits of its action tokens."""

    def __init__(self, parameters: Parameters, blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        named, size = {name: parameter for (name, _), parameter in parameters.items()}, blueprint.architecture.size
        self.architecture, weights = blueprint.architecture, Scope(named)
        self.dino = Tower(Scope(named, f"{DINO}."), size.dino, blueprint, 0)
        self.siglip = Tower(Scope(named, f"{SIGLIP}."), size.siglip, blueprint, 1)
        first, second, third = (_linear(weights, f"projector.fc{number}", blueprint) for number in (1, 2, 3))
        self.projector = nn.Sequential(first, nn.GELU(), second, nn.GELU(), third)
        self.embedding, self.norm = weights[EMBEDDING], weights["language_model.model.norm.weight"]
        layers = (Scope(named, f"language_model.model.layers.{index}.") for index in range(size.llama.depth))
        self.layers = Stack((LlamaLayer(layer, blueprint) for layer in layers), blueprint)
        self.head = _linear(weights, "language_model.lm_head", blueprint)
        head_dim = size.llama.width // size.llama.num_heads
        exponents = torch.arange(0, head_dim, 2, device=torch_device()) / head_dim
        self.frequencies = 1 / blueprint.architecture.constants.rope_base**exponents

    def log_probs(self, choices: Choices) -> Tensor:
        logits = self.action_logits(choices.scene)[:, : choices.chosen.shape[1]] / self.architecture.model.temperature
        is_chosen = torch.arange(ACTION_TOKENS, device=logits.device) == choices.chosen[..., None]
        return (logits.log_softmax(dim=-1) * is_chosen).sum(dim=-1)

    def action_logits(self, scene: Scene) -> Tensor:
        return self.logits_and_features(scene)[0]

    def logits_and_features(self, scene: Scene) -> tuple[Tensor, Tensor]:
        """The logits of all action tokens, and for a critic the hidden state that predicts the first.

        The sequence is the first token, the patches, the rest of the prompt, and a zero vector for each number.
        """
        model, first = self.architecture.model, self.architecture.first_action_token
        seen = self.projector(torch.cat([self.dino(scene.image), self.siglip(scene.image)], dim=-1))
        text, numbers = (
            F.embedding(scene.tokens, self.embedding).to(seen.dtype),
            model.action_horizon * model.action_dim,
        )
        x = F.pad(torch.cat([text[:, :1], seen, text[:, 1:]], dim=1), (0, 0, 0, numbers))
        valid = F.pad(scene.valid, (seen.shape[1], numbers), value=True)
        angles = (valid.cumsum(dim=1) - 1)[:, :, None, None] * self.frequencies
        rotation = angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, rotation, valid)
        # As in a causal model, a token is read one place early.
        x = rms_norm(x[:, -numbers - 1 : -1], self.norm, self.architecture.constants.norm_epsilon)
        logits = self.head(x, slice(first, first + ACTION_TOKENS))
        return logits.float().unflatten(1, (model.action_horizon, -1)), x[:, 0].float()
