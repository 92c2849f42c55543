"""A trained model behind its robot's own message format."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import registry
from registry.schema import RobotConfig, for_robots
from registry.schema.models.interface import Precision
from robots.errors import DataError, UserError
from robots.norm_stats import NormStats
from robots.spec import in_slot_order
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, ReadRequest, Sample
from trainers.backends.interface import Network
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.core.batch import USUAL_PROMPT_LENGTH, Batch, BatchShape, stack
from trainers.data import probes
from trainers.data.chain import action_space
from trainers.models import loading
from trainers.models.interface import PolicySpec
from trainers.system import compile_cache

log = logging.getLogger(__name__)


class Policy:
    """A trained policy that takes a robot's raw requests, and gives actions in the robot's own units.

    `load_policy` makes one.

    Args:
        model: What `load_model` has returned.
        slots: The cameras that the model was trained with. Others in a request are masked.
        prompt_length: The tokens that usual prompts have at most. Longer ones are computed in a second, slower shape.
    """

    def __init__(
        self,
        model: Any,
        config: RobotConfig,
        stats: NormStats,
        tokenizer: Tokenizer | None,
        slots: Collection[str],
        prompt_length: int = USUAL_PROMPT_LENGTH,
    ) -> None:
        assert config.data.robot is not None
        self.model, self.config, self.robot = model, config, config.data.robot
        self.metadata = config.policy_metadata or {}
        self.slots = in_slot_order(camera.slot for camera in self.robot.cameras if camera.slot and camera.slot in slots)
        shape = BatchShape(self.slots, prompt_length, config.model.action_horizon)
        self.spec: PolicySpec = attrs.evolve(model.spec, config=config, tokenizer=tokenizer, shape=shape)
        self._chain = Chain(ReadRequest(self.robot, slots), action_space(config.data), self.spec.chain(stats))

    @classmethod
    def of(cls, spec: PolicySpec, network: Network, stats: NormStats) -> "Policy":
        """Make the policy of a model that is being trained."""
        return cls(
            spec.loaded(network), spec.config, stats, spec.tokenizer, spec.shape.cameras, spec.shape.prompt_length
        )

    def infer(self, observation: Mapping[str, Any], *, noise: np.ndarray | None = None) -> dict[str, Any]:
        """Answer one request with `{"actions": [T, robot's width]}`, from `noise` [T, A] or from a new draw."""
        return {"actions": self.infer_batch([observation], noise=None if noise is None else noise[None])[0]}

    def infer_batch(self, observations: Sequence[Mapping[str, Any]], *, noise: np.ndarray | None = None) -> np.ndarray:
        """The actions [B, T, robot's width] for several requests at once."""
        return np.stack([self.actions_from(output) for output in self.outputs(observations, noise=noise)])

    def outputs(self, observations: Sequence[Mapping[str, Any]], *, noise: np.ndarray | None = None) -> list[Sample]:
        """The model's output for each request, before `actions_from` turns it into the robot's units."""
        batch = self.batch_of(observations)
        answers = self.spec.predict(self.model.network, batch, noise, **self.config.algorithm.predict_options)
        return [
            {"state": state, **{name: values[row] for name, values in answers.items()}}
            for row, state in enumerate(batch["state"])
        ]

    def batch_of(self, observations: Sequence[Mapping[str, Any]]) -> Batch:
        """The requests as one batch in the model's input format."""
        requests = ({key: value for key, value in request.items() if key != "actions"} for request in observations)
        return stack([self._chain.forward(request) for request in requests])

    def actions_from(self, output: Sample) -> np.ndarray:
        """The robot's actions for one of `outputs`. It raises `DataError` for an answer that must not reach a robot."""
        actions = self._chain.inverse(output)["actions"]
        if not np.isfinite(actions).all():
            raise DataError("The model's actions are not finite. Check the state's units, and the checkpoint.")
        return actions

    def warm_up(self) -> None:
        """Compile for single requests now, so that no request waits for a compiler."""
        self.spec.warm_up(self.model.network, **self.config.algorithm.predict_options)
        compile_cache.seal()


def load_policy(
    path: PathLike,
    backend: str | None = None,
    dtype: Precision | None = None,
    *,
    config: registry.TrainConfig | str | None = None,
    norm_stats: PathLike | None = None,
    allow_changed_code: bool = False,
) -> Policy:
    """Open a checkpoint for inference. `backend` and `dtype` are those of `load_model`.

    Args:
        config: The entry, or its name, for a checkpoint that another tool wrote. Ours carry their own.
        norm_stats: A `norm_stats.json` in place of the checkpoint's.
        allow_changed_code: Go on although a transform of yours has been edited since the checkpoint was trained.
    """
    checkpoint = loading.open_checkpoint(path)
    if checkpoint.manifest:
        checkpoint.check_files()
    entry = entry_for(checkpoint, config)
    if entry.data.robot is None:
        raise UserError(f"{entry.name} does not say which robot it is for. Pass --data.robot with that too.")
    if edits := "; ".join(change.path for change in probes.changes(checkpoint.origin, entry)):
        problem = f"Your code has changed since {checkpoint.folder} was trained, so its actions may be wrong: {edits}."
        if not (allow_changed_code or entry.allow_changed_code):
            raise UserError(f"{problem} Restore it, or pass --allow-changed-code (in Python, allow_changed_code=True).")
        log.warning("%s", problem)
    spec = loading.restore_policy(checkpoint, entry)
    stats = spec.statistics_in(checkpoint, Path(norm_stats) if norm_stats else None).values
    tokenizer, model = spec.tokenizer_for(checkpoint), loading.on_device(spec, checkpoint, backend, dtype)
    return Policy(model, model.spec.config, stats, tokenizer, spec.shape.cameras, spec.shape.prompt_length)


def entry_for(checkpoint: Checkpoint, given: registry.TrainConfig | str | None) -> RobotConfig:
    """The config with which a checkpoint is served: the given one, or else its own."""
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
