"""How a run is spread over processes and devices. Both backends follow the same plan."""

from collections.abc import Iterator

import attrs

from registry.schema import GRPO, RobotGRPO, TrainConfig
from trainers.core.leaves import Leaf


@attrs.frozen(kw_only=True)
class Team:
    """The processes that train together, as one of them sees it. The local ones share its host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def share(self, count: int) -> range:
        """This process's part of so many things."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


@attrs.frozen
class Meeting:
    """Where a team's processes find each other: the first one's address, and a new file if all are on one machine."""

    host: str
    port: int
    file: str | None


@attrs.frozen
class Mesh:
    """Each group of `shards` devices holds one copy of the state, and there are `replicas` such groups."""

    replicas: int
    shards: int

    @classmethod
    def of(cls, config: TrainConfig, devices: int) -> "Mesh":
        return cls(devices // config.fsdp_devices, config.fsdp_devices)

    @property
    def devices(self) -> int:
        return self.replicas * self.shards


def shard_axis(leaf: Leaf, shards: int) -> int | None:
    """The first axis of a slice that the shards divide. Never the layer axis: layers are gathered one by one."""
    return next((axis for axis, length in enumerate(leaf.slice_shape) if length % shards == 0), None)


def misfits(config: TrainConfig, devices: int) -> Iterator[str]:
    """Why the config cannot run on so many devices."""
    if devices % config.fsdp_devices:
        yield (
            f"fsdp_devices={config.fsdp_devices} does not divide the number of devices, {devices}. Pass "
            f"--fsdp-devices {devices}, or --cluster.workers with a multiple of {config.fsdp_devices}."
        )
    if isinstance(config.algorithm, GRPO):  # whose shares need not be equal
        if (prompts := config.algorithm.update_prompts) < devices:
            yield f"An update has {prompts} prompts for {devices} workers. Raise --algorithm.prompts-per-update."
    elif isinstance(config.algorithm, RobotGRPO):
        if (slots := config.algorithm.parallel_episodes) < devices:
            yield f"There are {slots} simulators for {devices} workers. Raise --algorithm.parallel-episodes."
    elif config.batch_size % devices:
        nearest = max(1, round(config.batch_size / devices)) * devices
        yield f"batch_size={config.batch_size} does not split over {devices} devices. Pass --batch-size {nearest}."
    elif config.micro_batch_size and (share := config.batch_size // devices) % config.micro_batch_size:
        nearest = max(size for size in range(1, min(share, config.micro_batch_size) + 1) if share % size == 0)
        whole = f"batch_size={share}" if devices == 1 else f"each device's {share} samples"
        yield (
            f"micro_batch_size={config.micro_batch_size} does not divide {whole}. "
            f"Pass a divisor, such as --micro-batch-size {nearest}."
        )
