"""Finds, downloads and checks the weights, tokenizers, statistics and datasets that a config names."""

from trainers.system.assets.resolve import at_revision, resolve, resolve_dataset
from trainers.system.assets.sources import AssetError, is_hub_id

__all__ = ["AssetError", "at_revision", "is_hub_id", "resolve", "resolve_dataset"]
