"""A policy's success in a simulator."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from registry.schema import OpenVLAOFTConfig, RobotConfig, RobotGRPO, RobotModel
from robots.datasets.video import write_video
from robots.errors import DataError
from robots.randomness import generator
from robots.suites import Suite
from robots.transforms import Sample
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena, Episode, Turn
from trainers.inference.simulation.pool import Start
from trainers.runs.plots import plot_curves
from trainers.runs.run import Run
from trainers.runs.tally import Metrics

log = logging.getLogger(__name__)

_FILMED_EPISODES = 12
_Z = 1.96  # 95% of a normal distribution lie within so many deviations


def usual_actions_per_call(suite: Suite, model: RobotModel) -> int:
    """OpenVLA-OFT is always run for its whole chunk."""
    whole = isinstance(model, OpenVLAOFTConfig)
    return model.action_horizon if whole else min(suite.actions_per_call, model.action_horizon)


def requests_of(turns: Sequence[Turn | None], policy: Policy) -> list[dict[str, Any]]:
    """An idle row is given a blank one."""
    robot, black = policy.robot, np.zeros((*[policy.config.model.image_size] * 2, 3), np.uint8)
    pictures = {camera.key: black for camera in robot.cameras}
    blank = {robot.state_keys[0]: np.zeros(len(robot.state)), **pictures, "prompt": "wait"}
    return [turn.request if turn else blank for turn in turns]


def usable_actions(
    policy: Policy, turns: Sequence[Turn | None], outputs: Sequence[Sample], count: int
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
    actions_per_call: int,
    filmed: Collection[int] = (),
    may_stop: bool = False,
) -> Iterator[Episode]:
    """The tasks take turns, and each goes through its stored initial states in order. Each episode as it ends."""
    model, suite = policy.config.model, arena.setup.suite

    def start(number: int) -> Start:
        trial, task = divmod(number, suite.num_tasks)
        scene = int(generator(seed, "evaluation episode", task, trial).integers(2**63))
        return Start(task=task, state=trial % (suite.stored_states or 1), seed=scene, filmed=number in filmed)

    def act(turns: Sequence[Turn | None]) -> list[np.ndarray | None]:
        noise = np.zeros((len(turns), model.action_horizon, model.action_dim))
        for row, turn in zip(noise, turns, strict=True):
            if turn:
                generator(seed, "evaluation noise", turn.episode.number, turn.episode.calls).standard_normal(out=row)
        return usable_actions(policy, turns, policy.outputs(requests_of(turns, policy), noise=noise), actions_per_call)

    return arena.play([start(number) for number in range(episodes)], act, may_stop=may_stop)


def success(successes: int, episodes: int) -> dict[str, Any]:
    """With Wilson's 95% interval. Without an episode there is no rate."""
    rate = interval = None
    if episodes:
        rate, pull = successes / episodes, _Z**2 / episodes
        centre, reach = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        interval = [max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))]
    return {"episodes": episodes, "successes": successes, "success_rate": rate, "interval": interval}


class RunEvaluation:
    """The evaluations of a run. `policy` gives its present one, and `total` sums an array over the team."""

    def __init__(
        self, arena: Arena, config: RobotConfig, policy: Callable[[], Policy], total: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._arena, self._config, self._policy, self._total = arena, config, policy, total
        self._latest: dict[str, Any] | None = None

    def metrics(self) -> Metrics:
        endings = [episode.ending for episode in self._play(self._config.algorithm.eval_episodes, may_stop=True)]
        counts = np.array([endings.count(ending) for ending in ("success", "failure", "lost")])
        successes, failures, lost = map(int, self._total(counts))
        self._latest = success(successes, successes + failures)
        rate = {"success_rate": self._latest["success_rate"]} if successes + failures else {}
        return rate | ({"lost_eval_episodes": lost} if lost else {})

    def write_report(self, run: Run, curves: Sequence[str], plot: str, *, writes: bool) -> None:
        """Film the first episodes, and plot the run's curves. All of a team take part, and one of them `writes`."""
        count = min(_FILMED_EPISODES, self._config.algorithm.eval_episodes, self._arena.setup.slots)
        episodes = sorted(self._play(count, filmed=range(count * writes)), key=lambda episode: episode.number)
        if not writes:
            return
        plot_curves({run.path.name: run}, curves, run.path / plot)
        if self._latest and self._latest["episodes"]:
            log.info("Success in %d episodes: %.0f%%.", self._latest["episodes"], 100 * self._latest["success_rate"])
        log.info("Plot: %s", run.path / plot)
        if frames := [frame for episode in episodes for frame in episode.frames + episode.frames[-1:] * 2]:
            write_video(run.path / "rollouts.mp4", frames, self._arena.setup.suite.frames_per_second)
            log.info("Video: %s", run.path / "rollouts.mp4")

    def _play(self, episodes: int, **options: Any) -> Iterator[Episode]:
        config, usual = self._config, usual_actions_per_call(self._arena.setup.suite, self._config.model)
        count = config.algorithm.actions_per_call if isinstance(config.algorithm, RobotGRPO) else usual
        return evaluation(self._arena, self._policy(), episodes, seed=config.seed, actions_per_call=count, **options)
