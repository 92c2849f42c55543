"""An estimate of a training step's device memory, and the largest micro-batch that it allows."""

import logging

import attrs

from registry.schema import OpenVLAOFTConfig, RobotConfig, RobotModel
from registry.schema.sizes import OPENVLA_SIZES, GemmaSize, LlamaSize, VisionSize
from robots.errors import UserError
from trainers.backend import Device, State
from trainers.families import leaves_of
from trainers.openvla.architecture import ACTION_TOKENS, patches
from trainers.pi0.architecture import Architecture
from trainers.pi0.inputs import BatchShape
from trainers.sharding import shard_axis

log = logging.getLogger(__name__)

GIB = 2**30
_HEADROOM = 0.97  # for the libraries' workspaces
_FRAGMENTATION = 1.25  # activations come and go in many sizes, and leave gaps that Torch's allocator cannot fill

_Tower = tuple[VisionSize | GemmaSize | LlamaSize, int, int]
"""A transformer, its tokens, and the keys that each of them sees."""


@attrs.frozen
class Fit:
    micro_batch_size: int
    recompute: bool
    estimated_bytes: int


def state_bytes(config: RobotConfig) -> int:
    """One device's part of the weights, and for the trained ones of the gradient sum, Adam's moments and the EMA."""
    shards, trained_copies = config.fsdp_devices, 4 + (config.ema_decay is not None)
    return sum(
        leaf.size
        // (1 if shard_axis(leaf, shards) is None else shards)
        * (4 * trained_copies if leaf.trained else _value_bytes(config))
        for leaf in leaves_of(config.model)
    )


def checkpoint_bytes(config: RobotConfig) -> int:
    """All of the state but the gradient."""
    gradient = sum(4 * leaf.size for leaf in leaves_of(config.model) if leaf.trained)
    return state_bytes(attrs.evolve(config, fsdp_devices=1)) - gradient


def step_bytes(config: RobotConfig, shape: BatchShape, micro_batch_size: int, *, recompute: bool) -> int:
    """The state, one layer's weights and gradients in flight, and the activations."""
    towers, logits = _towers(config.model, shape)
    # Values that one layer's backward pass needs. Attention scores count, since a card may lack the fused kernel.
    per_layer = [
        tokens * (12 * size.width + 5 * size.mlp_dim + 3 * size.num_heads * keys) for size, tokens, keys in towers
    ]
    if recompute:
        values = max(per_layer) + sum(size.depth * tokens * size.width for size, tokens, _ in towers)
    else:
        values = sum(size.depth * layer for (size, _, _), layer in zip(towers, per_layer, strict=True))
    activations = values * _value_bytes(config) + 3 * 4 * logits  # with their softmax and its gradient

    leaves = leaves_of(config.model)
    largest_gradient = max((4 * leaf.size // len(leaf.layers) for leaf in leaves if leaf.trained), default=0)
    # On a mesh, the largest weight is also held gathered, and its gradient once more on the way to the other devices.
    in_flight = largest_gradient * (3 if config.fsdp_devices > 1 or config.cluster.workers else 1)
    return state_bytes(config) + in_flight + round(_FRAGMENTATION * micro_batch_size * activations)


def micro_batch_sizes(batch_size: int, at_most: int | None) -> list[int]:
    """The divisors of the batch size, largest first."""
    return [size for size in range(min(batch_size, at_most or batch_size), 0, -1) if batch_size % size == 0]


def fit(config: RobotConfig, shape: BatchShape, device: Device, *, devices: int = 1, at_most: int | None = None) -> Fit:
    """Take the config's micro-batch, or else the largest that fits. Recompute activations only if memory demands it.

    Args:
        at_most: The micro-batch of the run that is being resumed, which is kept if it still fits.
    """
    budget = device.memory_bytes * _HEADROOM
    sizes = micro_batch_sizes(max(1, config.batch_size // devices), at_most)
    for size in [config.micro_batch_size] if config.micro_batch_size else sizes:
        for recompute in (False, True):
            if (needed := step_bytes(config, shape, size, recompute=recompute)) <= budget:
                return Fit(size, recompute, needed)
    if config.micro_batch_size and state_bytes(config) < device.memory_bytes:
        return Fit(config.micro_batch_size, True, needed)  # only an estimate speaks against what was asked for

    lora = "--model.lora-rank 32" if isinstance(config.model, OpenVLAOFTConfig) else "an entry with LoRA"
    fixes = ["more --fsdp-devices", lora, "--tiny"] + ["--ema-decay None"] * (config.ema_decay is not None)
    raise UserError(
        f"Training {config.name} needs about {needed / GIB:.0f} GiB, {state_bytes(config) / GIB:.0f} of them for "
        f"weights and optimizer state, and the {device.name} has {device.memory_bytes / GIB:.0f} GiB free. Use a "
        f"larger device, or {', or '.join(fixes)}."
    )


def report_peak(state: State) -> None:
    if peak := state.peak_memory_bytes():
        log.info("Peak device memory: %.1f GiB.", peak / GIB)


def _towers(model: RobotModel, shape: BatchShape) -> tuple[list[_Tower], int]:
    """A sample's way through the transformers, and how many logits it has."""
    if isinstance(model, OpenVLAOFTConfig):
        size, numbers = OPENVLA_SIZES[model.variant], model.action_horizon * model.action_dim
        seen, tokens = patches(size), patches(size) + shape.prompt_length + numbers
        return [
            (size.dino, seen, seen),
            (size.siglip, seen, seen),
            (size.llama, tokens, tokens),
        ], numbers * ACTION_TOKENS
    architecture = Architecture.from_config(model)
    prefix, suffix = shape.prefix_length(architecture), shape.suffix_length(architecture)
    towers: list[_Tower] = [
        (architecture.vision, shape.picture_tokens(architecture), architecture.tokens_per_image),
        (architecture.language, prefix, prefix),
        (architecture.expert or architecture.language, suffix, prefix + suffix),
    ]
    return towers, 0 if architecture.expert else suffix * architecture.vocab_size


def _value_bytes(config: RobotConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4
