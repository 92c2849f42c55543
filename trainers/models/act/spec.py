"""ACT as algorithms and servers see it."""

import functools

import attrs
import numpy as np

from robots.norm_stats import NormStats
from robots.transforms import Chain, Sample
from trainers.backends.interface import Blueprint, RunOptions
from trainers.core.leaves import Leaf
from trainers.models.act.network import Architecture
from trainers.models.act.table import leaf_table
from trainers.models.unprompted import UnpromptedSpec


@attrs.frozen(kw_only=True, slots=False)
class ACTSpec(UnpromptedSpec):
    """The spec of ACT. Its `loss` draws the latent from the batch's noise, and its `predict` ignores that."""

    runs_whole_chunks = True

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

    def chain(self, stats: NormStats) -> Chain:
        least = self.config.model.min_deviation
        return super().chain({key: attrs.evolve(own, std=np.maximum(own.std, least)) for key, own in stats.items()})

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "noise": rng.standard_normal(self.config.model.latent, np.float32)}
