"""Weights, tokenizers, statistics and datasets, wherever a config says that they are."""

from trainers.system.assets.resolve import at_revision, resolve, resolve_dataset
from trainers.system.assets.sources import AssetError, is_hub_id

__all__ = ["AssetError", "at_revision", "is_hub_id", "resolve", "resolve_dataset"]
