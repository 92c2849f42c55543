"""A loaded model, with NumPy in and NumPy out on either backend."""

import attrs
import numpy as np

from registry.schema import Pi0Family, for_robots
from registry.schema.model import Precision
from registry.schema.sizes import GemmaSize
from robots.errors import DataError, Findings, UserError, abridged
from robots.files import read_json
from trainers.backends import interface as backends
from trainers.backends.interface import Blueprint, Network
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.checkpoint.store import CheckpointError
from trainers.models.openvla.loading import load_openvla, openvla_of
from trainers.models.openvla.model import OpenVLAModel
from trainers.models.pi0 import fast_inputs, inputs
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Batch, BatchShape
from trainers.models.pi0.table import leaf_table


class Model:
    """pi0 or pi0.5 at the level of normalised, padded, tokenised batches. `Policy` takes raw requests."""

    def __init__(self, network: Network, architecture: Architecture, action_horizon: int | None) -> None:
        self.architecture = architecture
        self.action_horizon = action_horizon
        self._network = network

    def loss(self, batch: Batch, *, noise: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The flow-matching loss [B, T] of the batch's actions, at the given `noise` [B, T, A] and `time` [B]."""
        self._check(batch, noise)
        if np.shape(batch.get("actions", ())) != np.shape(noise) or np.shape(time) != (len(noise),):
            raise DataError(f"With noise of shape {np.shape(noise)}, actions must have that shape and time [B].")
        shape = BatchShape.covering(batch, action_horizon=np.shape(noise)[1])
        return self._network.loss(inputs.flow_batch(batch, noise, time, shape, self.architecture))

    def sample_actions(
        self, batch: Batch, *, noise: np.ndarray | None = None, num_steps: int = 10, shape: BatchShape | None = None
    ) -> np.ndarray:
        """Actions [B, T, A], by `num_steps` Euler steps from `noise`, or from a new draw.

        Args:
            shape: The cameras and prompt length to compute. The default is the least that the batch needs.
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
        times = inputs.embed_time(inputs.sampler_times(num_steps), self.architecture)
        return self._network.sample(
            inputs.observe(batch, shape, self.architecture), np.asarray(noise, np.float32), times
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
    """pi0-FAST at the level of tokenised batches."""

    def __init__(self, network: Network, architecture: Architecture) -> None:
        self.architecture = architecture
        self._network = network

    def loss(self, batch: Batch) -> np.ndarray:
        """Each sample's mean cross-entropy [B] over the tokens in its `token_loss_mask`."""
        _check_prefix(batch, self.architecture, also={"token_ar_mask", "token_loss_mask"}).raise_if_any()
        return self._network.loss(fast_inputs.token_batch(batch, fast_inputs.covering(batch), self.architecture))[:, 0]

    def sample_tokens(self, batch: Batch, *, max_steps: int = 256, shape: BatchShape | None = None) -> np.ndarray:
        """The likeliest tokens [B, max_steps] after each prompt, and 0 once every row has written an end token."""
        if max_steps < 1:
            raise UserError(f"max_steps must be at least 1, not {max_steps}.")
        _check_prefix(batch, self.architecture, also=set()).raise_if_any()
        shape = shape or fast_inputs.covering(batch)
        return self._network.generate(fast_inputs.decoding(batch, shape, self.architecture, max_steps))


AnyModel = Model | FastModel | OpenVLAModel


def _check_prefix(batch: Batch, architecture: Architecture, *, also: set[str]) -> Findings:
    """What a backend would misread, or report in its own terms."""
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


def model_of(network: Network, architecture: Architecture, action_horizon: int | None) -> Model | FastModel:
    return Model(network, architecture, action_horizon) if architecture.expert else FastModel(network, architecture)


def load_model(path: PathLike, backend: str | None = None, dtype: Precision | None = None) -> AnyModel:
    """Open the served weights of a checkpoint in any layout.

    Args:
        backend: "jax" or "torch". The default is the first of these that is installed.
        dtype: "bfloat16" or "float32". The default is the type in which it was trained.
    """
    checkpoint = Checkpoint(path)
    config = checkpoint.config
    dtype = dtype or (config.model.dtype if config else "bfloat16")
    if dtype not in ("bfloat16", "float32"):
        raise UserError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}.")
    if checkpoint.is_openvla:
        return load_openvla(checkpoint, attrs.evolve(openvla_of(checkpoint), dtype=dtype), backend)

    architecture, horizon = architecture_of(checkpoint)
    # Frozen parts are held in `dtype`, which halves the memory of a bfloat16 model.
    blueprint = Blueprint(
        architecture=architecture,
        dtype=dtype,
        freeze=("vision", "language_model", "action_expert"),
        compile_mode=config.model.pytorch_compile_mode if config else "default",
    )
    framework = backends.load(backend or ("jax" if backends.is_installed("jax") else "torch"))
    return model_of(framework.network(blueprint, checkpoint.weights), architecture, horizon)


def architecture_of(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """The sizes of a checkpoint that is a whole model, and its action horizon if it tells that."""
    horizon: int | None
    if checkpoint.config:
        model = for_robots(checkpoint.config).model
        assert isinstance(model, Pi0Family)
        architecture, horizon = Architecture.from_config(model), model.action_horizon
    else:
        architecture, horizon = _sizes_without_config(checkpoint)
    if misfits := checkpoint.misfits(leaf_table(architecture)):
        raise CheckpointError(f"{checkpoint.folder} is not a whole {architecture.title} model: {abridged(misfits)}.")
    return architecture, horizon


def _sizes_without_config(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """Shapes tell all but the action horizon and LoRA's alpha. A `config.json` or `sizes.json` may add those."""
    try:
        architecture = Architecture.from_shapes(checkpoint.shapes)
    except KeyError as error:
        raise CheckpointError(f"{checkpoint.folder} is not a model of the pi0 family: it lacks {error}.") from None
    files = (checkpoint.folder / name for name in ("config.json", "sizes.json"))
    theirs, stated = (dict(read_json(file) if file.is_file() else {}) for file in files)
    horizon = stated.get("action_horizon") or theirs.get("action_horizon") or theirs.get("chunk_size")  # LeRobot's word

    def with_alpha(size: GemmaSize, name: str) -> GemmaSize:
        lora = stated.get(name, {}).get("lora") or {}
        return attrs.evolve(size, lora_alpha=float(lora.get("alpha", size.lora_alpha)))

    expert = architecture.expert and with_alpha(architecture.expert, "action_expert")
    return attrs.evolve(architecture, language=with_alpha(architecture.language, "paligemma"), expert=expert), horizon
