"""Normalisation statistics, in openpi's file format. `robots.datasets.compute` makes them from a dataset."""

from robots.norm_stats.files import FILE_NAME, NormStats, Stats, neutral, read_norm_stats, to_bytes

__all__ = ["FILE_NAME", "NormStats", "Stats", "neutral", "read_norm_stats", "to_bytes"]
