"""A trained model behind its robot's own message format."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import registry
from registry.schema import OpenVLAOFTConfig, Pi0FASTConfig, RobotConfig, RobotGRPO, for_robots
from registry.schema.model import Precision
from robots import SLOTS, UserError
from robots.errors import DataError, abridged
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, ReadRequest, Sample
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.data import chain, statistics
from trainers.data.batches import stack
from trainers.models.openvla import files as openvla_files
from trainers.models.openvla.loading import load_openvla, openvla_of
from trainers.models.pi0 import action_tokenizer
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Batch, BatchShape, padded_length
from trainers.models.pi0.model import AnyModel, FastModel, Model, architecture_of, load_model
from trainers.system import compile_cache

_USUAL_PROMPT_LENGTH = 64


class Policy:
    """Raw requests in, actions in the robot's own units out.

    It computes in two shapes only, so that no request to a warm policy waits for a compiler.

    Args:
        slots: The cameras that the model was trained with. Others in a request are masked.
        prompt_length: Of the faster shape. The other has room for the longest prompt.
    """

    def __init__(
        self,
        model: AnyModel,
        config: RobotConfig,
        stats: NormStats,
        tokenizer: Tokenizer,
        slots: Collection[str],
        prompt_length: int = _USUAL_PROMPT_LENGTH,
    ) -> None:
        assert config.data.robot is not None
        self.model, self.config, self.robot = model, config, config.data.robot
        self.metadata = config.policy_metadata or {}
        self.slots = tuple(slot for slot in SLOTS if slot in slots and any(slot == c.slot for c in self.robot.cameras))
        self._chain = Chain(ReadRequest(self.robot, slots), chain.model_chain(config, stats, tokenizer))
        longest = padded_length(config.model.max_token_len)
        lengths = sorted({min(prompt_length, longest), longest})
        self._shapes = [BatchShape(self.slots, length, config.model.action_horizon) for length in lengths]

    def infer(self, observation: Mapping[str, Any], *, noise: np.ndarray | None = None) -> dict[str, Any]:
        """`{"actions": [T, robot's width]}` for one request, from `noise` [T, A] or a new draw."""
        return {"actions": self.infer_batch([observation], noise=None if noise is None else noise[None])[0]}

    def infer_batch(self, observations: Sequence[Mapping[str, Any]], *, noise: np.ndarray | None = None) -> np.ndarray:
        """Actions [B, T, robot's width]."""
        return np.stack([self.actions_from(output) for output in self.outputs(observations, noise=noise)])

    def outputs(self, observations: Sequence[Mapping[str, Any]], *, noise: np.ndarray | None = None) -> list[Sample]:
        """What the model answers to each request. pi0-FAST has no use for `noise`."""
        batch = self.batch_of(observations)
        used = batch["tokenized_prompt_mask"].sum(axis=1).max()
        name, values = self._run(batch, next(shape for shape in self._shapes if shape.prompt_length >= used), noise)
        return [{"state": state, name: value} for state, value in zip(batch["state"], values, strict=True)]

    def batch_of(self, observations: Sequence[Mapping[str, Any]]) -> Batch:
        """The requests as the model takes them."""
        requests = ({key: value for key, value in request.items() if key != "actions"} for request in observations)
        return stack([self._chain.forward(request) for request in requests])

    def actions_from(self, output: Sample) -> np.ndarray:
        """Raises `DataError` for an answer that must not reach a robot."""
        actions = self._chain.inverse(output)["actions"]
        if not np.isfinite(actions).all():
            raise DataError("The model's actions are not finite. Check the state's units, and the checkpoint.")
        return actions

    def warm_up(self) -> None:
        model, side = self.config.model, self.config.model.image_size
        cameras = model.camera_names if isinstance(model, Pi0FASTConfig) else self.slots
        batch = {
            "image": dict.fromkeys(cameras, np.zeros((1, side, side, 3), np.uint8)),
            "state": np.zeros((1, model.action_dim)),
            "tokenized_prompt": np.zeros((1, 1), np.int32),
            "tokenized_prompt_mask": np.ones((1, 1), bool),
        }
        for shape in self._shapes:
            self._run(batch, shape, None)
        compile_cache.seal()

    def _run(self, batch: Batch, shape: BatchShape, noise: np.ndarray | None) -> tuple[str, np.ndarray]:
        if isinstance(self.model, FastModel):
            return "tokens", self.model.sample_tokens(batch, max_steps=self.config.model.max_token_len, shape=shape)
        if isinstance(self.model, Model) and isinstance(algorithm := self.config.algorithm, RobotGRPO):
            return "actions", self.model.sample_actions(batch, noise=noise, num_steps=algorithm.flow_steps, shape=shape)
        return "actions", self.model.sample_actions(batch, noise=noise, shape=shape)


def load_policy(
    path: PathLike,
    backend: str | None = None,
    dtype: Precision | None = None,
    *,
    config: registry.TrainConfig | str | None = None,
    norm_stats: PathLike | None = None,
) -> Policy:
    """Open a checkpoint for inference.

    Args:
        config: The entry, or its name, for a checkpoint that another tool wrote. Ours carry their own.
        norm_stats: A `norm_stats.json` in place of the checkpoint's.
    """
    checkpoint = Checkpoint(path)
    if checkpoint.manifest:
        checkpoint.check_files()
    entry = entry_for(checkpoint, config)
    if entry.data.robot is None:
        raise UserError(f"{entry.name} does not say which robot it is for. Pass --data.robot with that too.")
    if misfits := list(_misfits(checkpoint, entry)):
        raise UserError(f"{checkpoint.folder} is not a model of {entry.name}: {abridged(misfits)}.")
    stats = statistics_of(checkpoint, entry, Path(norm_stats) if norm_stats else None).values

    tokenizer = chain.tokenizer_for(checkpoint, entry.model, fetch=True)
    assert tokenizer is not None
    if isinstance(entry.model, Pi0FASTConfig):
        codec = checkpoint.action_codec or action_tokenizer.open_codec(entry.model, fetch=True)
        assert codec is not None
        tokenizer = action_tokenizer.with_codec(tokenizer, codec, entry.model)

    model: AnyModel
    if isinstance(entry.model, OpenVLAOFTConfig):
        sizes = attrs.evolve(openvla_of(checkpoint, entry.model), dtype=dtype or entry.model.dtype)
        entry = attrs.evolve(entry, model=sizes)
        model = load_openvla(checkpoint, sizes, backend)
    else:
        model = load_model(path, backend, dtype or entry.model.dtype)
    if isinstance(model, Model):
        model.action_horizon = entry.model.action_horizon
    shape: dict[str, Any] = (
        checkpoint.origin["batch_shape"]
        if checkpoint.origin
        else {"cameras": SLOTS[: 1 if checkpoint.is_openvla else None]}
    )
    return Policy(model, entry, stats, tokenizer, shape["cameras"], shape.get("prompt_length", _USUAL_PROMPT_LENGTH))


def entry_for(checkpoint: Checkpoint, given: registry.TrainConfig | str | None) -> RobotConfig:
    if given is not None:
        return for_robots(registry.load(given) if isinstance(given, str) else given)
    if checkpoint.origin:
        return for_robots(registry.from_dict(checkpoint.origin["config"]))
    if checkpoint.config:
        return for_robots(checkpoint.config)
    raise UserError(
        f"{checkpoint.folder} does not say which robot it is for. Pass --config (in Python, config=) with the entry "
        "that it was trained as, such as pi05_libero."
    )


def _misfits(checkpoint: Checkpoint, entry: RobotConfig) -> Iterator[str]:
    """The sizes of the transformers come from the weights. These are the ones that requests are prepared for."""
    found = None if checkpoint.is_openvla else architecture_of(checkpoint)[0]
    if (title := (found or OpenVLAOFTConfig).title) != entry.model.title:
        yield f"it is {title}, not {entry.model.title}. Pass --config with an entry of that kind"
        return
    if found is None or isinstance(entry.model, OpenVLAOFTConfig):
        return
    wanted = Architecture.from_config(entry.model)
    for field in ("action_dim", "image_size"):
        if (size := attrs.asdict(found)[field]) != getattr(wanted, field):
            yield f"its {field} is {size}. Pass --model.{field.replace('_', '-')} {size}"


def statistics_of(
    checkpoint: Checkpoint, entry: RobotConfig, file: Path | None = None, *, fix: str = "--norm-stats FILE"
) -> statistics.Statistics:
    """Those in `file`, or that the entry names, or else the only ones that the checkpoint has."""
    if not isinstance(entry.model, OpenVLAOFTConfig):
        return statistics.read_fitting(file or _stats_file(checkpoint, entry, fix), entry)
    file = file or checkpoint.model_files / openvla_files.STATISTICS
    return openvla_files.read_statistics(file, entry.data.assets.asset_id, entry.model.action_dim)


def _stats_file(checkpoint: Checkpoint, entry: RobotConfig, fix: str) -> Path:
    name, files = statistics.asset_id(entry.data), checkpoint.stats_files()
    if checkpoint.manifest or name in files:
        return checkpoint.stats_file(name)
    if len(files) == 1 and (checkpoint.origin or entry.data.assets.asset_id is None):
        return next(iter(files.values()))
    choice = f"--data.assets.asset-id with one of {', '.join(files)}, or " if files else ""
    raise UserError(f"{checkpoint.folder} has no statistics for {name}. Pass {choice}{fix}.")
