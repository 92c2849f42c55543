"""ACT's leaves. They have LeRobot's names and Torch's layouts on both backends, and the original's initialisation."""

import math
from collections.abc import Iterator

from registry.schema import ACTConfig
from trainers.core.leaves import Init, Leaf
from trainers.data.interface import DataSpec

BACKBONE = "backbone."
STAGES, BLOCKS = (1, 2, 3, 4), (0, 1)

_ZERO, _ONE = Init("constant", 0.0), Init("constant", 1.0)


def leaf_table(model: ACTConfig, data: DataSpec) -> list[Leaf]:
    width = model.width
    projections = {
        "vae_encoder_robot_state_input_proj": (width, data.state_width),
        "vae_encoder_action_input_proj": (width, data.action_width),
        "vae_encoder_latent_output_proj": (2 * model.latent, width),
        "encoder_latent_input_proj": (width, model.latent),
        "encoder_robot_state_input_proj": (width, data.state_width),
        "encoder_img_feat_input_proj": (width, 8 * model.backbone_width, 1, 1),
        "action_head": (data.action_width, width),
    }
    embeddings = {
        "vae_encoder_cls_embed": 1,
        "encoder_1d_feature_pos_embed": 2,
        "decoder_pos_embed": model.action_horizon,
    }
    depths = {"vae_encoder": model.vae_layers, "encoder": model.encoder_layers, "decoder": model.decoder_layers}
    return [
        *backbone_leaves(model),
        *(leaf for name, shape in projections.items() for leaf in _linear(name, shape)),
        *(_leaf(f"{name}.weight", (rows, width), Init("normal", 1.0)) for name, rows in embeddings.items()),
        *(leaf for stack, depth in depths.items() for number in range(depth) for leaf in _layer(model, stack, number)),
        *_norm("decoder.norm", width),
    ]


def backbone_leaves(model: ACTConfig) -> Iterator[Leaf]:
    inputs = model.backbone_width
    yield from _convolution("conv1", "bn1", (inputs, 3, 7, 7))
    for stage in STAGES:
        for block in BLOCKS:
            name, outputs = f"layer{stage}.{block}", model.backbone_width * 2 ** (stage - 1)
            yield from _convolution(f"{name}.conv1", f"{name}.bn1", (outputs, inputs, 3, 3))
            yield from _convolution(f"{name}.conv2", f"{name}.bn2", (outputs, outputs, 3, 3))
            if inputs != outputs:
                yield from _convolution(f"{name}.downsample.0", f"{name}.downsample.1", (outputs, inputs, 1, 1))
            inputs = outputs


def _convolution(name: str, norm: str, shape: tuple[int, int, int, int]) -> Iterator[Leaf]:
    """A convolution of the backbone, with the frozen BatchNorm that follows it."""
    yield _leaf(f"{BACKBONE}{name}.weight", shape, Init("normal", math.sqrt(2 / (shape[0] * shape[2] * shape[3]))))
    for part, init in {"weight": _ONE, "bias": _ZERO, "running_mean": _ZERO, "running_var": _ONE}.items():
        yield Leaf(name=f"{BACKBONE}{norm}.{part}", slice_shape=shape[:1], init=init, trained=False, dtype="float32")


def _layer(model: ACTConfig, stack: str, number: int) -> Iterator[Leaf]:
    name, width, xavier = f"{stack}.layers.{number}", model.width, stack != "vae_encoder"
    attentions = ("self_attn", "multihead_attn") if stack == "decoder" else ("self_attn",)
    for attention in attentions:
        yield _matrix(f"{name}.{attention}.in_proj_weight", (3 * width, width), xavier=True)
        yield _leaf(f"{name}.{attention}.in_proj_bias", (3 * width,), _ZERO)
        yield _matrix(f"{name}.{attention}.out_proj.weight", (width, width), xavier=xavier)
        yield _leaf(f"{name}.{attention}.out_proj.bias", (width,), _ZERO)
    yield from _linear(f"{name}.linear1", (model.feedforward, width), xavier=xavier)
    yield from _linear(f"{name}.linear2", (width, model.feedforward), xavier=xavier)
    for norm in range(1, len(attentions) + 2):
        yield from _norm(f"{name}.norm{norm}", width)


def _linear(name: str, shape: tuple[int, ...], *, xavier: bool = False) -> Iterator[Leaf]:
    yield _matrix(f"{name}.weight", shape, xavier=xavier)
    yield _leaf(f"{name}.bias", shape[:1], Init("uniform", shape[1] ** -0.5))


def _matrix(name: str, shape: tuple[int, ...], *, xavier: bool) -> Leaf:
    return _leaf(name, shape, Init("uniform", math.sqrt(6 / sum(shape)) if xavier else shape[1] ** -0.5))


def _norm(name: str, width: int) -> Iterator[Leaf]:
    yield _leaf(f"{name}.weight", (width,), _ONE)
    yield _leaf(f"{name}.bias", (width,), _ZERO)


def _leaf(name: str, shape: tuple[int, ...], init: Init) -> Leaf:
    return Leaf(name=name, slice_shape=shape, init=init)
