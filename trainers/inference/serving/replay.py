"""Replays recorded episodes through the serving path, and measures how far the actions are from the recorded."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from registry.schema import RobotConfig
from robots import wire
from robots.datasets import Episodes, Mixture
from robots.errors import UserError
from robots.fast_codec import UndecodableError
from robots.randomness import generator
from trainers.checkpoint.folder import Checkpoint
from trainers.data.action_error import action_error, spreads
from trainers.data.chain import training_prompt
from trainers.data.recordings import data_fingerprint, open_or_raise
from trainers.data.split import held_out_episodes
from trainers.inference.policy import Policy
from trainers.inference.serving.answer import answer
from trainers.system import console

log = logging.getLogger(__name__)


@attrs.frozen
class Selection:
    """The episodes to replay, by their `positions` in the dataset. `trained_on` is None where that is not known."""

    dataset: Episodes
    positions: Sequence[int]
    trained_on: bool | None


@attrs.frozen
class Replay:
    """One episode's recorded and predicted actions [frames, joints]. A chunk that could not be decoded is NaN."""

    episode: int
    recorded: np.ndarray
    predicted: np.ndarray
    chunks: int
    failed_chunks: int


def choose_episodes(
    checkpoint: Checkpoint, config: RobotConfig, source: str | None, named: Sequence[int], most: int
) -> Selection:
    """Choose the episodes to replay.

    They are the `named` ones; or else those that the run held out, if this is its dataset; or else any, spread evenly.
    """
    own = config.data.repo_id
    if (source := source or own) is None:
        raise UserError(f"{config.name} names no dataset. Pass --data with a recording of its robot.")
    as_trained, selection = None, (config.data.episodes, config.data.exclude_episodes)
    if checkpoint.origin and not config.data.extra_repo_ids:  # by its content, since it may have moved
        with contextlib.suppress(UserError):
            data = _open(config, source, *selection)
            as_trained = data if data_fingerprint(data) == checkpoint.origin["data_fingerprint"] else None
    elif checkpoint.origin and source in (own, *config.data.extra_repo_ids):
        as_trained = _open(config, source, *(selection if source == own else ()))

    trained, held_out = set[int](), list[int]()
    if as_trained:
        episodes, alone = as_trained.datasets[0].indices, config.data
        if config.data.extra_repo_ids and source != own:
            alone = alone.for_another(source)
        with contextlib.suppress(UserError):  # one dataset of a mixture may have none
            held_out = [*map(episodes.index, held_out_episodes(attrs.evolve(config, data=alone), as_trained)[0])]
        trained = {index for position, index in enumerate(episodes) if position not in held_out}
    chosen = (not named and as_trained) or _open(config, source, tuple(named), follows_run=bool(as_trained))
    dataset = chosen.datasets[0]
    positions = (not named and held_out) or list(range(len(dataset.indices)))
    if not named and len(positions) > most:
        positions = [positions[place] for place in np.linspace(0, len(positions) - 1, most).round().astype(int)]
    indices = {dataset.indices[position] for position in positions}
    return Selection(dataset, positions, bool(indices & trained) if as_trained else None)


def replay(policy: Policy, episodes: Selection) -> list[Replay]:
    """Replay the episodes. Each chunk is asked for at the recorded observation, and the next one where it ends."""
    dataset, model, replays = episodes.dataset, policy.config.model, []
    with console.progress_bar() as bar:
        for position in bar.track(episodes.positions, description="Replaying"):
            index, (first, end) = dataset.indices[position], dataset.episode_bounds[position:][:2]
            predicted, failed = np.full(dataset.actions[first:end].shape, np.nan), 0
            for row in (rows := range(first, end, model.action_horizon)):
                noise = generator(0, "replay", index, row - first).standard_normal(policy.spec.noise_shape)
                try:
                    reply = answer(policy, wire.pack(request_at(policy, dataset, row)), noise)
                    predicted[row - first :][: rows.step] = wire.unpack(wire.pack(reply))["actions"][: end - row]
                except UndecodableError as error:
                    log.debug("Episode %d, frame %d: %s", index, row - first, error)
                    failed += 1
            replays.append(Replay(index, dataset.actions[first:end], predicted, len(rows), failed))
    return replays


def request_at(policy: Policy, dataset: Episodes, row: int) -> dict[str, Any]:
    """The request that the robot would have sent at a row, with pictures at their recorded size."""
    robot, columns = policy.robot, dict[str | None, str](dataset.cameras.items())
    parts = np.split(dataset.state[row], range(1 - len(robot.state_keys), 0))  # they are only joined again
    return {
        **dict(zip(robot.state_keys, parts, strict=True)),
        **{
            camera.key: dataset.picture(columns[camera.slot], row) for camera in robot.cameras if camera.slot in columns
        },
        "prompt": training_prompt(policy.config.data, dataset.task(row)),
    }


def joint_errors(policy: Policy, replays: Sequence[Replay]) -> list[dict[str, Any]]:
    """The errors of each joint, which are None if no chunk was decoded.

    `spread` is the root mean square error of always answering the mean.
    """
    recorded = np.concatenate([episode.recorded for episode in replays]).astype(np.float64)
    errors = np.concatenate([episode.predicted for episode in replays]) - recorded
    errors = errors[np.isfinite(errors).all(axis=1)]
    measures: dict[str, Callable[[np.ndarray], Any]] = {
        "mean_absolute_error": lambda error: np.abs(error).mean(),
        "rms_error": lambda error: np.sqrt(np.square(error).mean()),
        "largest_error": lambda error: np.abs(error).max(),
        "bias": np.mean,
    }
    return [
        {
            "joint": joint.name,
            "unit": joint.unit,
            **{name: float(measure(error)) if len(error) else None for name, measure in measures.items()},
            "spread": float(values.std()),
        }
        for joint, error, values in zip(policy.robot.actions, errors.T, recorded.T, strict=True)
    ]


def overall_error(episodes: Selection, joints: Sequence[Mapping[str, Any]]) -> float | None:
    """The `joint_errors` as one number, as in `val_action_error`. None if no chunk was decoded."""
    if joints[0]["rms_error"] is None:
        return None
    dataset = episodes.dataset
    recorded = dataset.actions[np.isin(dataset.episode_of(np.arange(len(dataset))), episodes.positions)]
    return action_error(np.square([joint["rms_error"] for joint in joints]), spreads(recorded, dataset.actions))


def _open(
    config: RobotConfig,
    source: str | None,
    episodes: tuple[int, ...] = (),
    exclude_episodes: tuple[int, ...] = (),
    *,
    follows_run: bool = True,
) -> Mixture:
    settings = config.data.recordings[0] if source == config.data.repo_id else config.data.for_another(source)
    settings = attrs.evolve(settings, episodes=episodes, exclude_episodes=exclude_episodes)
    return open_or_raise(attrs.evolve(config, data=settings), follows_run=follows_run)
