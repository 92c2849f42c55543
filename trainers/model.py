"""A loaded model, with NumPy in and NumPy out on either backend."""

import attrs
import numpy as np

from registry.schema import for_robots
from registry.schema.model import Precision
from registry.schema.sizes import GemmaSize
from robots.errors import DataError, Findings, UserError, abridged
from robots.files import read_json
from trainers import backend as backends
from trainers.backend import Blueprint, Network
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.checkpoint.store import CheckpointError
from trainers.pi0 import inputs
from trainers.pi0.architecture import Architecture
from trainers.pi0.inputs import Batch, BatchShape
from trainers.pi0.table import leaf_table


class Model:
    """pi0 or pi0.5 at the level of normalised, padded, tokenised batches. `Policy` takes raw requests."""

    def __init__(self, network: Network, architecture: Architecture, action_horizon: int | None) -> None:
        self.architecture = architecture
        self.action_horizon = action_horizon
        self._network = network

    def loss(self, batch: Batch, *, noise: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The flow-matching loss [B, T] of the batch's actions, at the given `noise` [B, T, A] and `time` [B]."""
        shape = self._shape_of(batch, noise)
        if np.shape(batch.get("actions", ())) != np.shape(noise) or np.shape(time) != (len(noise),):
            raise DataError(f"With noise of shape {np.shape(noise)}, actions must have that shape and time [B].")
        return self._network.loss(inputs.flow_batch(batch, noise, time, shape, self.architecture))

    def sample_actions(self, batch: Batch, *, noise: np.ndarray | None = None, num_steps: int = 10) -> np.ndarray:
        """Actions [B, T, A], by `num_steps` Euler steps from `noise`, or from a new draw."""
        if num_steps < 1:
            raise UserError(f"num_steps must be at least 1, not {num_steps}.")
        if noise is None:
            if self.action_horizon is None:
                raise UserError("This checkpoint does not record its action horizon. Pass noise of shape [B, T, A].")
            size = (len(batch["state"]), self.action_horizon, self.architecture.action_dim)
            noise = np.random.default_rng().standard_normal(size)
        observation = inputs.observe(batch, self._shape_of(batch, noise), self.architecture)
        times = inputs.embed_time(inputs.sampler_times(num_steps), self.architecture.expert.width)
        return self._network.sample(observation, np.asarray(noise, np.float32), times)

    def _shape_of(self, batch: Batch, noise: np.ndarray) -> BatchShape:
        """Check what a backend would misread, or report in its own terms."""
        if missing := {"image", "state", "tokenized_prompt", "tokenized_prompt_mask"} - batch.keys():
            raise DataError(f"The batch lacks {', '.join(sorted(missing))}.")
        findings, architecture = Findings(DataError), self.architecture
        size, side, tokens = len(batch["state"]), architecture.image_size, np.asarray(batch["tokenized_prompt"])
        for camera, image in batch["image"].items():
            if np.shape(image) != (size, side, side, 3) or np.asarray(image).dtype != np.uint8:
                findings.add(f"image[{camera!r}] must be uint8 of shape {(size, side, side, 3)}.")
        if np.shape(batch["state"]) != (size, architecture.action_dim):
            findings.add(f"state must be padded to [B, {architecture.action_dim}], not {np.shape(batch['state'])}.")
        if np.shape(noise)[::2] != (size, architecture.action_dim) or np.ndim(noise) != 3:
            findings.add(f"noise must have the shape [{size}, T, {architecture.action_dim}], not {np.shape(noise)}.")
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < architecture.vocab_size:
            findings.add(f"tokenized_prompt has ids outside the model's vocabulary of {architecture.vocab_size}.")
        findings.raise_if_any()
        return BatchShape.covering(batch, action_horizon=np.shape(noise)[1])


def load_model(path: PathLike, backend: str | None = None, dtype: Precision | None = None) -> Model:
    """Open the served weights of a checkpoint in any layout.

    Args:
        backend: "jax" or "torch". The default is the first of these that is installed.
        dtype: "bfloat16" or "float32". The default is the type in which it was trained.
    """
    checkpoint = Checkpoint(path)
    architecture, horizon = architecture_of(checkpoint)
    config = checkpoint.config
    dtype = dtype or (config.model.dtype if config else "bfloat16")
    if dtype not in ("bfloat16", "float32"):
        raise UserError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}.")

    # Frozen parts are held in `dtype`, which halves the memory of a bfloat16 model.
    blueprint = Blueprint(architecture=architecture, dtype=dtype, freeze=("vision", "language_model", "action_expert"))
    framework = backends.load(backend or ("jax" if backends.is_installed("jax") else "torch"))
    return Model(framework.network(blueprint, checkpoint.weights), architecture, horizon)


def architecture_of(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """The sizes of a checkpoint that is a whole model, and its action horizon if it tells that."""
    horizon: int | None
    if checkpoint.config:
        model = for_robots(checkpoint.config).model
        architecture, horizon = Architecture.from_config(model), model.action_horizon
    else:
        architecture, horizon = _sizes_without_config(checkpoint)
    if misfits := checkpoint.misfits(leaf_table(architecture)):
        raise CheckpointError(f"{checkpoint.folder} is not a whole pi0 or pi0.5 model: {abridged(misfits)}.")
    return architecture, horizon


def _sizes_without_config(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """Shapes tell all but the action horizon and LoRA's alpha. A `config.json` or `sizes.json` may add those."""
    try:
        architecture = Architecture.from_shapes(checkpoint.shapes)
    except KeyError as error:
        raise CheckpointError(f"{checkpoint.folder} is not a pi0 or pi0.5 model: it lacks {error}.") from None
    files = (checkpoint.folder / name for name in ("config.json", "sizes.json"))
    theirs, stated = (dict(read_json(file) if file.is_file() else {}) for file in files)
    horizon = stated.get("action_horizon") or theirs.get("action_horizon") or theirs.get("chunk_size")  # LeRobot's word

    def with_alpha(size: GemmaSize, name: str) -> GemmaSize:
        lora = stated.get(name, {}).get("lora") or {}
        return attrs.evolve(size, lora_alpha=float(lora.get("alpha", size.lora_alpha)))

    language, expert = with_alpha(architecture.language, "paligemma"), with_alpha(architecture.expert, "action_expert")
    return attrs.evolve(architecture, language=language, expert=expert), horizon
