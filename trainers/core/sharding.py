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
        """This process's share of `count` things, as their indices."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


@attrs.frozen
class Meeting:
    """Where a team's processes find each other: the first one's address, and a new file if all are on one machine."""

    host: str
    port: int
    file: str | None


@attrs.frozen
class Mesh:
    """The arrangement of devices: `replicas` groups of `shards` devices. Each group holds one copy of the state."""

    replicas: int
    shards: int

    @classmethod
    def of(cls, config: TrainConfig, devices: int) -> "Mesh":
        return cls(devices // config.fsdp_devices, config.fsdp_devices)

    @property
    def devices(self) -> int:
        return self.replicas * self.shards


def is_mirrored(config: TrainConfig) -> bool:
    """Whether a mesh keeps whole copies, unless an estimate picks otherwise. Without shards they take no memory."""
    return config.fsdp_gather == "step" if config.fsdp_gather else config.fsdp_devices == 1


def shard_axis(leaf: Leaf, shards: int) -> int | None:
    """The axis along which a leaf's slices are sharded: the first that `shards` divides.

    It is never the layer axis, as layers are gathered one by one.
    """
    axes = () if leaf.is_replicated else enumerate(leaf.slice_shape)
    return next((axis for axis, length in axes if length % shards == 0), None)
