"""`trainbook eval --sim`: a policy's success on each task of a suite."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from rich.progress import MofNCompleteColumn

from robots.datasets.video import write_video
from trainers.core.sharding import Team
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.evaluation import evaluation, success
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
    actions_per_call: int,
) -> dict[str, Any]:
    """Play `trials` episodes of each task, and write the first `videos` of each into `folder` as videos."""
    tasks, played = len(instructions), []
    with (
        contextlib.closing(Arena(setup, Team(), lambda own: own)) as arena,
        console.progress_bar(MofNCompleteColumn()) as bar,
    ):
        episodes = evaluation(
            arena, policy, trials * tasks, seed=seed, actions_per_call=actions_per_call, filmed=range(videos * tasks)
        )
        for episode in bar.track(episodes, total=trials * tasks, description=setup.suite.name):
            trial, task = divmod(episode.number, tasks)
            video = f"videos/task{task:03}_trial{trial:02}_{episode.ending}.mp4" if episode.frames else None
            if video:
                write_video(folder / video, episode.frames, setup.suite.frames_per_second)
            how = {"ending": episode.ending, "unusable_answer": episode.had_no_answer, "steps": episode.steps}
            played.append({"task": task, "trial": trial, **how, "video": video})

    def score(task: int | None) -> dict[str, Any]:
        own = [episode for episode in played if task in (None, episode["task"])]
        successes, lost = (sum(episode["ending"] == ending for episode in own) for ending in ("success", "lost"))
        unusable = sum(bool(episode["unusable_answer"]) for episode in own)
        return success(successes, len(own) - lost) | {"lost_episodes": lost, "unusable_answers": unusable}

    return {
        "simulator": setup.suite.name,
        "seed": seed,
        "actions_per_call": actions_per_call,
        **attrs.asdict(setup.rules),
        "versions": setup.kind.versions(),
        **score(None),
        "simulator_restarts": arena.restarts,
        "tasks": [{"task": task, "instruction": text, **score(task)} for task, text in enumerate(instructions)],
        "trials": sorted(played, key=lambda episode: (episode["task"], episode["trial"])),
    }
