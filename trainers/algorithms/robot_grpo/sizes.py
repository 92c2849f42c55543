"""The sizes that follow from the settings of a robot's GRPO."""

from collections.abc import Iterator

from registry.schema import RobotGRPOConfig
from trainers.data.batches import BLANK_SIDE
from trainers.inference.simulation.setup import Setup
from trainers.models import memory
from trainers.models.interface import PolicySpec
from trainers.system import host

_BESIDES_PICTURES = 2**14  # of a chunk: tokens, masks, the noisy step, and Python's own


def sizes(config: RobotGRPOConfig) -> dict[str, int]:
    settings = config.algorithm
    return {
        "episodes_per_step": settings.episodes_per_step,
        "most_chunks_per_step": settings.episodes_per_step * settings.max_calls,
        "updates_per_step": settings.passes_per_rollout * settings.updates_per_pass(config.batch_size),
    }


def describe(config: RobotGRPOConfig) -> str:
    episodes, chunks, updates = sizes(config).values()
    group = config.algorithm.group_size
    grouped = f"{episodes // group} groups x {group} = " * (group > 1)
    return f"{grouped}{episodes} episodes, at most {chunks:,} chunks, {updates} update(s)"


def rollout_bytes(config: RobotGRPOConfig, model: PolicySpec) -> int:
    """The host memory of a rollout in which every episode runs to its limit, and no group is flat."""
    chunk = len(model.shape.cameras) * 3 * (model.picture_size or BLANK_SIDE) ** 2 + _BESIDES_PICTURES
    return sizes(config)["most_chunks_per_step"] * chunk


def host_memory(config: RobotGRPOConfig, model: PolicySpec, setup: Setup, share: float = 1.0) -> Iterator[str]:
    """Yield a problem if this machine's memory cannot hold its `share` of the episodes."""
    rollout, simulators = share * rollout_bytes(config, model), share * setup.memory_bytes
    if rollout + simulators > (available := host.available_memory()):
        yield (
            f"A rollout may take {rollout / memory.GIB:.1f} GiB of host memory and its simulators "
            f"{simulators / memory.GIB:.1f} GiB, and this machine or its container has {available / memory.GIB:.1f} "
            "GiB. Raise that, or pass a smaller --algorithm.episodes-per-step or --algorithm.parallel-episodes."
        )
