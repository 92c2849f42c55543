"""The devices on which this process trains, and its exchange with the rest of its team."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from registry.schema import TrainConfig
from robots.errors import UserError
from trainers.backends import interface as backends
from trainers.backends.interface import Backend, Device, RunOptions
from trainers.core.sharding import Mesh, Team, is_mirrored
from trainers.errors import NoBatchError, StepAbandoned, TeamWithoutBatchError

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Placement:
    """Where this process trains.

    Attributes:
        mesh: None for one device without Ray.
        device: This process's device, with the memory of the team's smallest, so that all plan alike.
    """

    backend: Backend
    team: Team
    mesh: Mesh | None
    device: Device

    @classmethod
    def of(
        cls, config: TrainConfig, misfits: Callable[[TrainConfig, int], Iterator[str]], team: Team | None = None
    ) -> "Placement":
        """A worker has one device. A process on its own takes as many as its backend can drive and its batch allows.

        Args:
            misfits: Gives the reasons why the config cannot run on so many devices.
        """
        backend = backends.load(config.backend)
        device = backend.device()
        if team is None:
            available = backend.local_device_count()
            count = next((count for count in range(available, 0, -1) if not any(misfits(config, count))), None)
            if count is None:
                raise UserError(*misfits(config, available))
            if count < available:
                log.warning("Using %d of the %d devices. %s", count, available, next(misfits(config, available)))
            return cls(backend=backend, team=Team(), mesh=Mesh.of(config, count) if count > 1 else None, device=device)
        own = device.memory_bytes // (1 if device.is_accelerator else team.local_size)
        least = int(min(backend.gather([own // 2**20]))) * 2**20
        mesh = Mesh.of(config, team.size)
        return cls(backend=backend, team=team, mesh=mesh, device=attrs.evolve(device, memory_bytes=least))

    @property
    def devices(self) -> int:
        return self.mesh.devices if self.mesh else 1

    @property
    def own_devices(self) -> int:
        return self.devices // self.team.size

    def gather(self, values: Sequence[float]) -> list[float]:
        """Every process's values, equally many from each, in the order of their ranks."""
        return self.backend.gather(values) if self.team.size > 1 else list(values)

    def gather_text(self, text: str) -> list[str]:
        """Every process's text, in the order of their ranks."""
        width = int(max(self.gather([len(own := text.encode())]))) + 1
        rows = np.reshape(self.gather(list(own.ljust(width, b"\0"))), (-1, width)).astype(np.uint8)
        return [row.tobytes().rstrip(b"\0").decode() for row in rows]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over the team's processes."""
        if self.team.size == 1:
            return values
        return np.reshape(self.gather(values.astype(float).ravel().tolist()), (-1, *values.shape)).sum(axis=0)

    @contextlib.contextmanager
    def fetching_batch(self) -> Iterator[None]:
        """If the block raises `NoBatchError` in one process, keep all from the step, so that they can still save."""
        try:
            yield
        except NoBatchError as error:
            self.gather([1])
            raise TeamWithoutBatchError(str(error)) from error
        if any(self.gather([0])):
            raise StepAbandoned

    def options(self, config: TrainConfig, *, recompute: bool, mirrored: bool | None = None) -> RunOptions:
        """How to run a model here. Without `mirrored`, the config says whether it is."""
        return RunOptions(
            backend=config.backend,
            recompute=recompute,
            deterministic=config.deterministic,
            mesh=self.mesh,
            mirrored=is_mirrored(config) if mirrored is None else mirrored,
        )

    def describe(self) -> str:
        if self.mesh is None:
            return self.device.name
        return f"{self.devices} x {self.device.name} ({self.mesh.replicas} x {self.mesh.shards} shards)"
