"""Plans a language model's device memory. Sampling and updating take turns, and each reuses the other's memory."""

from registry.schema import GRPO
from robots.errors import UserError
from trainers.backends.interface import Device
from trainers.core.sharding import Mesh
from trainers.models.causal_lm.architecture import Architecture
from trainers.models.generation import MOST_SLOTS, GeneratingSpec, Plan
from trainers.models.memory import GIB, checkpoint_bytes, mirror_bytes, value_bytes

HEAD_TOKENS = 2048  # whose logits are held at once
PREFILL_TOKENS = 16_384
_MOST_TOKENS = 16_384  # in a micro-batch; more are no faster
_FEWEST_KEPT_TOKENS = 4096  # below which recomputing a larger micro-batch is faster
_HEADROOM = 0.94


def plan(spec: GeneratingSpec, size: Architecture, algorithm: GRPO, device: Device, mesh: Mesh | None) -> Plan:
    leaves, value = spec.leaves, value_bytes(spec.config.model.dtype)
    shards = mesh.shards if mesh else 1
    state = checkpoint_bytes(spec) // shards + mirror_bytes(spec)
    room = int(device.memory_bytes * _HEADROOM) - state

    embedding = size.vocab_size * size.width
    for_sampling = room - value * sum(leaf.size for leaf in leaves) - value * PREFILL_TOKENS * _layer_values(size) // 2
    token_cache = 2 * size.depth * size.kv_heads * size.head_dim * value
    cache_tokens = (for_sampling - min(GIB, 16 * MOST_SLOTS * size.vocab_size)) // token_cache

    gradients = sum(4 * leaf.size for leaf in leaves if leaf.trained) // shards
    head = 8 * HEAD_TOKENS * size.vocab_size + embedding * (8 + 12 * bool(mesh))
    for_updating = room - gradients - head
    # Kept activations also hold each weight's copy in the compute type.
    copies = value * sum(leaf.size for leaf in leaves if leaf.trained) * (value < 4)
    kept = (for_updating - copies) // (value * size.depth * _layer_values(size))
    recomputed = for_updating // (value * (size.depth * size.width + 2 * _layer_values(size)))
    recompute = kept < (algorithm.micro_batch_tokens or max(_FEWEST_KEPT_TOKENS, spec.max_length))
    tokens = algorithm.micro_batch_tokens or min(max(_MOST_TOKENS, spec.max_length), recomputed if recompute else kept)

    cached = 0 if algorithm.sampler else algorithm.responses_per_prompt * spec.max_length  # vLLM plans for itself
    if recomputed < spec.max_length or max(0, cache_tokens) < cached:
        raise UserError(
            f"The weights and the optimizer take {(state + gradients) / GIB:.0f} GiB, and the {device.name} has "
            f"{device.memory_bytes / GIB:.0f} GiB free: too little for sequences of {spec.max_length} tokens. "
            "Pass --model.lora-rank 32, more --fsdp-devices, or a smaller --algorithm.max-response-tokens."
        )
    return Plan(tokens, recompute, cache_tokens)


def _layer_values(size: Architecture) -> int:
    """The number of values that one token leaves in one layer for the backward pass, with room for gaps."""
    return 10 * size.width + 4 * size.heads * size.head_dim + 4 * size.mlp_width
