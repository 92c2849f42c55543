"""ACT as algorithms and servers see it."""

import functools
from typing import Any

import attrs
import numpy as np

from robots.norm_stats import NormStats
from robots.transforms import Chain, Sample
from trainers.backends.interface import Blueprint, RunOptions
from trainers.checkpoint.folder import Checkpoint
from trainers.core.leaves import Leaf
from trainers.data.chain import seen_robot
from trainers.data.interface import DataSpec
from trainers.models.act.network import Architecture
from trainers.models.act.table import leaf_table
from trainers.models.lerobot.reading import Folder
from trainers.models.unprompted import UnpromptedSpec, stored_sizes


@attrs.frozen(kw_only=True, slots=False)
class ACTSpec(UnpromptedSpec):
    """The spec of ACT. Its `loss` draws the latent from the batch's noise, and its `predict` ignores that."""

    runs_whole_chunks = True

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: Any) -> "ACTSpec":
        """The spec of the ACT in a checkpoint of ours or of LeRobot's."""
        if checkpoint.origin:
            sizes = stored_sizes(checkpoint, config)
        else:
            cameras = Folder.read(checkpoint.folder).cameras
            sizes = DataSpec(robot=seen_robot(config.data), cameras={slot: size for slot, (_, size) in cameras.items()})
        spec = cls(config=config, data=sizes)
        spec.check_holds(checkpoint, "Use the robot and the --model flags that it was trained with.")
        return spec

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return leaf_table(self.config.model, self.data)

    def blueprint(self, options: RunOptions) -> Blueprint[Architecture]:
        model = self.config.model
        return Blueprint(
            leaves=self.leaves,
            builder=f"{__package__}.on_{options.backend}:Module",
            architecture=Architecture(model, tuple(self.data.cameras.items())),
            dtype=model.dtype,
            options=options,
            compile_mode=model.pytorch_compile_mode,
            plain=True,
            seed=self.config.seed,
        )

    def floored(self, stats: NormStats) -> NormStats:
        least = self.config.model.min_deviation
        return {key: attrs.evolve(own, std=np.maximum(own.std, least)) for key, own in stats.items()}

    def chain(self, stats: NormStats) -> Chain:
        return super().chain(self.floored(stats))

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "noise": rng.standard_normal(self.config.model.latent, np.float32)}
