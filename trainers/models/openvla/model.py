"""OpenVLA-OFT with NumPy in and out: its inputs, and its actions from its logits."""

import math
from typing import NamedTuple

import numpy as np

from robots.errors import DataError
from robots.spec import SLOTS
from trainers.backends.interface import Network
from trainers.core.batch import Array, Batch, BatchShape
from trainers.models.interface import PolicySpec
from trainers.models.openvla.architecture import ACTION_TOKENS, Architecture


class Scene(NamedTuple):
    """The picture and the prompt that the model sees.

    A prompt's first token stays in front, and its padding comes next.
    """

    image: Array  # uint8 [B, height, width, 3]
    tokens: Array  # int32 [B, L]
    valid: Array  # bool [B, L]


class Choices(NamedTuple):
    """A scene, and which of the action tokens were drawn for the actions that were carried out."""

    scene: Scene
    chosen: Array  # int64 [B, C, A]


class OpenVLAModel:
    """A loaded OpenVLA-OFT, which takes tokenised batches. `Policy` takes raw requests."""

    def __init__(self, network: Network, blueprint: Architecture, spec: PolicySpec | None = None) -> None:
        self.blueprint, self.network, self.spec = blueprint, network, spec

    def logits(self, batch: Batch) -> np.ndarray:
        """The logits of the action tokens before the temperature, as float32 [B, T, A, 256]."""
        return self.network.call("action_logits", self.scene(batch, None))

    def sample_actions(
        self, batch: Batch, *, noise: np.ndarray | None = None, shape: BatchShape | None = None
    ) -> np.ndarray:
        """Normalised actions [B, T, A]. Each token is drawn by one standard normal number of `noise`, or a new one."""
        return actions_of(self.choose(batch, noise, shape)[0].chosen)

    def choose(self, batch: Batch, noise: np.ndarray | None, shape: BatchShape | None) -> tuple[Choices, np.ndarray]:
        """Draw the action tokens, and return them with the log-probability of each."""
        scene = self.scene(batch, shape)
        return self.draw(scene, self.network.call("action_logits", scene), noise)

    def draw(self, scene: Scene, logits: np.ndarray, noise: np.ndarray | None) -> tuple[Choices, np.ndarray]:
        """`choose`, for a scene whose logits are known."""
        logits, temperature = logits.astype(np.float64), self.blueprint.model.temperature
        if not np.isfinite(logits).all():
            raise DataError("The model's logits are not finite. Check the checkpoint.")
        if not temperature:
            return Choices(scene, logits.argmax(axis=-1)), np.zeros(logits.shape[:-1], np.float32)
        noise = np.random.default_rng().standard_normal(logits.shape[:-1]) if noise is None else noise
        if np.shape(noise) != logits.shape[:-1]:
            raise DataError(f"noise must have the shape {list(logits.shape[:-1])}, not {np.shape(noise)}.")
        log_probs = logits / temperature - np.logaddexp.reduce(logits / temperature, axis=-1, keepdims=True)
        uniform = (1 + np.vectorize(math.erf)(noise / math.sqrt(2))) / 2
        chosen = (np.exp(log_probs).cumsum(axis=-1)[..., :-1] < uniform[..., None]).sum(axis=-1)
        return Choices(scene, chosen), np.take_along_axis(log_probs, chosen[..., None], -1)[..., 0].astype(np.float32)

    def scene(self, batch: Batch, shape: BatchShape | None) -> Scene:
        """The batch as a `Scene`. Padding is hidden and has no position, so leaving most of it out changes nothing."""
        tokens, valid = np.asarray(batch["tokenized_prompt"]), np.asarray(batch["tokenized_prompt_mask"], bool)
        length = (shape or BatchShape.covering(batch, 0)).prompt_length
        scene = Scene(
            np.asarray(batch["image"][SLOTS[0]]),
            np.zeros((len(tokens), length), np.int32),
            np.zeros((len(tokens), length), bool),
        )
        for row, ids in enumerate(map(np.extract, valid, tokens)):
            places = np.r_[0, length - len(ids) + 1 : length]
            scene.tokens[row, places], scene.valid[row, places] = ids, True
        return scene


def actions_of(chosen: np.ndarray) -> np.ndarray:
    """The actions that tokens stand for: the centres of 255 even bins on [-1, 1], counted from the top.

    The first two tokens share a bin.
    """
    bins = np.minimum(ACTION_TOKENS - 1 - chosen, ACTION_TOKENS - 2)
    return (2 * bins + 1) / (ACTION_TOKENS - 1) - 1
