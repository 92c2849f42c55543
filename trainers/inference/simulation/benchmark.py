"""`trainbook eval --sim`: a policy's success on each task of a suite."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from rich.progress import MofNCompleteColumn

from robots.datasets.video import write_video
from trainers.core.sharding import Team
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.control import Control
from trainers.inference.simulation.evaluation import evaluation, stage_counts, success
from trainers.inference.simulation.setup import Setup
from trainers.system import console


def benchmark(
    policy: Policy,
    setup: Setup,
    instructions: Sequence[str],
    folder: Path,
    *,
    trials: int,
    videos: int,
    seed: int,
    control: Control,
) -> dict[str, Any]:
    """Play `trials` episodes of each task, and write the first `videos` of each into `folder` as videos."""
    tasks, played, stages = len(instructions), list[dict[str, Any]](), np.zeros(len(setup.suite.stages), int)
    jumps: list[float] = []
    with (
        contextlib.closing(Arena(setup, Team(), lambda own: own)) as arena,
        console.progress_bar(MofNCompleteColumn()) as bar,
    ):
        count, filmed = trials * tasks, range(videos * tasks)
        episodes = evaluation(arena, policy, count, seed=seed, control=control, filmed=filmed)
        for episode in bar.track(episodes, total=count, description=setup.suite.name):
            trial, task = divmod(episode.number, tasks)
            video = f"videos/task{task:03}_trial{trial:02}_{episode.ending}.mp4" if episode.frames else None
            if video:
                write_video(folder / video, episode.frames, setup.suite.frames_per_second)
            how = {"ending": episode.ending, "unusable_answer": episode.had_no_answer, "steps": episode.steps}
            played.append({"task": task, "trial": trial, **how, "stage": episode.stage, "video": video})
            jumps += episode.jumps
            stages += stage_counts(setup.suite, [episode])

    def score(task: int | None) -> dict[str, Any]:
        own = [episode for episode in played if task in (None, episode["task"])]
        successes, lost = (sum(episode["ending"] == ending for episode in own) for ending in ("success", "lost"))
        unusable = sum(bool(episode["unusable_answer"]) for episode in own)
        return success(successes, len(own) - lost) | {"lost_episodes": lost, "unusable_answers": unusable}

    whole, lengths = score(None), [own["steps"] for own in played if own["ending"] == "success"]
    return {
        "simulator": setup.suite.name,
        "seed": seed,
        **attrs.asdict(control),
        **attrs.asdict(setup.rules),
        "versions": setup.kind.versions(),
        **whole,
        "stages": {
            name: success(own, whole["episodes"]) for name, own in zip(setup.suite.stages, stages.tolist(), strict=True)
        },
        "seconds_to_success": float(np.mean(lengths)) / setup.suite.robot.control_hz if lengths else None,
        "mean_jump": float(np.mean(jumps)) if jumps else None,
        "simulator_restarts": arena.restarts,
        "tasks": [{"task": task, "instruction": text, **score(task)} for task, text in enumerate(instructions)],
        "trials": sorted(played, key=lambda episode: (episode["task"], episode["trial"])),
    }
