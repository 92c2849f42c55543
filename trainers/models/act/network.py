"""ACT's arithmetic, written once. A backend supplies the few operations that arrays do not have as methods."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from registry.schema import ACTConfig
from trainers.core.batch import Array, Batch
from trainers.models.act.table import BACKBONE, BLOCKS, STAGES

EPSILON = 1e-5
PIXEL_MEAN, PIXEL_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_STRIDE = 32


class Architecture(NamedTuple):
    """ACT's sizes, and the height and width of each camera by slot."""

    model: ACTConfig
    cameras: tuple[tuple[str, tuple[int, int]], ...]

    def constants(self) -> dict[str, np.ndarray]:
        """The arrays that ACT reads besides its weights. Every camera counts its positions alike."""
        width = self.model.width
        grids = [_grid(size, width) for _, size in self.cameras]
        arrays = {
            "pixel_mean": 255 * PIXEL_MEAN,
            "pixel_deviation": 255 * PIXEL_DEVIATION,
            "step_positions": sinusoids(np.arange(self.model.action_horizon + 2), width),
            "picture_positions": np.concatenate([np.zeros((0, width)), *grids]),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}


@attrs.define
class Network(abc.ABC):
    """One pass through ACT.

    Attributes:
        arrays: The leaves and the constants, by name.
        dropout: The backend's description of what this pass drops.
    """

    architecture: Architecture
    arrays: Mapping[str, Array]
    dropout: Any

    def loss(self, batch: Batch) -> Array:
        """Each row's L1 error and weighted KL divergence. As in the paper, a masked step counts as no error."""
        mean, log_variance = self._encoded_actions(batch)
        predicted = self._actions(batch, mean + math.e ** (log_variance / 2) * batch["noise"])
        error = (abs(predicted - batch["actions"]) * batch["action_mask"]).mean((1, 2))
        divergence = (mean**2 + math.e**log_variance - log_variance - 1).sum(1) / 2
        return error + self.architecture.model.kl_weight * divergence

    def predict(self, batch: Batch) -> Array:
        """The actions for the mean of the latent's prior."""
        return self._actions(batch, self.full((len(batch["state"]), self.architecture.model.latent), 0.0))

    def _encoded_actions(self, batch: Batch) -> tuple[Array, Array]:
        """The mean and the logarithm of the variance of each row's latent."""
        model, rows = self.architecture.model, len(batch["state"])
        tokens = [
            self.full((rows, 1, 1), 0.0) + self.arrays["vae_encoder_cls_embed.weight"],
            self._linear("vae_encoder_robot_state_input_proj", batch["state"][:, None]),
            self._linear("vae_encoder_action_input_proj", batch["actions"]),
        ]
        seen = self.joined([self.full((rows, 2), True), batch["action_mask"][:, :, 0]], 1)
        x = self._encode("vae_encoder", model.vae_layers, self.joined(tokens, 1), self.arrays["step_positions"], seen)
        moments = self._linear("vae_encoder_latent_output_proj", x[:, 0], exact=True)
        return moments[:, : model.latent], moments[:, model.latent :]

    def _actions(self, batch: Batch, latent: Array) -> Array:
        model, rows = self.architecture.model, len(latent)
        tokens = [
            self._linear("encoder_latent_input_proj", latent[:, None]),
            self._linear("encoder_robot_state_input_proj", batch["state"][:, None], exact=True),
        ]
        masks = [self.full((rows, 2), True)]
        for slot, _ in self.architecture.cameras:
            features = self._backbone(batch["image"][slot])
            tokens.append(self._linear("encoder_img_feat_input_proj", features.reshape(rows, -1, features.shape[-1])))
            masks.append(self.full(tokens[-1].shape[:2], True) & batch["image_mask"][slot][:, None])
        positions = self.joined(
            [self.arrays["encoder_1d_feature_pos_embed.weight"], self.arrays["picture_positions"]], 0
        )
        seen, steps = self.joined(masks, 1), self.arrays["decoder_pos_embed.weight"]
        memory = self._encode("encoder", model.encoder_layers, self.joined(tokens, 1), positions, seen)

        x = self.full((rows, *steps.shape), 0.0)
        for name in (f"decoder.layers.{number}" for number in range(model.decoder_layers)):
            x = self._add(f"{name}.norm1", x, self._attend(f"{name}.self_attn", x + steps, x + steps, x, None))
            read = self._attend(f"{name}.multihead_attn", x + steps, memory + positions, memory, seen)
            x = self._add(f"{name}.norm2", x, read)
            x = self._add(f"{name}.norm3", x, self._feed_forward(name, x))
        return self._linear("action_head", self.layer_norm(x, *self._pair("decoder.norm")), exact=True)

    def _backbone(self, pictures: Array) -> Array:
        x = (pictures - self.arrays["pixel_mean"]) / self.arrays["pixel_deviation"]
        x = self.max_pool(self.relu(self._convolve("conv1", "bn1", x, 2)))
        for stage in STAGES:
            for block in BLOCKS:
                name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
                y = self.relu(self._convolve(f"{name}.conv1", f"{name}.bn1", x, stride))
                if stride > 1:  # by slicing, as Torch on a CPU can crash in a narrow 1 x 1 convolution with a stride
                    x = self._convolve(f"{name}.downsample.0", f"{name}.downsample.1", x[:, ::2, ::2], 1)
                x = self.relu(x + self._convolve(f"{name}.conv2", f"{name}.bn2", y, 1))
        return x

    def _convolve(self, name: str, norm: str, x: Array, stride: int) -> Array:
        """A convolution and its frozen BatchNorm, which is folded into the kernel to save a pass over the pictures."""
        (weight, bias), prefix = self._pair(BACKBONE + norm), f"{BACKBONE}{norm}.running_"
        scale = weight * (self.arrays[f"{prefix}var"] + EPSILON) ** -0.5
        kernel = self.arrays[f"{BACKBONE}{name}.weight"] * scale[:, None, None, None]
        return self.convolution(x, kernel, bias - scale * self.arrays[f"{prefix}mean"], stride)

    def _encode(self, stack: str, layers: int, x: Array, positions: Array, seen: Array) -> Array:
        for name in (f"{stack}.layers.{number}" for number in range(layers)):
            x = self._add(f"{name}.norm1", x, self._attend(f"{name}.self_attn", x + positions, x + positions, x, seen))
            x = self._add(f"{name}.norm2", x, self._feed_forward(name, x))
        return x

    def _attend(self, name: str, query: Array, key: Array, value: Array, seen: Array | None) -> Array:
        model = self.architecture.model
        weights = self.arrays[f"{name}.in_proj_weight"].reshape(3, model.width, model.width)
        biases = self.arrays[f"{name}.in_proj_bias"].reshape(3, model.width)
        query, key, value = (
            self.linear(x, weights[part], biases[part], False).reshape(*x.shape[:2], model.heads, -1).swapaxes(1, 2)
            for part, x in enumerate((query, key, value))
        )
        heads = self.attention(query, key, value, None if seen is None else seen[:, None, None])
        return self._linear(f"{name}.out_proj", heads.swapaxes(1, 2).reshape(len(heads), -1, model.width))

    def _feed_forward(self, name: str, x: Array) -> Array:
        return self._linear(f"{name}.linear2", self.dropped(self.relu(self._linear(f"{name}.linear1", x))))

    def _add(self, norm: str, x: Array, change: Array) -> Array:
        return self.layer_norm(x + self.dropped(change), *self._pair(norm))

    def _linear(self, name: str, x: Array, *, exact: bool = False) -> Array:
        weight, bias = self._pair(name)
        return self.linear(x, weight.reshape(len(weight), -1), bias, exact)

    def _pair(self, name: str) -> tuple[Array, Array]:
        return self.arrays[f"{name}.weight"], self.arrays[f"{name}.bias"]

    @abc.abstractmethod
    def linear(self, x: Array, weight: Array, bias: Array, exact: bool) -> Array:
        """`x @ weight.T + bias`. An `exact` one is float32, as bfloat16 would round a joint by up to 0.4%."""

    @abc.abstractmethod
    def convolution(self, x: Array, kernel: Array, bias: Array, stride: int) -> Array:
        """Convolve [rows, height, width, channels] with [outputs, inputs, size, size], padded by half of that size."""

    @abc.abstractmethod
    def max_pool(self, x: Array) -> Array:
        """The largest of each 3 x 3 window, at a stride of 2 and padded by 1."""

    @abc.abstractmethod
    def attention(self, query: Array, key: Array, value: Array, seen: Array | None) -> Array:
        """Attention of [rows, heads, tokens, size] over the keys that are `seen`, with dropout on its shares."""

    @abc.abstractmethod
    def layer_norm(self, x: Array, weight: Array, bias: Array) -> Array:
        """Normalise the last axis, in float32."""

    @abc.abstractmethod
    def dropped(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def relu(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def joined(self, parts: Sequence[Array], axis: int) -> Array: ...

    @abc.abstractmethod
    def full(self, shape: tuple[int, ...], value: float) -> Array: ...


def sinusoids(positions: np.ndarray, width: int) -> np.ndarray:
    angles = positions[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(positions), width)


def _grid(size: tuple[int, int], width: int) -> np.ndarray:
    """The position of each token of a picture: half of the channels tell its row, and half its column."""
    rows, columns = (math.ceil(side / _STRIDE) for side in size)
    y, x = (sinusoids(2 * np.pi * np.arange(1, count + 1) / (count + 1e-6), width // 2) for count in (rows, columns))
    return np.hstack([y.repeat(columns, axis=0), np.tile(x, (rows, 1))])
