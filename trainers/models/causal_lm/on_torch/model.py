"""transformers' decoder layers, on our weights and on sequences without padding."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.compiler import compiled, varying
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Parameters
from trainers.backends.on_torch.layers import Linear
from trainers.backends.on_torch.stack import Stack
from trainers.core.leaves import Scope
from trainers.models.causal_lm.architecture import EMBEDDING, HEAD, Sized
from trainers.models.causal_lm.memory import HEAD_TOKENS
from trainers.models.generation import Packed

# Not cuDNN's, which builds a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LanguageModel(nn.Module):
    """A causal language model that scores packed sequences."""

    def __init__(self, parameters: Parameters, blueprint: Blueprint[Sized]) -> None:
        super().__init__()
        weights = {name: parameter for (name, _), parameter in parameters.items()}
        self.dtype, self.rotations = getattr(torch, blueprint.dtype), rotations(blueprint)
        decoder = _empty_decoder(blueprint)
        for name, module in list(decoder.named_modules()):
            if isinstance(module, nn.Linear):
                decoder.set_submodule(
                    name, Linear(Scope(weights, f"model.{name}."), self.dtype, blueprint.architecture.lora_scale)
                )
            elif hasattr(module, "weight"):
                module.weight = weights[f"model.{name}.weight"]
        self.embedding, self.head = weights[EMBEDDING], weights.get(HEAD)
        self.layers, self.norm = Stack(decoder.layers, blueprint), decoder.norm
        self._score = compiled(_score_again, blueprint.compile_mode)

    def log_probs(self, batch: Packed, temperature: float) -> Tensor:
        return self.scores(batch, temperature)[0]

    def scores(self, batch: Packed, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy where it is predicted."""
        x = F.embedding(batch.tokens, self.embedding).to(self.dtype)[None]
        rotation = tuple(varying(table[batch.positions][None], 1) for table in self.rotations)
        places, grid = varying(batch.places, 0), varying(batch.grid, 0, 1)
        for layer in self.layers:
            x = layer(varying(x, 1), position_embeddings=rotation, places=places, grid=grid)
        x = self.norm(x[0].index_select(0, batch.predictors)).to(self.dtype)
        head = (self.embedding if self.head is None else self.head).to(self.dtype)
        parts = -(-len(x) // HEAD_TOKENS)
        scores = [
            self._score(varying(rows.clone(), 0), head, varying(targets.clone(), 0), temperature)
            for rows, targets in zip(x.tensor_split(parts), batch.targets.tensor_split(parts), strict=True)
        ]
        log_probs, entropies = zip(*scores, strict=True)
        return torch.cat(log_probs), torch.cat(entropies)


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    log_probs = (logits.float() / temperature).log_softmax(dim=-1)
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[..., None]  # fuses, unlike a gather
    return (log_probs * is_target).sum(dim=-1), -(log_probs.exp() * log_probs).sum(dim=-1)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, places: Tensor, grid: Tensor) -> Tensor:
    """Causal attention over packed tokens [T, heads, H].

    Laid out in rows, their padding comes last, where the causal mask hides it.
    """

    def in_rows(x: Tensor) -> Tensor:
        rows = value.new_zeros(grid.numel(), *x.shape[1:]).index_copy(0, places, x.to(value.dtype))
        return rows.unflatten(0, grid.shape).transpose(1, 2)

    with sdpa_kernel(_KERNELS):
        heads = F.scaled_dot_product_attention(
            in_rows(query), in_rows(key), in_rows(value), is_causal=True, enable_gqa=True
        )
    return heads.transpose(1, 2).flatten(0, 1).index_select(0, places)


@functools.lru_cache(1)
def rotations(blueprint: Blueprint[Sized]) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines at every position, with any scaling that the model's config asks for."""
    decoder = _empty_decoder(blueprint)
    cos, sin = type(decoder.rotary_emb)(decoder.config)(
        torch.zeros(1), torch.arange(blueprint.architecture.max_length + 1)[None]
    )
    return cos[0].to(torch_device()), sin[0].to(torch_device())


def _score(x: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    return score_logits(F.linear(x, head), targets, temperature)


def _score_again(*args: Any) -> tuple[Tensor, Tensor]:
    """Run `_score` so that the logits are not kept for the backward pass, but computed once more."""
    return (
        checkpoint(_score, *args, use_reentrant=False, preserve_rng_state=False)
        if torch.is_grad_enabled()
        else _score(*args)
    )


def _empty_decoder(blueprint: Blueprint[Sized]) -> Any:
    register: Callable[..., None] = transformers.AttentionInterface.register
    register("trainbook", _attend)
    settings = json.loads(blueprint.architecture.size.config_json) | {"attention_dropout": 0.0}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModel.from_config(config, attn_implementation="trainbook", trust_remote_code=False)


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    places: Tensor,
    grid: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return causal_attention(query, key, value, places, grid)[None], None
