"""How much device memory a model's state takes, and the fastest micro-batch that the rest allows."""

import contextlib
import functools
import math

import attrs
import numpy as np

from registry.schema import TrainConfig
from robots.errors import UserError
from trainers.backends.interface import Device
from trainers.core import cluster
from trainers.core.leaves import Leaf
from trainers.core.sharding import is_mirrored, shard_axis
from trainers.models.interface import ModelSpec, PolicySpec

GIB = 2**30
_HEADROOM = 0.97  # for the libraries' workspaces
_BUSY_TOKENS = 2048  # in a smaller micro-batch, its fixed costs exceed those of recomputing
_BUSY_TOKENS_WITH_GATHERS = 8192  # where each also exchanges all weights and gradients
_FEWER_PASSES = 0.75  # that micro-batches of two sizes must take, as each size is compiled


@attrs.frozen
class Fit:
    """How a step is run on a device. `estimated_bytes` is None for a model that has no estimate."""

    micro_batch_size: int
    recompute: bool
    estimated_bytes: int | None
    mirrored: bool

    def sizes(self, share: int) -> list[int]:
        """The micro-batches of a device's share of a batch, the larger ones first. They differ by one row at most."""
        return [len(rows) for rows in np.array_split(range(share), math.ceil(share / self.micro_batch_size))]


def value_bytes(dtype: str) -> int:
    """The bytes of a value that is held in this type of arithmetic. With FP8 products, that is bfloat16."""
    return 2 if dtype in ("bfloat16", "float8") else np.dtype(dtype).itemsize


def is_spread(config: TrainConfig) -> bool:
    """Whether the config alone tells that the run will use a mesh of devices."""
    return config.fsdp_devices > 1 or bool(config.cluster.workers)


def gathers_layers(config: TrainConfig) -> bool:
    """Whether each pass gathers each layer's weights from a mesh."""
    return is_spread(config) and not is_mirrored(config)


def state_bytes(spec: ModelSpec) -> int:
    """The bytes of state on one device: its part of the weights, the gradient sum, Adam's moments and the EMA."""
    return _bytes(spec, spec.config.fsdp_devices, copies=4) + mirror_bytes(spec)


def mirror_bytes(spec: ModelSpec) -> int:
    """The bytes that whole copies of the weights and the gradient sum add to a device's shards."""
    config = spec.config
    if config.fsdp_devices == 1 or not is_mirrored(config):
        return 0

    def of_a_value(leaf: Leaf) -> float:
        if not leaf.trained:
            return value_bytes(leaf.held_type(config.model.dtype)) * (1 - 1 / config.fsdp_devices)
        return 4 + (value_bytes(config.model.dtype) if leaf.halved else 4)

    return round(sum(leaf.size * of_a_value(leaf) for leaf in spec.leaves))


def checkpoint_bytes(spec: ModelSpec) -> int:
    """The bytes of a checkpoint, which holds all of the state but the gradient."""
    return _bytes(spec, 1, copies=3)


def micro_batch_sizes(batch_size: int, at_most: int | None) -> list[int]:
    """The divisors of the batch size, largest first."""
    return [size for size in range(min(batch_size, at_most or batch_size), 0, -1) if batch_size % size == 0]


def fit(
    spec: PolicySpec,
    device: Device,
    *,
    devices: int = 1,
    at_most: int | None = None,
    earlier: int | None = None,
    uneven: bool = False,
) -> Fit:
    """Choose the micro-batch: the config's, or else the fastest that fits.

    The fastest is the largest whose activations can be kept, unless it is too small to keep the device busy. Then it
    is the largest for which they can be recomputed. A model without an estimate takes a device's whole share at once,
    also in a resumed run, as splitting it would change what BatchNorm sees. A mesh keeps whole copies of the weights
    where they leave room for a micro-batch that keeps the device busy.

    Args:
        earlier: The micro-batch of the run that is being resumed, which is kept if it still fits.
        uneven: Whether the micro-batch may leave a remainder, where that saves enough passes. See `Fit.sizes`.
    """
    config = spec.config
    if not is_spread(config) and (devices > 1 or cluster.is_wanted(config)):  # the estimate reads only the config
        config = attrs.evolve(config, cluster=attrs.evolve(config.cluster, workers=devices))
    best = _fit(attrs.evolve(spec, config=config), device, devices, at_most, earlier, uneven)
    if best.estimated_bytes and not (best.mirrored or config.fsdp_gather):
        with contextlib.suppress(UserError):
            config = attrs.evolve(config, fsdp_gather="step")
            other = _fit(attrs.evolve(spec, config=config), device, devices, at_most, earlier, uneven)
            is_busy = other.micro_batch_size >= min(best.micro_batch_size, _BUSY_TOKENS / spec.longest_sequence)
            return other if is_busy and _has_room(config, device, other.estimated_bytes) else best
    return best


def _fit(spec: PolicySpec, device: Device, devices: int, at_most: int | None, earlier: int | None, uneven: bool) -> Fit:
    config, way = spec.config, functools.partial(Fit, mirrored=is_mirrored(spec.config))
    share = max(1, config.batch_size // devices)
    sizes = micro_batch_sizes(share, earlier or at_most)
    sizes = [config.micro_batch_size] if config.micro_batch_size else sizes
    needs = {(size, again): spec.step_bytes(size, device, recompute=again) for size in sizes for again in (False, True)}
    if (needed := needs[sizes[-1], True]) is None:
        return way(config.micro_batch_size or micro_batch_sizes(share, at_most)[0], False, None)
    if any(need and need <= device.memory_bytes * _HEADROOM for need in needs.values()):  # a save needs room too
        fits = [way(*how, need) for how, need in needs.items() if _has_room(config, device, need)]
        fewest = (_BUSY_TOKENS_WITH_GATHERS if gathers_layers(config) else _BUSY_TOKENS) / spec.longest_sequence
        faster = (each for each in fits if not each.recompute and each.micro_batch_size >= fewest)
        best = fits[0] if fits[0].micro_batch_size == earlier else next(faster, fits[0])
        may_grow = uneven and not (best.recompute or config.micro_batch_size)
        return _grown(best, spec, device, share, earlier or at_most or share) if may_grow else best
    if config.micro_batch_size and state_bytes(spec) < device.memory_bytes:
        return way(config.micro_batch_size, True, needed)  # only an estimate speaks against what was asked for

    fixes = ["--fsdp-gather layer" if mirror_bytes(spec) else "more --fsdp-devices", spec.smaller_model, "--tiny"]
    fixes += ["--ema-decay None"] * (config.ema_decay is not None)
    raise UserError(
        f"Training {config.name} needs about {needed / GIB:.0f} GiB, {state_bytes(spec) / GIB:.0f} of them for "
        f"weights and optimizer state, and the {device.name} has {device.memory_bytes / GIB:.0f} GiB free. Use a "
        f"larger device, or {', or '.join(fixes)}."
    )


def _grown(even: Fit, spec: PolicySpec, device: Device, share: int, at_most: int) -> Fit:
    """The fit with the fewest passes over the `share`, if its micro-batches need not be equal."""
    for passes in range(1, 1 + int(_FEWER_PASSES * share / even.micro_batch_size)):
        size = math.ceil(share / passes)
        needed = spec.step_bytes(size, device, recompute=False)
        if size <= at_most and _has_room(spec.config, device, needed):
            return attrs.evolve(even, micro_batch_size=size, estimated_bytes=needed)
    return even


def _has_room(config: TrainConfig, device: Device, needed: int | None) -> bool:
    # JAX's libraries work outside the memory that it reports. Only on a mesh do large arrays come and go within it.
    may_fill = config.backend == "jax" and device.is_accelerator and not is_spread(config)
    return needed is not None and needed <= device.memory_bytes * (1 if may_fill else _HEADROOM)


def _bytes(spec: ModelSpec, shards: int, *, copies: int) -> int:
    copies += spec.config.ema_decay is not None
    return sum(
        leaf.size
        // (1 if shard_axis(leaf, shards) is None else shards)
        * value_bytes(leaf.held_type(spec.config.model.dtype))
        * (copies if leaf.trained else 1)
        for leaf in spec.leaves
    )
