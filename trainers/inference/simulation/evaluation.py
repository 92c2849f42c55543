"""Measures a policy's success in a simulator."""

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from robots.errors import DataError
from robots.randomness import generator
from robots.suites import Suite
from robots.transforms import Sample
from trainers.data.batches import BLANK_SIDE
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena, Episode, Turn
from trainers.inference.simulation.control import Control, Driver
from trainers.inference.simulation.pool import Start
from trainers.models.interface import PolicySpec

_Z = 1.96  # 95% of a normal distribution lie within so many deviations


def usual_actions_per_call(suite: Suite, spec: PolicySpec) -> int:
    """How many actions of a chunk an evaluation carries out by default."""
    horizon = spec.shape.action_horizon
    return horizon if spec.runs_whole_chunks else min(suite.actions_per_call, horizon)


def requests_of(turns: Sequence[Turn | None], policy: Policy) -> list[dict[str, Any]]:
    """The request of each row. An idle row is given a blank one."""
    robot, black = policy.robot, np.zeros((*[policy.spec.picture_size or BLANK_SIDE] * 2, 3), np.uint8)
    pictures = {camera.key: black for camera in robot.cameras}
    blank = {robot.state_keys[0]: np.zeros(len(robot.state)), **pictures, "prompt": "wait"}
    return [turn.request if turn else blank for turn in turns]


def usable_actions(
    policy: Policy, turns: Sequence[Turn | None], outputs: Sequence[Sample], count: int | None
) -> list[np.ndarray | None]:
    def usable(output: Sample) -> np.ndarray | None:
        try:
            return policy.actions_from(output)[:count]
        except DataError:
            return None

    return [usable(output) if turn else None for turn, output in zip(turns, outputs, strict=True)]


def evaluation(
    arena: Arena,
    policy: Policy,
    episodes: int,
    *,
    seed: int,
    control: Control,
    filmed: Collection[int] = (),
    may_stop: bool = False,
) -> Iterator[Episode]:
    """Play an evaluation, and yield each episode as it ends.

    The tasks take turns, and each goes through its stored initial states in order.
    """
    suite, drivers = arena.setup.suite, collections.defaultdict[int, Driver](lambda: Driver(control, policy.robot))

    def start(number: int) -> Start:
        trial, task = divmod(number, suite.num_tasks)
        scene = int(generator(seed, "evaluation episode", task, trial).integers(2**63))
        return Start(task=task, state=trial % (suite.stored_states or 1), seed=scene, filmed=number in filmed)

    def act(turns: Sequence[Turn | None]) -> list[np.ndarray | None]:
        noise = np.zeros((len(turns), *policy.spec.noise_shape))
        for row, turn in zip(noise, turns, strict=True):
            if turn:
                generator(seed, "evaluation noise", turn.episode.number, turn.episode.calls).standard_normal(out=row)
        asking = [own and own._replace(request=drivers[own.episode.number].request(own.request)) for own in turns]
        chunks = usable_actions(policy, turns, policy.outputs(requests_of(asking, policy), noise=noise), None)
        return [
            drivers[turn.episode.number].actions(chunk) if turn and chunk is not None else None
            for turn, chunk in zip(turns, chunks, strict=True)
        ]

    for episode in arena.play([start(number) for number in range(episodes)], act, may_stop=may_stop):
        episode.jumps = driver.jumps if (driver := drivers.pop(episode.number, None)) else []
        yield episode


def stage_counts(suite: Suite, episodes: Sequence[Episode]) -> np.ndarray:
    """How many of the episodes have reached each stage of the suite. A lost one has reached none."""
    reached = np.array([episode.stage for episode in episodes if episode.ending != "lost"])
    return (reached[:, None] > np.arange(len(suite.stages))).sum(axis=0)


def success(successes: int, episodes: int) -> dict[str, Any]:
    """The success rate with Wilson's 95% interval. Both are None if there is no episode."""
    rate = interval = None
    if episodes:
        rate, pull = successes / episodes, _Z**2 / episodes
        centre, reach = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        interval = [max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))]
    return {"episodes": episodes, "successes": successes, "success_rate": rate, "interval": interval}


def unusable_answers(count: int, episodes: int) -> str:
    """The words for episodes that have failed on an answer which no robot could carry out."""
    return (
        f"{count} of {episodes} episodes ended as failures on an answer that could not be decoded or was not finite. "
        "openpi plays on with a chunk of zeros there, so this rate is not comparable with its published ones."
    )
