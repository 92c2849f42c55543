"""Opening a checkpoint of OpenVLA-OFT, ours or a published one, for inference."""

import attrs

from registry.schema import OpenVLAOFTConfig
from registry.schema.sizes import OPENVLA_SIZES
from robots.errors import UserError, abridged
from trainers.algorithms.robot_grpo import backend as backends
from trainers.backends import interface as any_backend
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.models.openvla.architecture import EMBEDDING, OpenVLABlueprint, leaf_table
from trainers.models.openvla.files import read_constants
from trainers.models.openvla.model import OpenVLAModel


def openvla_of(checkpoint: Checkpoint, entry: OpenVLAOFTConfig | None = None) -> OpenVLAOFTConfig:
    """The `entry`, with the size and the adapters that the checkpoint has. Every tensor must fit, and have a use."""
    own = checkpoint.config.model if checkpoint.config else None
    if not isinstance(own, OpenVLAOFTConfig):
        width = checkpoint.shapes.get(EMBEDDING, (0,))[-1]
        own = OpenVLAOFTConfig(
            variant=min(OPENVLA_SIZES, key=lambda name: abs(OPENVLA_SIZES[name].llama.width - width))
        )
    leaves = leaf_table(own)
    unused = sorted(checkpoint.shapes.keys() - {leaf.name for leaf in leaves})
    if misfits := checkpoint.misfits(leaves) + [f"{name} has no place in it" for name in unused]:
        raise CheckpointError(f"{checkpoint.folder} is not a whole OpenVLA-OFT as RLinf runs it: {abridged(misfits)}.")
    return attrs.evolve(entry or own, variant=own.variant, lora_rank=own.lora_rank, lora_alpha=own.lora_alpha)


def load_openvla(checkpoint: Checkpoint, model: OpenVLAOFTConfig, backend: str | None) -> OpenVLAModel:
    if backend not in (None, "torch"):
        raise UserError("OpenVLA-OFT runs on Torch only. Pass --backend torch.")
    any_backend.require("torch")
    blueprint = OpenVLABlueprint(model=model, constants=read_constants(checkpoint.model_files), served=True)
    return OpenVLAModel(backends.load().network(blueprint, checkpoint.weights), blueprint)
