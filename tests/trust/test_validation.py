"""Held-out data that stays, and a metric that compares."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import trainers
from tests.helpers import tiny
from trainers.data.split import held_out
from trainers.models.pi0.spec import FlowSpec
from trainers.runs import wandb_agent

SWEEP = """
command: [train, pick, --num-train-steps=1]
method: grid
metric: {name: METRIC}
parameters:
  seed: {values: [0, 1]}
  data.use_delta_joint_actions: {values: [true, false]}
"""


def episodes_of(root):
    tables = [pq.read_table(file).to_pydict() for file in sorted(Path(root).glob("data/*/*.parquet"))]
    columns = {
        key: np.concatenate([own[key] for own in tables]) for key in ("episode_index", "observation.state", "action")
    }
    numbers = columns.pop("episode_index")
    return [[values[numbers == number] for values in columns.values()] for number in np.unique(numbers)]


def held_out_of(name):
    return trainers.Run(f"checkpoints/pick/{name}").launches[0]["val_episodes"]


@pytest.mark.parametrize("fraction", [0.05, 0.1, 1 / 3, 0.5, 0.9])
def test_under_a_split_seed_no_episode_moves_another(fraction):
    rng = np.random.default_rng(0)
    for split_seed in range(20):
        every = held_out(range(200), fraction, 0, split_seed)
        assert abs(len(every) - 200 * fraction) <= 1
        assert every[0] < 5
        some = sorted(rng.choice(200, rng.integers(1, 200), replace=False).tolist())
        assert held_out(some, fraction, int(rng.integers(99)), split_seed) == [own for own in every if own in some]
    assert held_out(range(200), fraction, 0, 1) != held_out(range(200), fraction, 0, 2)


def test_a_split_can_be_pinned_and_a_diff_says_when_it_moves(book):
    book.train("a", "--data.split-seed=3")
    trained_on = min(set(range(10)) - set(held_out_of("a")))
    book.train("b", "--data.split-seed=3", "--seed=1", f"--data.exclude-episodes={trained_on}")
    book.train("c", "--data.val-episodes", 7, 2)
    assert (held_out_of("b"), held_out_of("c")) == (held_out_of("a"), [2, 7])
    assert book.json("eval", "pick/c")["episodes"] == [2, 7]
    assert "Warning" not in book("runs", "a", "b", "--metric=val_action_error")
    assert "they hold out different data" in book("runs", "a", "c", "--metric=val_action_error")
    assert "Episode 2 is not among" in book.train("d", "--data.val-episodes=2", "--data.exclude-episodes=2", status=2)

    Path("less.json").write_text(json.dumps(book.json("show", "pick", "--data.exclude-episodes=0")))
    assert "val_loss is not comparable" in book("diff", "pick", "less.json")


def test_statistics_leave_the_held_out_frames_out(book):
    book.train("a", "--data.val-episodes", 0, 1, 2)
    states = np.concatenate([state for state, _ in episodes_of("recordings/stack_cups")[3:]])
    stored = json.loads(Path("assets/pick/stack_cups/norm_stats.json").read_text())["norm_stats"]["state"]
    assert stored["mean"] == pytest.approx(states.mean(axis=0), abs=1e-6)


def test_a_sweep_says_before_its_first_trial_what_cannot_be_ranked(book):
    for metric, warning in {
        "val_loss": "normalised differently (data.use_delta_joint_actions). Use val_action_error",
        "success_rate": "No trial will log success_rate",
        "eval/loss": "No trial will log eval/loss",
    }.items():
        Path("s.yaml").write_text(SWEEP.replace("METRIC", metric))
        assert warning in " ".join(book("sweep", "s.yaml", "--dry-run").split())
    Path("s.yaml").write_text(SWEEP.replace("METRIC", "val_action_error"))
    assert "Warning" not in book("sweep", "s.yaml", "--dry-run")


@pytest.mark.slow
def test_trials_share_one_split_and_no_file_of_different_statistics(book):
    Path("s.yaml").write_text(SWEEP.replace("METRIC", "val_loss"))
    report = book.json("sweep", "s.yaml")
    runs = [trainers.Run(trial["path"]) for trial in report["trials"]]
    assert len({tuple(run.launches[0]["val_episodes"]) for run in runs}) == 1
    assert "not comparable" in report["warnings"][0]
    assert len({file.read_bytes() for file in Path("assets").rglob("norm_stats.json")}) == 2
    table = book("runs", "s-*", "--plot=curves.svg")
    assert ("val_loss is not comparable" in table, "val_action_error is not" in table) == (True, False)
    assert "data.use_delta_joint_actions=true, seed=1" in Path("curves.svg").read_text()


def test_the_trials_of_wandbs_agent_share_a_split_too(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "s"), monkeypatch.setenv("WANDB_RUN_ID", "r")
    assert wandb_agent.as_trial(tiny("demo", "seed=5")).data.split_seed == 0
    assert wandb_agent.as_trial(tiny("demo", "data.split_seed=5")).data.split_seed == 5


@pytest.mark.parametrize("answer", ["stay", "recorded"])
def test_the_action_error_is_that_of_the_parquet_files_whatever_the_model_sees(book, monkeypatch, answer):
    episodes, horizon = [episodes_of("recordings/stack_cups")[number] for number in (1, 4)], 5
    states, actions = map(np.concatenate, zip(*episodes, strict=True))
    steps = [np.minimum(np.arange(len(own))[:, None] + np.arange(horizon), len(own) - 1) for _, own in episodes]
    recorded = np.concatenate([own[chunk] for (_, own), chunk in zip(episodes, steps, strict=True)])
    answers = recorded if answer == "recorded" else states[:, None].repeat(horizon, axis=1)
    inside = np.concatenate([np.arange(len(own))[:, None] + np.arange(horizon) < len(own) for _, own in episodes])
    expected = np.mean(np.sqrt(np.square(answers - recorded)[inside].mean(axis=0)) / actions.std(axis=0))
    assert (expected > 0.1) == (answer == "stay")

    def predict(spec, network, batch, noise, **_):
        """The answers as this run's model would have to give them."""
        stats = json.loads(next(Path("assets").rglob("norm_stats.json")).read_text())["norm_stats"]

        def normalised(values, key):
            own = {name: np.array(value) for name, value in stats[key].items()}
            if spec.model.uses_quantiles:
                return 2 * (values - own["q01"]) / (own["q99"] - own["q01"] + 1e-6) - 1
            return (values - own["mean"]) / (own["std"] + 1e-6)

        seen = batch["state"][:, None, : states.shape[1]]
        rows = np.abs(seen - normalised(states, "state")).sum(axis=2).argmin(axis=1)
        relative = np.array(spec.config.data.robot.delta_mask) * spec.config.data.use_delta_joint_actions
        return {"actions": normalised(answers[rows] - relative * states[rows, None], "actions")}

    monkeypatch.setattr(FlowSpec, "predict", predict)
    for delta, normalization in itertools.product((True, False), ("z_score", "quantile")):
        config = tiny(
            "pi05_lerobot",
            *("data.repo_id=./recordings/stack_cups", "data.val_episodes=[1,4]", f"model.action_horizon={horizon}"),
            *(f"data.use_delta_joint_actions={delta}", f"model.normalization={normalization}"),
            *("num_train_steps=1", "overwrite=True"),
        )
        assert trainers.train(config).metrics[0]["val_action_error"] == pytest.approx(expected, abs=1e-5)
