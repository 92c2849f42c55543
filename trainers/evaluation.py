"""A policy in closed loop with a simulator."""

import logging
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from robots import sim
from robots.datasets.video import write_video
from robots.fast_codec import UndecodableError
from robots.randomness import generator
from trainers import watchdog
from trainers.plots import plot_curves
from trainers.policy import Policy
from trainers.run import Run

log = logging.getLogger(__name__)

FILMED_EPISODES = 12


@attrs.define
class Rollout:
    outcome: sim.Outcome | None = None
    frames: list[np.ndarray] = attrs.Factory(list)


def rollouts(
    policy: Policy,
    simulator: str,
    episodes: int,
    seed: int,
    *,
    filmed: int = 0,
    gather: Callable[[list[float]], list[float]] = list,
) -> list[Rollout]:
    """Run the episodes side by side, carrying out half of each chunk before asking again. `seed` decides them.

    Args:
        gather: Joins a value with those of the processes that share the policy, so that all stop asking it together.
    """
    simulators, results = [sim.make(simulator) for _ in range(episodes)], [Rollout() for _ in range(episodes)]
    for episode, world in enumerate(simulators):
        world.reset(episode % world.num_tasks, generator(seed, "evaluation episode", episode))
        results[episode].frames += [world.render()] if episode < filmed else []
    rng, model = generator(seed, "evaluation noise"), policy.config.model
    while any(gather([any(result.outcome is None for result in results)])):
        # Finished episodes stay in the batch, which keeps one compiled shape.
        noise = rng.standard_normal((episodes, model.action_horizon, model.action_dim))
        outputs = policy.outputs([world.observe() for world in simulators], noise=noise)
        for world, result, output in watchdog.paced(zip(simulators, results, outputs, strict=True)):
            try:
                chunk = policy.actions_from(output)
            except UndecodableError:
                result.outcome = result.outcome or "failure"
                continue
            for action in chunk[: max(1, len(chunk) // 2)]:
                if result.outcome is None:
                    result.outcome = world.step(action)
                    result.frames += [world.render()] if result.frames else []
    return results


def success_rate(results: Sequence[Rollout]) -> float:
    return sum(result.outcome == "success" for result in results) / len(results)


def write_report(run: Run, results: Sequence[Rollout]) -> None:
    """Save the episodes that were filmed, and plot the run's curves."""
    write_video(
        run.path / "rollouts.mp4", [frame for result in results for frame in result.frames + result.frames[-1:] * 2], 4
    )
    plot_curves({run.path.name: run}, ("loss", "val_loss", "success_rate"), run.path / "loss.png")
    log.info("Success on %d unseen starts: %.0f%%.", len(results), 100 * success_rate(results))
    log.info("Plot: %s\nVideo: %s", run.path / "loss.png", run.path / "rollouts.mp4")
