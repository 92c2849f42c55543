"""What policies share that read no prompt, and take any cameras at any size: ACT, and users' own modules."""

import json
import logging
import zlib
from typing import Any

import attrs
import numpy as np

from registry.schema import RobotConfig
from robots import transforms
from robots.errors import DataError, abridged
from robots.files import read_json
from robots.norm_stats import NormStats
from robots.transforms import Chain, Sample
from trainers.backends.interface import Network
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.core.batch import Batch, BatchShape
from trainers.data.chain import seen_robot
from trainers.data.interface import DataSpec
from trainers.models.interface import ImitatingSpec

log = logging.getLogger(__name__)

_DESCRIPTION = "assets/module.json"


def sizes_for(config: Any, data: DataSpec) -> DataSpec:
    """The sizes of the inputs of a model that is trained on `data`. Its section has an optional `image_size`."""
    if len(data.prompts) > 1:
        log.warning(
            "The data has %d different prompts, and %s is not given them.", len(data.prompts), config.model.title
        )
    side, cameras = config.model.image_size, sorted(data.cameras.items())  # JAX hands over any dict sorted
    return DataSpec(robot=data.robot, cameras={slot: (side, side) if side else own for slot, own in cameras})


def stored_sizes(checkpoint: Checkpoint, config: RobotConfig) -> DataSpec:
    """The sizes of the inputs of the model in a checkpoint."""
    cameras = read_json(checkpoint.folder / _DESCRIPTION)["cameras"]
    return DataSpec(robot=seen_robot(config.data), cameras={slot: tuple(size) for slot, size in cameras.items()})


def made_up_batch(data: DataSpec, horizon: int, rows: int) -> dict[str, Any]:
    """A training batch of random values, in the shapes and types that the module will be given."""
    chunks, rng = (rows, horizon, data.action_width), np.random.default_rng(0)
    return {
        "image": {slot: rng.integers(0, 256, (rows, *size, 3), np.uint8) for slot, size in data.cameras.items()},
        "image_mask": {slot: np.ones(rows, bool) for slot in data.cameras},
        "state": rng.standard_normal((rows, data.state_width), np.float32),
        "noise": rng.standard_normal(chunks, np.float32),
        "actions": rng.standard_normal(chunks, np.float32),
        "action_mask": np.ones(chunks, bool),
    }


def for_predicting(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in ("actions", "action_mask")}


@attrs.frozen(kw_only=True, slots=False)
class UnpromptedSpec(ImitatingSpec):
    """The spec of a module with `loss(batch)` and `predict(batch)`, whose batches are like `made_up_batch`."""

    config: Any
    data: DataSpec
    shape: BatchShape = attrs.field()

    @shape.default
    def _shape(self) -> BatchShape:
        return BatchShape(tuple(self.data.cameras), 0, self.config.model.action_horizon)

    @property
    def picture_size(self) -> int | None:
        return self.config.model.image_size

    @property
    def noise_shape(self) -> tuple[int, int]:
        return self.config.model.action_horizon, self.data.action_width

    @property
    def attachments(self) -> dict[str, bytes]:
        return {_DESCRIPTION: json.dumps({"cameras": self.data.cameras}, indent=2).encode()}

    def picture_shape(self, slot: str) -> tuple[int, int] | None:
        return self.data.cameras.get(slot)

    def check_holds(self, checkpoint: Checkpoint, fix: str) -> None:
        """Check that the checkpoint has exactly this model's leaves."""
        surplus = sorted(checkpoint.shapes.keys() - {leaf.name for leaf in self.leaves})
        if wrong := checkpoint.misfits(self.leaves) + [f"{name} has no place in it" for name in surplus]:
            raise CheckpointError(
                f"{checkpoint.folder} does not fit the module of {self.config.model.type!r} as that is now: "
                f"{abridged(wrong)}. {fix}"
            )

    def chain(self, stats: NormStats) -> Chain:
        normalize = transforms.Normalize(stats, quantiles=self.config.model.uses_quantiles)
        return Chain(normalize, transforms.FitCameras(self.data.cameras), _WithoutPrompt())

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "noise": rng.standard_normal(self.noise_shape, np.float32)}

    def collate(self, batch: Batch) -> Batch:
        numbers = {key: np.asarray(batch[key], np.float32) for key in ("state", "actions", "noise") if key in batch}
        return {**batch, **numbers}

    def predict(self, network: Network, batch: Batch, noise: np.ndarray | None, **_: Any) -> Batch:
        """Predict actions.

        The module's own random draws are seeded from the noise, so they repeat whenever the noise does.
        """
        shape = (len(batch["state"]), *self.noise_shape)
        noise = np.random.default_rng().standard_normal(shape) if noise is None else noise
        if np.shape(noise) != shape:
            raise DataError(f"noise must have the shape {list(shape)}, not {list(np.shape(noise))}.")
        rows = self.collate({**batch, "noise": noise})
        return {"actions": network.call("predict", rows, seed=zlib.crc32(rows["noise"].tobytes())).astype(np.float32)}

    def warm_up(self, network: Network, *, rows: int = 1, **options: Any) -> None:
        self.predict(network, for_predicting(made_up_batch(self.data, self.shape.action_horizon, rows)), None)

    def loaded(self, network: Network) -> "LoadedModule":
        return LoadedModule(network, self)


@attrs.frozen
class LoadedModule:
    """A module with its trained weights, on normalised batches of NumPy arrays. `Policy` takes raw requests."""

    network: Network
    spec: UnpromptedSpec

    def loss(self, batch: Batch) -> np.ndarray:
        """The module's `loss`, in evaluation mode."""
        return self.network.call("loss", self.spec.collate(batch))

    def predict(self, batch: Batch) -> np.ndarray:
        """The module's `predict`. Without `noise` in the batch, new noise is drawn."""
        return self.spec.predict(self.network, batch, batch.get("noise"))["actions"]


class _WithoutPrompt(transforms.Transform):
    def forward(self, sample: Sample) -> Sample:
        return {key: value for key, value in sample.items() if key != "prompt"}
