"""Weights, tokenizers, statistics and datasets, wherever a config says that they are."""

from trainers.assets.resolve import resolve, resolve_dataset
from trainers.assets.sources import AssetError

__all__ = ["AssetError", "resolve", "resolve_dataset"]
