"""An estimate of a training step's device memory, for a model that is made of transformers."""

from collections.abc import Sequence

from registry.schema.models.sizes import GemmaSize, LlamaSize, VisionSize
from trainers.models import memory
from trainers.models.interface import PolicySpec

_FRAGMENTATION = 1.25  # activations come and go in many sizes, and leave gaps that Torch's allocator cannot fill
_COMPILED_FRAGMENTATION = {"torch": 1.05, "jax": 1}  # those that are kept leave none, and XLA plans all in one buffer

Tower = tuple[VisionSize | GemmaSize | LlamaSize, int, int]
"""A transformer, its tokens, and the keys that each of them sees."""


def step_bytes(
    spec: PolicySpec, towers: Sequence[Tower], logits: int, rows: int, *, recompute: bool, compiled: bool
) -> int:
    """The bytes that a step needs: the state, one layer's weights and gradients in flight, and the activations.

    Args:
        towers: A sample's way through the transformers.
        logits: The number of logits in a sample.
        compiled: Whether the layers are compiled, so that they keep only the results of their products.
    """
    working = list(map(_working, towers))
    if recompute:
        kept, gaps = [tokens * size.width for size, tokens, _ in towers], _FRAGMENTATION
    elif compiled:
        kept, gaps = list(map(_products, towers)), _COMPILED_FRAGMENTATION[spec.config.backend]
        working = [whole - own for whole, own in zip(working, kept, strict=True)]
    else:
        kept, gaps = working, _FRAGMENTATION
    values = max(working) + sum(size.depth * layer for (size, _, _), layer in zip(towers, kept, strict=True))
    activations = (
        values * memory.value_bytes(spec.config.model.dtype) + 3 * 4 * logits
    )  # with their softmax and its gradient

    # Where layers are gathered, so is the largest weight, and its gradient is held once more on its way to the others.
    # Elsewhere, an embedding that is not also the head has a gradient only for the rows that were read.
    gathers = memory.gathers_layers(spec.config)
    dense = [leaf for leaf in spec.leaves if leaf.trained and (gathers or logits or leaf.num_layers)]
    in_flight = max((4 * leaf.size // len(leaf.layers) for leaf in dense), default=0) * (3 if gathers else 1)
    return memory.state_bytes(spec) + in_flight + round(gaps * rows * activations)


def _working(tower: Tower) -> int:
    """The number of values that one layer's backward pass may need.

    Attention scores count, since a card may lack the fused kernel.
    """
    size, tokens, keys = tower
    mlp_copies = 9 if isinstance(size, GemmaSize) and size.lora_rank else 5  # an adapter's result is held apart
    return tokens * (12 * size.width + mlp_copies * size.mlp_dim + 3 * size.num_heads * keys)


def _products(tower: Tower) -> int:
    """The values that a compiled layer keeps: its input, and the results of attention and of the products."""
    size, tokens, keys = tower
    if isinstance(size, GemmaSize):
        scores = 2 * size.num_heads * keys * (keys > tokens)  # a suffix's are a product, in float32
        return tokens * (5 * size.width + 2 * size.mlp_dim + scores)
    return tokens * (6 * size.width + size.mlp_dim)
