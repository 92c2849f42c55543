"""An estimate of a training step's device memory, and the fastest micro-batch that it allows."""

import logging

import attrs

from registry.schema import OpenVLAOFTConfig, Pi0Family, RobotConfig, RobotModel
from registry.schema.sizes import OPENVLA_SIZES, GemmaSize, LlamaSize, VisionSize
from robots.errors import UserError
from trainers.backends.interface import Device, State
from trainers.core.sharding import shard_axis
from trainers.models.families import leaves_of
from trainers.models.openvla.architecture import ACTION_TOKENS, patches
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import BatchShape

log = logging.getLogger(__name__)

GIB = 2**30
_HEADROOM = 0.97  # for the libraries' workspaces
_FRAGMENTATION = 1.25  # activations come and go in many sizes, and leave gaps that Torch's allocator cannot fill
_COMPILED_FRAGMENTATION = 1.05  # those that are kept leave none
_BUSY_TOKENS = 2048  # in a smaller micro-batch, its fixed costs exceed those of recomputing
_BUSY_TOKENS_ON_A_MESH = 8192  # where each also exchanges all weights and gradients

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


def step_bytes(
    config: RobotConfig, shape: BatchShape, micro_batch_size: int, *, recompute: bool, compiled: bool = False
) -> int:
    """The state, one layer's weights and gradients in flight, and the activations.

    Args:
        compiled: Whether the layers are, so that they keep only the results of their products.
    """
    towers, logits = _towers(config.model, shape)
    working = list(map(_working, towers))
    if recompute:
        kept, gaps = [tokens * size.width for size, tokens, _ in towers], _FRAGMENTATION
    else:
        kept, gaps = (list(map(_products, towers)), _COMPILED_FRAGMENTATION) if compiled else (working, _FRAGMENTATION)
    values = max(working) + sum(size.depth * layer for (size, _, _), layer in zip(towers, kept, strict=True))
    activations = values * _value_bytes(config) + 3 * 4 * logits  # with their softmax and its gradient

    # On a mesh, the largest weight is also held gathered, and its gradient once more on the way to the other devices.
    # On one device, an embedding that is not also the head has a gradient only for the rows that were read.
    is_spread = _is_spread(config)
    dense = [leaf for leaf in leaves_of(config.model) if leaf.trained and (is_spread or logits or leaf.num_layers)]
    in_flight = max((4 * leaf.size // len(leaf.layers) for leaf in dense), default=0) * (3 if is_spread else 1)
    return state_bytes(config) + in_flight + round(gaps * micro_batch_size * activations)


def micro_batch_sizes(batch_size: int, at_most: int | None) -> list[int]:
    """The divisors of the batch size, largest first."""
    return [size for size in range(min(batch_size, at_most or batch_size), 0, -1) if batch_size % size == 0]


def fit(
    config: RobotConfig,
    shape: BatchShape,
    device: Device,
    *,
    devices: int = 1,
    at_most: int | None = None,
    earlier: int | None = None,
) -> Fit:
    """Take the config's micro-batch, or else the fastest that fits.

    That is the largest whose activations can be kept, unless it is too small to keep the device busy. Then it is the
    largest for which they can be recomputed.

    Args:
        earlier: The micro-batch of the run that is being resumed, which is kept if it still fits.
    """
    is_compiled = isinstance(config.model, Pi0Family) and device.has_compiler
    is_compiled &= config.backend == "jax" or config.model.pytorch_compile_mode is not None
    sizes = micro_batch_sizes(max(1, config.batch_size // devices), earlier or at_most)
    sizes = [config.micro_batch_size] if config.micro_batch_size else sizes
    fits = [
        Fit(size, recompute, step_bytes(config, shape, size, recompute=recompute, compiled=is_compiled))
        for size in sizes
        for recompute in (False, True)
    ]
    needed = fits[-1].estimated_bytes
    if fits := [each for each in fits if each.estimated_bytes <= device.memory_bytes * _HEADROOM]:
        tokens = max(tokens for _, tokens, _ in _towers(config.model, shape)[0])
        fewest = (_BUSY_TOKENS_ON_A_MESH if devices > 1 or _is_spread(config) else _BUSY_TOKENS) / tokens
        faster = (each for each in fits if not each.recompute and each.micro_batch_size >= fewest)
        return fits[0] if fits[0].micro_batch_size == earlier else next(faster, fits[0])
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


def _working(tower: _Tower) -> int:
    """All that one layer's backward pass may need. Attention scores count, since a card may lack the fused kernel."""
    size, tokens, keys = tower
    mlp_copies = 9 if isinstance(size, GemmaSize) and size.lora_rank else 5  # an adapter's result is held apart
    return tokens * (12 * size.width + mlp_copies * size.mlp_dim + 3 * size.num_heads * keys)


def _products(tower: _Tower) -> int:
    """The values that a compiled layer keeps: its input, and the results of attention and of the products."""
    size, tokens, keys = tower
    if isinstance(size, GemmaSize):
        scores = 2 * size.num_heads * keys * (keys > tokens)  # a suffix's are a product, in float32
        return tokens * (5 * size.width + 2 * size.mlp_dim + scores)
    return tokens * (6 * size.width + size.mlp_dim)


def _is_spread(config: RobotConfig) -> bool:
    return config.fsdp_devices > 1 or bool(config.cluster.workers)


def _value_bytes(config: RobotConfig) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4
