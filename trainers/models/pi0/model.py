"""A loaded pi0, pi0.5 or pi0-FAST, with NumPy in and NumPy out on either backend."""

import functools

import attrs
import numpy as np

from robots.errors import DataError, Findings, UserError
from trainers.backends.interface import Network
from trainers.core.batch import Batch, BatchShape
from trainers.core.guidance import Guidance
from trainers.models.interface import PolicySpec
from trainers.models.pi0 import fast_inputs, inputs
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.chunking import Guide


class Model:
    """A loaded pi0 or pi0.5, which takes normalised, padded, tokenised batches. `Policy` takes raw requests."""

    def __init__(
        self, network: Network, architecture: Architecture, action_horizon: int | None, spec: PolicySpec | None = None
    ) -> None:
        self.architecture = architecture
        self.action_horizon = action_horizon
        self.network, self.spec = network, spec

    def loss(self, batch: Batch, *, noise: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The flow-matching loss [B, T] of the batch's actions, at the given `noise` [B, T, A] and `time` [B]."""
        self._check(batch, noise)
        if np.shape(batch.get("actions", ())) != np.shape(noise) or np.shape(time) != (len(noise),):
            raise DataError(f"With noise of shape {np.shape(noise)}, actions must have that shape and time [B].")
        shape = BatchShape.covering(batch, action_horizon=np.shape(noise)[1])
        return self.network.call("loss", inputs.flow_batch(batch, noise, time, shape, self.architecture))

    def sample_actions(
        self,
        batch: Batch,
        *,
        noise: np.ndarray | None = None,
        num_steps: int = 10,
        shape: BatchShape | None = None,
        guidance: Guidance | None = None,
    ) -> np.ndarray:
        """Sample actions [B, T, A] by `num_steps` Euler steps, from `noise` or from a new draw.

        Args:
            shape: The cameras and prompt length to compute. The default is the least that the batch needs.
            guidance: How a `guide` in the batch is followed. None is for a model that was trained with prefixes.
        """
        if num_steps < 1:
            raise UserError(f"num_steps must be at least 1, not {num_steps}.")
        if noise is None:
            if self.action_horizon is None:
                raise UserError("This checkpoint does not record its action horizon. Pass noise of shape [B, T, A].")
            size = (len(batch["state"]), self.action_horizon, self.architecture.action_dim)
            noise = np.random.default_rng().standard_normal(size)
        self._check(batch, noise)
        shape = attrs.evolve(shape or BatchShape.covering(batch, 0), action_horizon=np.shape(noise)[1])
        times, embedded = _times(num_steps, getattr(self.spec, "is_lerobots", False), self.architecture)
        observation = inputs.observe(batch, shape, self.architecture)
        call = functools.partial(self.network.call, time_embeddings=embedded)
        noise = np.asarray(noise, np.float32)
        if (guide := batch.get("guide")) is None:
            return call("sample", observation, noise)
        given = np.asarray(guide["actions"], np.float32)
        if guidance is None:
            return call(
                "continued", observation, noise, given, inputs.clean_steps(guide["delay"], shape, self.architecture)
            )
        weights = guidance.weights(guide["remaining"], guide["delay"], shape.action_horizon)[..., None]
        steps = np.column_stack([times, guidance.gains(times)]).astype(np.float32)
        return call(
            "guided", observation, noise, Guide(given, weights), times_and_gains=steps, jacobian=guidance.jacobian
        )

    def _check(self, batch: Batch, noise: np.ndarray) -> None:
        findings, width = _check_prefix(batch, self.architecture, also={"state"}), self.architecture.action_dim
        size = len(batch["tokenized_prompt"])
        if np.shape(batch["state"]) != (size, width):
            findings.add(f"state must be padded to [B, {width}], not {np.shape(batch['state'])}.")
        if np.shape(noise)[::2] != (size, width) or np.ndim(noise) != 3:
            findings.add(f"noise must have the shape [{size}, T, {width}], not {np.shape(noise)}.")
        findings.raise_if_any()


class FastModel:
    """A loaded pi0-FAST, which takes tokenised batches."""

    def __init__(self, network: Network, architecture: Architecture, spec: PolicySpec | None = None) -> None:
        self.architecture = architecture
        self.network, self.spec = network, spec

    def loss(self, batch: Batch) -> np.ndarray:
        """Each sample's mean cross-entropy [B] over the tokens in its `token_loss_mask`."""
        _check_prefix(batch, self.architecture, also={"token_ar_mask", "token_loss_mask"}).raise_if_any()
        return self.network.call(
            "loss", fast_inputs.token_batch(batch, fast_inputs.covering(batch), self.architecture)
        )[:, 0]

    def sample_tokens(self, batch: Batch, *, max_steps: int = 256, shape: BatchShape | None = None) -> np.ndarray:
        """The likeliest tokens [B, max_steps] after each prompt, and 0 once every row has written an end token."""
        if max_steps < 1:
            raise UserError(f"max_steps must be at least 1, not {max_steps}.")
        _check_prefix(batch, self.architecture, also=set()).raise_if_any()
        shape = shape or fast_inputs.covering(batch)
        return self.network.call("generate", fast_inputs.decoding(batch, shape, self.architecture, max_steps))


@functools.lru_cache(16)
def _times(num_steps: int, exact: bool, architecture: Architecture) -> tuple[np.ndarray, np.ndarray]:
    times = inputs.sampler_times(num_steps, exact=exact)
    return times, inputs.embed_time(times, architecture)


def _check_prefix(batch: Batch, architecture: Architecture, *, also: set[str]) -> Findings:
    """Check a batch's pictures and prompt for what a backend would misread, or report in its own terms."""
    if missing := {"image", "tokenized_prompt", "tokenized_prompt_mask", *also} - batch.keys():
        raise DataError(f"The batch lacks {', '.join(sorted(missing))}.")
    findings, tokens = Findings(DataError), np.asarray(batch["tokenized_prompt"])
    pictures = (len(tokens), architecture.image_size, architecture.image_size, 3)
    for camera, image in batch["image"].items():
        if np.shape(image) != pictures or np.asarray(image).dtype != np.uint8:
            findings.add(f"image[{camera!r}] must be uint8 of shape {pictures}.")
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < architecture.vocab_size:
        findings.add(f"tokenized_prompt has ids outside the model's vocabulary of {architecture.vocab_size}.")
    return findings
