"""How a run is spread over processes and devices. Both backends follow the same plan."""

import attrs

from registry.schema import TrainConfig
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
    axes = () if leaf.is_replicated else enumerate(leaf.slice_shape)
    return next((axis for axis, length in axes if length % shards == 0), None)
