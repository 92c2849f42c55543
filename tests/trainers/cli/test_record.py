"""Recording a simulator's expert, and playing with stages and an ensemble."""

from pathlib import Path

import numpy as np
import pytest

import trainers
from robots import UserError, suites
from robots.catalog import POINTER
from robots.ensemble import Ensemble
from robots.sim import Simulator, Transition
from tests.extensions import lab
from tests.helpers import column, open_dataset, tiny
from trainers.cli import main
from trainers.core.sharding import Team
from trainers.data.demonstrations import record
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.control import Control
from trainers.inference.simulation.evaluation import evaluation
from trainers.inference.simulation.setup import setup_of


class Lottery(Simulator):
    """The start is a number from 0 to 3, which the second step shows as the stage. 3 is a success."""

    instructions, expert_steps, side = ("draw",), 4, 8

    def reset(self, task, rng, state=0):
        self.drawn, self.steps = int(rng.integers(4)), 0
        self.picture = np.zeros((self.side, self.side, 3), np.uint8)

    def observe(self):
        self.picture[:] = 40 * self.steps
        return {"state": np.array([self.drawn, self.steps]), "image": self.picture, "prompt": "draw"}

    def step(self, action):
        self.steps += 1
        if self.drawn == 3 and self.steps >= 2:
            return Transition(1.0, "success", stage=3)
        return Transition(timed_out=self.steps >= 3, stage=self.drawn * (self.steps == 2))

    def render(self):
        return self.picture

    def expert_action(self):
        return np.array([self.steps, 1.0])


@pytest.fixture(autouse=True)
def lottery():
    with lab.inside("."):
        suites.register(suites.Suite(name="lottery", simulator=Lottery, robot=POINTER, stages=("one", "two", "three")))
        yield


def test_only_successes_are_kept_to_the_scripts_end_and_large_pictures_become_videos(monkeypatch):
    monkeypatch.setattr(Lottery, "side", 160)
    record(suites.suite("lottery"), Path("data"), 5, processes=0)
    dataset = open_dataset("data")
    assert dataset.state.tolist() == [[3, 0], [3, 1], [3, 2], [3, 3]] * 5
    assert len(list(Path("data").rglob("*.mp4"))) == 5
    greys = [dataset.picture("observation.images.image", row).mean() for row in range(20)]
    np.testing.assert_allclose(greys, [0, 40, 80, 120] * 5, atol=2)


def test_a_recording_depends_on_its_seed_and_not_on_its_processes():
    def recorded(folder, *flags):
        assert main(["record", "reach", folder, "--episodes=7", *flags]) == 0
        return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*.*")}

    Path("b").mkdir()
    assert recorded("a", "--parallel=1") == recorded("b", "--parallel=2") != recorded("c", "--parallel=1", "--seed=1")


@pytest.mark.parametrize(
    ("simulator", "folder", "said"),
    [("reach", "full", "exists already"), ("raech", "new", "reach"), ("libero_10", "new", "no scripted expert")],
)
def test_what_cannot_be_recorded_is_refused(simulator, folder, said, capsys):
    Path("full/file").mkdir(parents=True)
    assert main(["record", simulator, folder]) == 2
    assert said in capsys.readouterr().err
    assert [path.name for path in Path().rglob("*")] == ["full", "file"]


def test_an_expert_that_never_succeeds_leaves_nothing(monkeypatch):
    monkeypatch.setattr(Lottery, "step", lambda self, action: Transition(outcome="failure"))
    with pytest.raises(UserError, match="failed 50 times in a row"):
        trainers.train(tiny("demo", "--data.repo-id=builtin:lottery"))
    assert not list(Path().rglob("*.parquet"))


def test_an_evaluation_counts_the_highest_stage_of_each_episode(monkeypatch):
    drawn, reset = [], Lottery.reset
    monkeypatch.setattr(Lottery, "reset", lambda self, *args: (reset(self, *args), drawn.append(self.drawn)))
    run = trainers.train(tiny("demo", "--algorithm.simulator=lottery", "--algorithm.eval-episodes=20"))
    played = np.array(drawn[-32:-12])  # the last twelve are filmed
    rates = [column(run, f"{name}_rate")[-1] for name in ("one", "two", "three", "success")]
    assert rates == [(played >= stage).mean() for stage in (1, 2, 3, 3)]
    assert len(set(rates)) == 3


@pytest.mark.parametrize("count", [1, 2])
def test_an_ensemble_weighs_the_oldest_prediction_most(count):
    chunks, ensemble = np.random.default_rng(0).random((9, 5, 2)), Ensemble(0.3)
    found = np.concatenate([ensemble.add(chunk) or ensemble.take(count) for chunk in chunks])
    for step, action in enumerate(found):
        said = [chunk[step - count * call] for call, chunk in enumerate(chunks) if 0 <= step - count * call < 5]
        weights = np.exp(-0.3 * np.arange(len(said)))
        np.testing.assert_allclose(action, weights @ said / weights.sum())


def test_an_evaluation_keeps_an_ensemble_for_each_episode(monkeypatch):
    run = trainers.train(tiny("demo", "--algorithm.simulator=lottery", "--algorithm.parallel-episodes=2"))
    policy, seen, step = trainers.load_policy(run, "torch"), set(), Lottery.step
    monkeypatch.setattr(policy, "outputs", lambda requests, noise: [own["state"] for own in requests])
    monkeypatch.setattr(policy, "actions_from", lambda state: np.tile(state, (4, 1)))
    monkeypatch.setattr(
        Lottery, "step", lambda self, action: seen.add((self.drawn, self.steps, *action)) or step(self, action)
    )
    arena = Arena(setup_of(run.config), Team(), lambda own: own)
    assert len(list(evaluation(arena, policy, 12, seed=0, control=Control(actions_per_call=1, ensemble=0.0)))) == 12
    assert len(seen) > 6
    assert all((x, y) == (drawn, steps / 2) for drawn, steps, x, y in seen)
