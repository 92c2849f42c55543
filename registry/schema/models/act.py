"""ACT, the action chunking transformer."""

from typing import Self

import attrs

from registry.schema.fields import (
    FRACTION,
    NOT_EMPTY,
    NOT_NEGATIVE,
    POSITIVE,
    FieldError,
    at_most,
    operational,
    setting,
)
from registry.schema.kinds import kind
from registry.schema.models.interface import HORIZON, CompileMode, PolicyConfig

RESNET = "hf://timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807/model.safetensors"


@kind("act")
class ACTConfig(PolicyConfig):
    """ACT: a ResNet-18 and a small transformer, trained as a conditional VAE. It reads no prompt."""

    implementation = "trainers.models.act.family:ACT"
    offers = ("act", "imitate")

    action_horizon: int = setting(100, *HORIZON)
    backbone: str | None = setting(
        RESNET, "The ResNet's starting weights, as safetensors with torchvision's names. None draws them.", NOT_EMPTY
    )
    backbone_width: int = setting(64, "Channels of the ResNet's first stage.", POSITIVE, at_most(1024))
    image_size: int | None = setting(
        None, "Side of the square to which pictures are resized. None keeps their size.", POSITIVE, at_most(4096)
    )
    width: int = setting(512, "Width of the transformers.", POSITIVE, at_most(16_384))
    heads: int = setting(8, "Attention heads.", POSITIVE)
    feedforward: int = setting(3200, "Width inside each layer's feed-forward.", POSITIVE, at_most(65_536))
    encoder_layers: int = setting(4, "Layers over the pictures and the state.", POSITIVE, at_most(100))
    decoder_layers: int = setting(1, "Layers that write the actions.", POSITIVE, at_most(100))
    vae_layers: int = setting(4, "Layers that encode the recorded actions in training.", POSITIVE, at_most(100))
    latent: int = setting(32, "Numbers into which the recorded actions are encoded.", POSITIVE, at_most(16_384))
    kl_weight: float = setting(10.0, "Weight of the latent's KL divergence beside the L1 loss.", NOT_NEGATIVE)
    dropout: float = setting(0.1, "Share of the activations that is dropped in training.", FRACTION)
    min_deviation: float = setting(0.01, "z_score divides a joint by at least this much.", NOT_NEGATIVE)
    pytorch_compile_mode: CompileMode | None = operational(
        "default", "How Torch compiles the model on a GPU. None runs it uncompiled."
    )

    @property
    def title(self) -> str:
        return "ACT"

    def tiny(self) -> Self:
        narrow = attrs.evolve(self, backbone=None, backbone_width=4, width=32, heads=2, feedforward=64, latent=4)
        return attrs.evolve(narrow, encoder_layers=1, vae_layers=1, dtype="float32", pytorch_compile_mode=None)

    def __attrs_post_init__(self) -> None:
        if self.width % self.heads or self.width % 4:
            raise FieldError("width", f"must be a multiple of 4 and of heads={self.heads}, not {self.width}.")
