"""The five projections of a Gemma layer, and their LoRA adapters, as einsum equations that both backends run.

Axes: b batch, s sequence, d width, n query heads, k key-value heads, h head size, f MLP width, r LoRA rank,
c key and value.
"""

from collections.abc import Sequence
from typing import NamedTuple

from registry.schema.models.sizes import GemmaSize
from trainers.core.leaves import Scope, T


class Projection(NamedTuple):
    """One projection: `einsum(equation, x, weight) + einsum(up, lora_scale * einsum(down, x, lora_a), lora_b)`.

    Attributes:
        axes: If it is a plain product over the weight's leading axes, how many those are. Otherwise 0.
    """

    weight: str
    lora_a: str
    lora_b: str
    equation: str
    down: str
    up: str
    lora_scale: float
    axes: int


class Projections(NamedTuple):
    """The five projections of one Gemma layer."""

    query: Projection
    key_value: Projection
    output: Projection
    gate_up: Projection  # its leaves stack the two, and its equations are for one
    down: Projection


def gemma_projections(size: GemmaSize, suffix: str) -> Projections:
    """The projections of the expert whose modules end in `suffix`, with leaf names relative to the layer."""

    def attention(name: str, *equations: str, axes: int = 0) -> Projection:
        names = (f"attn/{name}{suffix}/{leaf}" for leaf in ("w", "lora_a", "lora_b"))
        return Projection._make((*names, *equations, size.lora_alpha / max(1, size.lora_rank), axes))

    def mlp(name: str, *equations: str) -> Projection:
        # openpi leaves alpha / rank out here, and its adapters were trained so.
        names = (f"mlp{suffix}/{name}{leaf}" for leaf in ("", "_lora_a", "_lora_b"))
        return Projection._make((*names, *equations, 1.0, 1))

    return Projections(
        query=attention("q_einsum", "bsd,ndh->bsnh", "bsd,ndr->bsnr", "bsnr,nrh->bsnh"),
        key_value=attention("kv_einsum", "bsd,ckdh->bsckh", "bsd,ckdr->bsckr", "bsckr,ckrh->bsckh"),
        # As in openpi, the output's second factor is summed over the heads.
        output=attention("attn_vec_einsum", "bsnh,nhd->bsd", "bsnh,nhr->bsr", "bsr,nrd->bsd", axes=2),
        gate_up=mlp("gating_einsum", "bsd,df->bsf", "bsd,dr->bsr", "bsr,rf->bsf"),
        down=mlp("linear", "bsf,fd->bsd", "bsf,fr->bsr", "bsr,rd->bsd"),
    )


def modulators(weights: Scope[T], layers: Sequence[Scope[T]]) -> list[Scope[T]]:
    """The dense layer behind each norm of pi0.5's expert: two for each layer, then the final norm's."""
    norms = [layer / name for layer in layers for name in ("pre_attention_norm_1", "pre_ffw_norm_1")]
    return [norm / "Dense_0" for norm in (*norms, weights / "final_norm_1")]
