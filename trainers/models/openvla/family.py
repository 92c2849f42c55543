"""The family of OpenVLA-OFT: its model from a config and from a checkpoint, and its layout on the Hub."""

from collections.abc import Collection
from typing import Any

import attrs

from registry.schema import OpenVLAOFTConfig, RobotGRPO, TrainConfig
from registry.schema.models.sizes import OPENVLA_SIZES
from robots.errors import abridged
from robots.spec import SLOTS
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.core.batch import BatchShape, padded_length
from trainers.models.layouts import Export, Layout, Wishes
from trainers.models.openvla import files
from trainers.models.openvla.architecture import EMBEDDING, leaf_table, without_value_head
from trainers.models.openvla.spec import OpenVLASpec
from trainers.models.plain_weights import PlainWeights
from trainers.models.prompted import PromptedFamily, stored_shape


class AsPublished(Layout):
    """The published layout: transformers' safetensors, with the small files beside them."""

    def recognises(self, names: Collection[str]) -> bool:
        return any(name.startswith("vision_backbone.") for name in names)

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        model, small = _sized_like(checkpoint, None), files.small_files(checkpoint.model_files)
        if wishes.stats_file:
            small[files.STATISTICS] = wishes.stats_file.read_bytes()
        if tokenizer := checkpoint.tokenizer and checkpoint.tokenizer.model:
            small["tokenizer.model"] = tokenizer
        return Export(
            PlainWeights.of_transformers(checkpoint, leaf_table(model), model.lora_scale, wishes.dtype), small
        )


class OpenVLA(PromptedFamily):
    """OpenVLA-OFT as RLinf runs it."""

    title = "OpenVLA-OFT"
    layouts = {"hf": AsPublished()}  # noqa: RUF012

    def outline(self, config: Any) -> OpenVLASpec:
        shape = BatchShape(SLOTS[:1], padded_length(config.model.max_token_len), config.model.action_horizon)
        return OpenVLASpec(config=config, shape=shape)

    def restore(self, checkpoint: Checkpoint, config: Any) -> OpenVLASpec:
        model = _sized_like(checkpoint, config and config.model)
        config = config or TrainConfig(name="checkpoint", model=model, algorithm=RobotGRPO())
        shape = stored_shape(checkpoint, SLOTS[:1], model.action_horizon)
        return OpenVLASpec(config=attrs.evolve(config, model=model), shape=shape).described_by(checkpoint)


def _sized_like(checkpoint: Checkpoint, entry: OpenVLAOFTConfig | None) -> OpenVLAOFTConfig:
    """The `entry`, with the size and the adapters that the checkpoint has. Every tensor must fit, and have a use."""
    own = checkpoint.config.model if checkpoint.config else None
    if not isinstance(own, OpenVLAOFTConfig):
        width = checkpoint.shapes.get(EMBEDDING, (0,))[-1]
        own = OpenVLAOFTConfig(
            variant=min(OPENVLA_SIZES, key=lambda name: abs(OPENVLA_SIZES[name].llama.width - width))
        )
    leaves = leaf_table(own)
    unused = without_value_head(sorted(checkpoint.shapes.keys() - {leaf.name for leaf in leaves}))
    if misfits := checkpoint.misfits(leaves) + [f"{name} has no place in it" for name in unused]:
        raise CheckpointError(f"{checkpoint.folder} is not a whole OpenVLA-OFT as RLinf runs it: {abridged(misfits)}.")
    return attrs.evolve(entry or own, variant=own.variant, lora_rank=own.lora_rank, lora_alpha=own.lora_alpha)
