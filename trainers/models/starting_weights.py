"""The weights that a new run starts from, loaded strictly."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import attrs

from registry.schema import ConfigError, RobotConfig, WeightLoader
from registry.schema.data import BUILTIN
from registry.schema.model import WEAK_START
from robots.errors import abridged
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.core.leaves import Leaf, Source, count, fresh_weights
from trainers.models.families import leaves_of
from trainers.models.pi0 import torch_tree
from trainers.system import assets
from trainers.system.assets import pins

log = logging.getLogger(__name__)

_FULL_SIZE = 100_000_000  # parameters; nobody trains more than this from scratch on robot data by intent


@attrs.frozen
class StartingWeights:
    config: RobotConfig
    checkpoint: Checkpoint | None

    @property
    def source(self) -> Source:
        fresh = fresh_weights(self.config.seed)
        return lambda leaf: self.checkpoint.weights(leaf) if self.checkpoint and self._has(leaf) else fresh(leaf)

    def report(self) -> None:
        leaves = leaves_of(self.config.model)
        fresh = [leaf for leaf in leaves if not self._has(leaf)]
        if self.checkpoint is None:
            log.info("Weights: all fresh, from seed %d (%s).", self.config.seed, count(fresh))
            return
        log.info(
            "Weights: loaded %s from %s; fresh: %s.",
            count([leaf for leaf in leaves if self._has(leaf)]),
            self.checkpoint.params_folder,
            f"the LoRA adapters ({count(fresh)})" if fresh else "none",
        )
        if unused := _unused(self.checkpoint, leaves):
            log.warning("The model has no use for these tensors of the checkpoint: %s.", abridged(unused))

    def _has(self, leaf: Leaf) -> bool:
        return self.checkpoint is not None and leaf.name in self.checkpoint.shapes


def find(config: RobotConfig, *, fetch: bool) -> StartingWeights | None:
    """None for weights that have yet to be downloaded, unless told to `fetch` them."""
    leaves, loader = leaves_of(config.model), config.weight_loader
    if loader.params_path is None:
        if sum(leaf.size for leaf in leaves) > _FULL_SIZE and not loader.allow_random:
            raise ConfigError(
                f"{config.name} would start from random weights ({count(leaves)}). Pass --weight-loader.params-path "
                f"with a checkpoint, or --weight-loader.allow-random if you mean that."
            )
        return StartingWeights(config, None)
    if loader.params_path.startswith(BUILTIN):
        raise ConfigError(f"Only {WEAK_START} is built in, for GRPO on pi0. Pass another --weight-loader.params-path.")
    if (path := locate(loader, fetch=fetch)) is None:
        return None

    checkpoint = Checkpoint(path)
    folders = [checkpoint.params_folder, checkpoint.folder, path]
    pins.check(folders, loader.sha256, loader.revision, "--weight-loader")
    # Adapters may be new, but only all of an expert's together.
    adapted = {leaf.part for leaf in leaves if leaf.adapter and leaf.name in checkpoint.shapes}
    if misfits := checkpoint.misfits([leaf for leaf in leaves if not leaf.adapter or leaf.part in adapted]):
        raise CheckpointError(
            f"The weights in {checkpoint.params_folder} do not fit the model of {config.name}: {abridged(misfits)}. "
            f"Pass --weight-loader.params-path with weights of this model, or --model flags that match these."
        )
    unused = _unused(checkpoint, leaves)
    if any("lora_" in name for name in unused):
        variants = "*_lora variants to --model.paligemma-variant and --model.action-expert-variant"
        raise CheckpointError(
            f"{checkpoint.params_folder} has LoRA adapters that the model of {config.name} lacks, and dropping them "
            f"would undo that fine-tuning. Pass {'--model.lora-rank' if checkpoint.is_openvla else variants}."
        )
    if unused and checkpoint.is_openvla:
        raise CheckpointError(
            f"{checkpoint.params_folder} has tensors that the model lacks: {abridged(unused)}. Give an OpenVLA-OFT "
            "with one camera, discrete actions, and neither FiLM nor proprioception."
        )
    return StartingWeights(config, checkpoint)


def locate(loader: WeightLoader, *, fetch: bool) -> Path | None:
    """Of a checkpoint in a bucket only the weights are wanted. Its folder in the cache may hold only assets."""
    source = assets.at_revision(loader.params_path or "", loader.revision)
    whole_checkpoint = source.startswith(("gs://", "s3://")) and not source.rstrip("/").endswith("/params")
    if not whole_checkpoint:
        return assets.resolve(source, fetch=fetch)
    try:
        return assets.resolve(source, fetch=fetch, inside="params")
    except assets.AssetError:
        with contextlib.suppress(assets.AssetError):
            return assets.resolve(source, fetch=fetch, inside=torch_tree.FILE)
        raise


def _unused(checkpoint: Checkpoint, leaves: Sequence[Leaf]) -> list[str]:
    return sorted(checkpoint.shapes.keys() - {leaf.name for leaf in leaves})
