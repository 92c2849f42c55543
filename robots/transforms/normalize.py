"""Normalisation, by openpi's formulas."""

import attrs
import numpy as np

from robots.norm_stats import NormStats
from robots.transforms.chain import Sample, Transform


@attrs.frozen
class Normalize(Transform):
    """Normalises to z-scores, or with `quantiles` maps [q01, q99] to [-1, 1] without clipping.

    Statistics may be wider than the values. Dimensions beyond the statistics, which are padding, stay as they are.
    """

    stats: NormStats
    quantiles: bool
    epsilon: float = 1e-6

    def forward(self, sample: Sample) -> Sample:
        return self._apply(sample, inverse=False)

    def inverse(self, sample: Sample) -> Sample:
        return self._apply(sample, inverse=True)

    def _apply(self, sample: Sample, *, inverse: bool) -> Sample:
        result = dict(sample)
        for key in self.stats.keys() & sample.keys():
            values = result[key] = np.array(sample[key], np.float64)
            centre, scale = (array[: values.shape[-1]] for array in self.centre_and_scale(key))
            known = values[..., : len(centre)]
            known[...] = known * scale + centre if inverse else (known - centre) / scale
        return result

    def centre_and_scale(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        stats = self.stats[key]
        if not self.quantiles:
            return stats.mean, stats.std + self.epsilon
        assert stats.q01 is not None
        assert stats.q99 is not None
        half_range = (stats.q99 - stats.q01 + self.epsilon) / 2
        return stats.q01 + half_range, half_range
