"""A trained model behind its robot's own message format."""

import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

import registry
from registry.schema import RobotConfig, for_robots
from registry.schema.models.interface import PrecisionOrFp8
from robots import wire
from robots.errors import DataError, UserError, abridged
from robots.norm_stats import NormStats
from robots.norm_stats.ranges import strays
from robots.spec import in_slot_order
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, ReadRequest, Resize, Sample
from robots.transforms.images import as_array
from trainers.backends.interface import Network
from trainers.checkpoint import lineage
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.checkpoint.manifest import Link
from trainers.core.batch import USUAL_PROMPT_LENGTH, Batch, BatchShape, map_arrays, stack
from trainers.core.guidance import Guidance
from trainers.data import probes
from trainers.data.chain import action_space, seen_robot
from trainers.models import loading
from trainers.models.card import description
from trainers.models.interface import PolicySpec
from trainers.system import compile_cache

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """One request in the model's terms, the robot's remaining actions if it has sent any, and its unscaled state."""

    sample: Sample
    guide: Sample | None
    state: np.ndarray


class Policy:
    """A trained policy that takes a robot's raw requests, and gives actions in the robot's own units.

    `load_policy` makes one.

    Args:
        model: What `load_model` has returned.
        slots: The cameras that the model was trained with. Others in a request are masked.
        prompt_length: The tokens that usual prompts have at most. Longer ones are computed in a second, slower shape.

    Attributes:
        guidance: How a chunk is made to agree with a request's `remaining_actions`.
        lineage: The runs behind the checkpoint, as far as they are known.
    """

    guidance = Guidance()
    lineage: Sequence[Link] = ()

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
        self._to_space = Chain(ReadRequest(self.robot, slots), action_space(config.data))
        on_device = functools.partial(attrs.evolve, resampler=model.network.resampler)
        steps = self.spec.chain(stats).steps
        self._to_model = Chain(*(on_device(step) if isinstance(step, Resize) else step for step in steps))
        self._usual_state, self._state_joints = stats.get("state"), seen_robot(config.data).state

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
        return self.outputs_for([*map(self.prepare, observations)], noise=noise)

    def outputs_for(self, requests: Sequence[Prepared], *, noise: np.ndarray | None = None) -> list[Sample]:
        """`outputs` for requests that `prepare` has read."""
        batch = _batch(requests)
        answers = self.spec.predict(self.model.network, batch, noise, **self._options)
        return [
            {"state": state, **{name: values[row] for name, values in answers.items()}}
            for row, state in enumerate(batch["state"])
        ]

    def batch_of(self, observations: Sequence[Mapping[str, Any]]) -> Batch:
        """The requests as one batch in the model's input format."""
        return _batch([*map(self.prepare, observations)])

    def prepare(self, observation: Mapping[str, Any]) -> Prepared:
        """Check a request, and take it through the chain. Remaining actions take the way of recorded ones."""
        request, guide = {key: value for key, value in observation.items() if key != "actions"}, None
        if request.get(wire.REMAINING) is not None:
            request["actions"], guide = self._remaining(request)
        seen = self._to_space.forward(request)
        sample = dict(self._to_model.forward(seen))
        return Prepared(sample, guide and guide | {"actions": sample.pop("actions")}, seen["state"])

    def actions_from(self, output: Sample) -> np.ndarray:
        """The robot's actions for one of `outputs`. It raises `DataError` for an answer that must not reach a robot."""
        actions = self._to_space.inverse(self._to_model.inverse(output))["actions"]
        if not np.isfinite(actions).all():
            raise DataError("The model's actions are not finite. Check the state's units, and the checkpoint.")
        return actions

    def warm_up(self, sizes: Sequence[int] = (1,), *, guided: bool = False) -> None:
        """Compile for batches of those sizes now, so that no request waits for a compiler."""
        for rows, with_guide in itertools.product(sizes, {False, guided}):
            self.spec.warm_up(self.model.network, rows=rows, guided=with_guide, **self._options)
        compile_cache.seal()

    def describe(self) -> dict[str, Any]:
        """What a client needs to know. `cameras` has the size to which it may shrink each, or None if it must not."""
        return description(self.spec, self.lineage)

    @property
    def _options(self) -> dict[str, Any]:
        return {"guidance": self.guidance, **self.config.algorithm.predict_options}

    def _remaining(self, request: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """The remaining actions as a whole chunk, in which the last is repeated, and their counts."""
        if not self.spec.follows_guides:
            raise DataError(f"{self.config.model.title} cannot follow {wire.REMAINING}. Leave that out of the request.")
        actions, delay = as_array(request[wire.REMAINING], wire.REMAINING), request.get(wire.DELAY, 0)
        horizon, width = self.config.model.action_horizon, len(self.robot.actions)
        is_chunk = actions.dtype.kind in "iuf" and actions.shape[1:] == (width,) and 0 < len(actions) <= horizon
        if not (is_chunk and np.isfinite(actions).all()):
            raise DataError(f"{wire.REMAINING} must be from 1 to {horizon} rows of {width} finite numbers.")
        most = min(len(actions), self.spec.max_delay or horizon)
        if not (isinstance(delay, int | np.integer) and 0 <= delay <= most):
            raise DataError(
                f"{wire.DELAY} must be a whole number from 0 to {most}, not {delay!r:.40}. It is limited by the "
                "remaining actions, and by a model's max_delay."
            )
        whole = np.pad(actions.astype(np.float64), ((0, horizon - len(actions)), (0, 0)), "edge")
        return whole, {"remaining": len(actions), "delay": int(delay)}

    def warning_for(self, request: Prepared) -> str:
        """Names the joints of a request's state that are far outside of the training data. Empty if none is."""
        state = request.state
        if (usual := self._usual_state) is None or not len(far := np.flatnonzero(strays(state, usual))):
            return ""
        values = [
            f"{self._state_joints[at].name} is {state[at]:.4g}, for {usual.mean[at]:.4g} +- {usual.std[at]:.2g}"
            for at in far
        ]
        return (
            f"The state is far outside of the training data: {abridged(values)}. Check the units and the joints' order."
        )


def _batch(requests: Sequence[Prepared]) -> Batch:
    """Stack requests. If some have a guide, the others get an empty one, which changes nothing."""
    batch, guides = stack([request.sample for request in requests]), [request.guide for request in requests]
    if some := next(filter(None, guides), None):
        batch["guide"] = stack([guide or map_arrays(np.zeros_like, some) for guide in guides])
    return batch


def load_policy(
    path: PathLike,
    backend: str | None = None,
    dtype: PrecisionOrFp8 | None = None,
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
    policy = Policy(model, model.spec.config, stats, tokenizer, spec.shape.cameras, spec.shape.prompt_length)
    policy.lineage = lineage.of(checkpoint.folder)
    return policy


def entry_for(checkpoint: Checkpoint, given: registry.TrainConfig | str | None) -> RobotConfig:
    """The config with which a checkpoint is served: the given one, or else its own."""
    if given is not None:
        return for_robots(registry.load(given) if isinstance(given, str) else given)
    if checkpoint.origin:
        return for_robots(registry.from_dict(checkpoint.origin["config"]))
    if checkpoint.config:
        return for_robots(checkpoint.config)
    if entry := loading.family_in(checkpoint).entry_in(checkpoint):
        return for_robots(entry)
    raise UserError(
        f"{checkpoint.folder} does not say which robot it is for. Pass --config (in Python, config=) with the entry "
        "that it was trained as, such as pi05_libero."
    )
