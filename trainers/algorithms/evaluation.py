"""A run's evaluations in a simulator, and its closing plot and video."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from robots.datasets.video import write_video
from robots.suites import Suite
from trainers.core.batch import Metrics
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena, Episode
from trainers.inference.simulation.control import Control
from trainers.inference.simulation.evaluation import (
    evaluation,
    stage_counts,
    success,
    unusable_answers,
    usual_actions_per_call,
)
from trainers.inference.simulation.setup import suite_named
from trainers.runs.plots import plot_curves
from trainers.runs.run import Run

log = logging.getLogger(__name__)

_FILMED_EPISODES = 12


def evaluation_metrics(simulator: str) -> list[str]:
    """The names of the metrics that evaluations in that simulator may log."""
    return ["success_rate", *_stage_metrics(suite_named(simulator)), "lost_eval_episodes", "unusable_answers"]


def _stage_metrics(suite: Suite) -> list[str]:
    return [f"{stage}_rate" for stage in suite.stages]


class RunEvaluation:
    """The evaluations of a run whose algorithm has `eval_episodes`.

    Args:
        policy: Gives the run's present policy.
        total: Sums an array over the team.
        actions_per_call: None is what is usual for the simulator and the model.
    """

    def __init__(
        self,
        arena: Arena,
        config: Any,
        policy: Callable[[], Policy],
        total: Callable[[np.ndarray], np.ndarray],
        actions_per_call: int | None = None,
    ) -> None:
        self._arena, self._config, self._policy, self._total = arena, config, policy, total
        self._actions_per_call = actions_per_call
        self._latest: dict[str, Any] | None = None

    def metrics(self) -> Metrics:
        played = list(self._play(self._config.algorithm.eval_episodes, may_stop=True))
        counts = [sum(episode.ending == ending for episode in played) for ending in ("success", "failure", "lost")]
        counts.append(sum(episode.had_no_answer for episode in played))
        counts += stage_counts(suite := self._arena.setup.suite, played).tolist()
        successes, failures, lost, unusable, *stages = map(int, self._total(np.array(counts)))
        if unusable:
            log.warning("%s", unusable_answers(unusable, successes + failures))
        self._latest = success(successes, successes + failures)
        reached = zip(["success_rate", *_stage_metrics(suite)], [successes, *stages], strict=True)
        rates = {name: count / (successes + failures) for name, count in reached if successes + failures}
        return rates | {
            name: count for name, count in (("lost_eval_episodes", lost), ("unusable_answers", unusable)) if count
        }

    def write_report(self, run: Run, curves: Sequence[str], plot: str, *, writes: bool) -> None:
        """Film the first episodes, and plot the run's curves. All processes take part, and one `writes`."""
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
        policy = self._policy()
        count = self._actions_per_call or usual_actions_per_call(self._arena.setup.suite, policy.spec)
        return evaluation(
            self._arena, policy, episodes, seed=self._config.seed, control=Control(actions_per_call=count), **options
        )
