"""A user's module as algorithms and servers see it."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from robots import transforms
from robots.errors import DataError
from robots.norm_stats import NormStats
from robots.transforms import Chain, Sample
from trainers.backends.interface import Blueprint, Network, RunOptions
from trainers.core.batch import Batch
from trainers.core.leaves import Leaf
from trainers.data.interface import DataSpec
from trainers.models.interface import ImitatingSpec
from trainers.models.module import contract

DESCRIPTION = "assets/module.json"


@attrs.frozen(kw_only=True, slots=False)
class ModuleSpec(ImitatingSpec):
    """The spec of a user's module.

    Its leaves are those that it had when it was built on `backend`, and fit no other.
    """

    config: Any
    data: DataSpec
    backend: str
    table: Sequence[Leaf]

    @property
    def leaves(self) -> Sequence[Leaf]:
        return self.table

    @property
    def backends(self) -> Sequence[str]:
        return (self.backend,)

    @property
    def picture_size(self) -> int | None:
        return self.config.model.image_size

    @property
    def noise_shape(self) -> tuple[int, int]:
        return self.config.model.action_horizon, self.data.action_width

    @property
    def attachments(self) -> dict[str, bytes]:
        return {DESCRIPTION: json.dumps({"cameras": self.data.cameras}, indent=2).encode()}

    @property
    def arguments(self) -> contract.Arguments:
        return contract.Arguments(self.config.model, self.data)

    def blueprint(self, options: RunOptions) -> Blueprint[contract.Arguments]:
        return contract.blueprint_of(self.arguments, options, self.config.seed, self.table)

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

    def warm_up(self, network: Network, **options: Any) -> None:
        self.predict(network, contract.for_predicting(contract.made_up_batch(self.arguments, 1)), None)

    def loaded(self, network: Network) -> "LoadedModule":
        return LoadedModule(network, self)


@attrs.frozen
class LoadedModule:
    """A user's module with its trained weights, on normalised batches of NumPy arrays. `Policy` takes raw requests."""

    network: Network
    spec: ModuleSpec

    def loss(self, batch: Batch) -> np.ndarray:
        """The module's `loss`, in evaluation mode."""
        return self.network.call("loss", self.spec.collate(batch))

    def predict(self, batch: Batch) -> np.ndarray:
        """The module's `predict`. Without `noise` in the batch, new noise is drawn."""
        return self.spec.predict(self.network, batch, batch.get("noise"))["actions"]


class _WithoutPrompt(transforms.Transform):
    def forward(self, sample: Sample) -> Sample:
        return {key: value for key, value in sample.items() if key != "prompt"}
