"""Simulators in workers, their faults, and `trainbook eval --sim`."""

import contextlib
import ctypes.util
import functools
import importlib.util
import itertools
import json
import os
import signal
import time
from pathlib import Path

import attrs
import av
import numpy as np
import pytest

import trainers
from robots import sim
from robots.fast_codec import UndecodableError
from robots.sim.reach import Reach
from robots.suites import SUITES
from tests.helpers import column, outcome, tiny, train
from trainers.algorithms.evaluation import RunEvaluation
from trainers.cli import main
from trainers.core.sharding import Team
from trainers.errors import RunFailedError
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.evaluation import success
from trainers.inference.simulation.pool import Start
from trainers.inference.simulation.setup import Setup


def play(fault=None, *, times=1, tasks=(1,), processes=3):
    """Six episodes in three slots. `fault` is called in the worker at the second step of an episode of those tasks."""

    class Faulty(Reach):
        def step(self, action):
            if fault and self._target in tasks and self._steps == 1 and len(list(Path().glob("fault*"))) < times:
                Path(f"fault{os.getpid()}").touch()
                fault()
            return super().step(action)

    class FaultySetup(Setup):
        make = functools.partial(Faulty, SUITES["reach"], sim.Rules())

    def act(turns):
        return [turn and turn.request["state"][None] + [0.2, 0.1 * turn.episode.calls] for turn in turns]

    setup = FaultySetup(suite=SUITES["reach"], rules=sim.Rules(), slots=3, processes=processes, seconds=6)
    starts = [Start(task=number % 3, state=0, seed=number, filmed=True) for number in range(6)]
    with contextlib.closing(Arena(setup, Team(), lambda own: own)) as arena:
        episodes = sorted(arena.play(starts, act), key=lambda episode: episode.number)
    return [(episode.ending, episode.steps, np.sum(episode.frames)) for episode in episodes], arena.restarts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "ended with status -11. It was restarted."),
        (lambda: time.sleep(600), "no answer within 6 s. It was restarted."),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero. It was restarted."),
    ],
)
def test_a_simulator_that_fails_is_restarted_and_its_episodes_end_as_they_would_have(caplog, fault, said):
    episodes, restarts = play(fault, processes=1)
    assert (episodes, restarts) == (play(processes=0)[0], 1)
    assert said in caplog.text


def test_an_episode_that_always_breaks_its_simulator_is_lost_and_not_a_failure():
    episodes, restarts = play(lambda: os._exit(3), times=100)
    assert [ending == "lost" for ending, *_ in episodes] == [False, True, False] * 2
    assert (episodes[::3], restarts) == (play(processes=0)[0][::3], 6)


def test_a_simulator_that_never_works_fails_the_run():
    with pytest.raises(RunFailedError, match=r"3 times on each of 6 episodes in a row.*status 3"):
        play(lambda: os._exit(3), times=100, tasks=(0, 1, 2), processes=1)


def test_what_libero_lacks_comes_with_its_install_line(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *args: name != "libero" and find_spec(name, *args))
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: name != "OSMesa")
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert train("--algorithm.simulator=libero_goal") == main(["eval", "nowhere", "--sim", "libero_goal"]) == 2
    said = capsys.readouterr().err
    assert said.count("pip install '.[sim]'") == said.count("apt-get install libosmesa6`") == 2
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.slow
def test_a_signal_does_not_wait_for_an_evaluation_which_is_made_up_for(monkeypatch, step):
    def signal_first(self):
        if not next(countdown):
            signal.raise_signal(signal.SIGTERM)
        return metrics(self)

    flags, run = ("--eval-interval=1", "--resume-or-start"), trainers.Run("run")
    metrics, countdown = RunEvaluation.metrics, itertools.count(step, -1)
    monkeypatch.setattr(RunEvaluation, "metrics", signal_first)
    assert train(*flags, "--run-dir=run", entry="demo") == 143
    assert (run.state, run.steps[-1], column(run, "step")) == ("stopped", step, list(range(step)))
    for folder in ("run", "run", "unbroken"):
        assert train(*flags, f"--run-dir={folder}", entry="demo") == 0
    ours, unbroken = outcome(run), outcome(trainers.Run("unbroken"))
    assert (ours["rows"], ours["arrays"]) == (unbroken["rows"], unbroken["arrays"])


def test_the_interval_is_wilsons():
    np.testing.assert_allclose(success(45, 50)["interval"], [0.7864, 0.9565], atol=1e-4)
    np.testing.assert_allclose(success(0, 10)["interval"], [0, 0.2775], atol=1e-4)
    assert success(0, 0)["success_rate"] is None


@pytest.mark.slow
def test_a_run_evaluates_at_its_interval_and_eval_reports_each_task(capsys):
    config = tiny("demo", "--eval-interval=1", "--algorithm.eval-episodes=30", "--algorithm.parallel-episodes=7")
    run = trainers.train(attrs.evolve(config, num_workers=1))
    assert len(column(run, "success_rate")) == 3
    capsys.readouterr()

    line = ["eval", str(run.path), "--sim", "reach", "--trials", "10", "--backend", "torch", "--seed", "42"]
    assert main([*line, "--videos", "2", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads(Path("eval_reach/results.json").read_text())
    assert 0 < report["success_rate"] == run.latest["success_rate"]
    assert [(task["instruction"], task["episodes"]) for task in report["tasks"]] == [
        (text, 10) for text in Reach.instructions
    ]
    filmed = [trial for trial in report["trials"] if trial["video"]]
    assert [trial["trial"] for trial in filmed] == [0, 1] * 3
    for trial in filmed:
        with av.open(f"eval_reach/{trial['video']}") as video:
            assert len(list(video.decode())) == trial["steps"] + 1

    assert main([*line, "--out", "again"]) == 0
    assert f"{report['successes']}/30" in capsys.readouterr().out
    for more, said in (
        (["--out", "again"], "holds an earlier evaluation"),
        (["--out", "new", "--sim", "reach_as_libero"], "has the robot libero, and the policy pointer"),
        (["--data", "somewhere"], "--data: only for replaying"),
    ):
        assert main([*line, *more]) == 2
        assert said in capsys.readouterr().err


def test_episodes_that_end_on_an_unusable_answer_are_told_from_other_failures(monkeypatch, capsys):
    def never_decodes(*_):
        raise UndecodableError("No chunk.")

    monkeypatch.setattr(trainers.Policy, "actions_from", never_decodes)
    run = trainers.train(tiny("demo", "--num-train-steps=1", "--data.expert-episodes=2"))
    assert column(run, "unusable_answers") == [4, 4]
    assert main(["eval", str(run.path), "--sim=reach", "--trials=1", "--backend=torch", "--settle-steps=15"]) == 0
    assert "3 of 3 episodes ended as failures on an answer that could not be decoded" in capsys.readouterr().out
    report = json.loads(Path("eval_reach/results.json").read_text())
    assert (report["unusable_answers"], report["tasks"][0]["unusable_answers"], report["settle_steps"]) == (3, 1, 15)
