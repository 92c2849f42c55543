"""ACT in LeRobot's layout."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

import registry
from registry.schema import ACTConfig, TrainConfig
from robots.errors import UserError, abridged
from robots.transforms import Normalize
from trainers.checkpoint.folder import ORIGIN, TENSORS, Checkpoint
from trainers.checkpoint.plain_tree import PlainTree
from trainers.checkpoint.tensor_file import Stored, write_tensors
from trainers.models.act.network import PIXEL_DEVIATION, PIXEL_MEAN, sinusoids
from trainers.models.act.spec import ACTSpec
from trainers.models.layouts import Export, Layout, Wishes
from trainers.models.lerobot import reading, writing
from trainers.models.plain_weights import PlainWeights

_POSITIONS = "vae_encoder_pos_enc"
_PIXELS = reading.Scale(PIXEL_MEAN, PIXEL_DEVIATION)
_FIELDS = {
    "chunk_size": "action_horizon",
    "dim_model": "width",
    "n_heads": "heads",
    "dim_feedforward": "feedforward",
    "n_encoder_layers": "encoder_layers",
    "n_decoder_layers": "decoder_layers",
    "n_vae_encoder_layers": "vae_layers",
    "latent_dim": "latent",
    "kl_weight": "kl_weight",
    "dropout": "dropout",
}
_FIXED = {
    "n_obs_steps": 1,
    "vision_backbone": "resnet18",
    "replace_final_stride_with_dilation": False,
    "pre_norm": False,
    "feedforward_activation": "relu",
    "use_vae": True,
}


class AsLeRobot(Layout):
    """The layout of LeRobot's `ACTPolicy`, whose tensors are our leaves behind `model.`."""

    def recognises(self, names: Collection[str]) -> bool:
        return any(name.endswith("encoder_latent_input_proj.weight") for name in names)

    def read(self, folder: Path) -> PlainTree:
        return PlainTree(folder, prefix="model.", ignored=_POSITIONS)

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        spec = ACTSpec.of(checkpoint, entry_in(checkpoint))
        model, data, stats = spec.config.model, spec.config.data, spec.statistics_in(checkpoint, wishes.stats_file)
        own = {
            "resized pictures": model.image_size,
            "a ResNet of another width": model.backbone_width != ACTConfig().backbone_width,
        }
        writing.check_carries(checkpoint.folder, data, list(spec.data.cameras), own)
        normalize = Normalize(spec.floored(stats.values), quantiles=model.uses_quantiles)
        settings = {"type": "act", "pretrained_backbone_weights": None, "n_action_steps": model.action_horizon}
        settings |= {theirs: getattr(model, ours) for theirs, ours in _FIELDS.items()}
        files = writing.files(settings, data, spec.data.cameras, normalize, pixels=_PIXELS)
        if checkpoint.origin:  # so that trainbook opens the copy as it does the original
            files |= spec.attachments | spec.statistics_files(stats) | {ORIGIN: json.dumps(checkpoint.origin).encode()}
        return Export(PlainWeights(checkpoint, spec.leaves, {}, wishes.dtype), files)

    def write(self, folder: Path, weights: PlainWeights) -> None:
        arrays = {leaf.name: next(weights.slices(leaf)) for leaf in weights.leaves}
        steps, width = arrays["decoder_pos_embed.weight"].shape
        arrays[_POSITIONS] = sinusoids(np.arange(steps + 2), width)[None].astype(np.float32)
        tensors = {f"model.{name}": Stored(array.shape, array.dtype) for name, array in arrays.items()}
        values = ((f"model.{name}", 0, array) for name, array in arrays.items())
        write_tensors(folder / TENSORS, tensors, values, {"format": "pt"})


def entry_in(checkpoint: Checkpoint) -> TrainConfig:
    """The config that an ACT was trained with: by trainbook, or else by LeRobot."""
    if checkpoint.origin:
        return registry.from_dict(checkpoint.origin["config"])
    folder = reading.Folder.read(checkpoint.folder)
    unlike = folder.unlike(_FIXED)
    if not all(np.allclose(folder.scales[key], _PIXELS, atol=1e-6) for key, _ in folder.cameras.values()):
        unlike.append("pictures that are not normalised by ImageNet's statistics")
    if unlike:
        raise UserError(f"{folder.path} has {abridged(unlike)}, which trainbook's ACT lacks. Serve it with LeRobot.")
    sizes: dict[str, Any] = {
        f"model.{ours}": folder.settings[theirs] for theirs, ours in _FIELDS.items() if theirs in folder.settings
    }
    model = ACTConfig(dtype="float32", min_deviation=0.0)
    return registry.with_values(TrainConfig(name="lerobot_act", model=model, data=folder.data()), sizes)
