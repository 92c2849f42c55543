"""GRPO on robot policies, in the built-in simulator."""

import contextlib
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import registry
import trainers
from robots.catalog import LIBERO
from tests.helpers import column, command, outcome, read_until, request_for, slow_on_jax, start, tiny, train, train_args
from tests.trainers.learners import one_device
from trainers.algorithms.robot_grpo.training import RobotGRPOTraining
from trainers.launch.preflight import Preflight
from trainers.system import host

PI05, OFT = "libero_spatial_grpo_pi05", "libero_90_grpo_openvlaoft"
NO_EVALUATION = "--algorithm.eval-episodes=0"
RUN = trainers.Run("run")


def assert_close(run, other):
    for name in ("reward", "episode_steps", "trained_chunks", "loss", "grad_norm", "param_norm", "success_rate"):
        np.testing.assert_allclose(column(run, name), column(other, name), rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("entry", [PI05, OFT])
@pytest.mark.slow
def test_resuming_is_exact_and_how_the_work_is_split_changes_only_rounding(entry):
    def run(name, *flags):
        return trainers.train(tiny(entry, f"--run-dir={name}", "--eval-interval=1", *flags))

    straight = run("straight")
    run("resumed", "--num-train-steps=1")
    assert outcome(run("resumed", "--resume")) == outcome(straight)
    assert_close(run("split", "--micro-batch-size=5", "--algorithm.parallel-episodes=3"), straight)


@pytest.mark.parametrize("flags", [(PI05,), (PI05, "--model.no-pi05"), (OFT, "--algorithm.actions-per-call=5")])
def test_the_update_scores_what_was_sampled(flags):
    run = trainers.train(tiny(*flags, "--batch-size=1000", NO_EVALUATION))
    np.testing.assert_allclose(column(run, "ratio"), 1, atol=1e-4)
    np.testing.assert_allclose(column(run, "approx_kl"), 0, atol=1e-5)
    assert min(column(run, "grad_norm")) > 0


@pytest.mark.parametrize("entry", [PI05, OFT])
def test_updates_make_the_better_episodes_likelier(entry):
    flags = ("--batch-size=1000", "--num-train-steps=1", "--lr-schedule.peak-lr=1e-4", NO_EVALUATION)
    once, twice = (
        trainers.train(tiny(entry, *flags, f"algorithm.passes_per_rollout={n}", f"run_dir={n}")) for n in (1, 2)
    )
    assert twice.latest["loss"] < once.latest["loss"] - 1e-4


def test_groups_share_a_start_episodes_stop_at_success_and_flat_groups_are_dropped():
    config = tiny(OFT, "--algorithm.reward-noise=0", "--algorithm.episodes-per-step=48")
    with contextlib.closing(
        RobotGRPOTraining(Preflight(config, fetch=True).ingredients, one_device("torch"))
    ) as training:
        rollout, starts = training._collector.collect(0), training._collector.starts(0)
        assert not set(starts) & set(training._collector.starts(1))
    assert len(set(starts)) == 12
    assert starts == [start for start in starts[::4] for _ in range(4)]
    assert sorted(start.task for start in starts[:12:4]) == [0, 1, 2]  # all before any repeats

    assert 0 < rollout.metrics["flat_group_share"] < 1
    assert sorted(rollout.chunks) == np.flatnonzero(rollout.advantages).tolist()
    assert rollout.lengths[rollout.advantages > 0].min() < 24
    for episode, chunks in rollout.chunks.items():
        assert len(chunks) == -(-rollout.lengths[episode] // 8)
        assert chunks[0].decisions.scene.image.dtype == np.uint8
        np.testing.assert_array_equal(
            chunks[0].decisions.scene.image, rollout.chunks[episode // 4 * 4][0].decisions.scene.image
        )


@slow_on_jax
def test_it_starts_from_a_supervised_checkpoint_and_its_result_is_served(backend, capsys):
    supervised = trainers.train(tiny("pi05_libero", f"--backend={backend}"))
    weights = f"--weight-loader.params-path={supervised.path}"
    assert train(weights, "--data.use-delta-joint-actions", entry=PI05) == 2
    assert "Pass --data.use-delta-joint-actions=false." in capsys.readouterr().err

    run = trainers.train(tiny(PI05, weights, NO_EVALUATION))
    before, after = trainers.read_params(supervised.path), trainers.read_params(run.path)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if not name.startswith("PaliGemma") or "_1/" in name.partition("llm")[2]}
    [own], [theirs] = (list(done.checkpoint.glob("assets/**/norm_stats.json")) for done in (run, supervised))
    assert own.read_bytes() == theirs.read_bytes()

    policy, request, noise = trainers.load_policy(run.path, "torch"), request_for(LIBERO), np.ones((10, 32))
    in_three_steps = policy.model.sample_actions(policy.batch_of([request]), noise=noise[None], num_steps=3)
    np.testing.assert_allclose(policy.outputs([request], noise=noise[None])[0]["actions"], in_three_steps[0], atol=1e-5)
    assert policy.infer(request)["actions"].shape == (10, 7)


def test_mistakes_come_together(capsys, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**30)
    flags = ("--backend=jax", "--algorithm.actions-per-call=9", "--model.temperature=0", "--data.robot=pointer")
    assert train(*flags, "--algorithm.episodes-per-step=400000", entry=OFT) == 2
    said = capsys.readouterr().err
    for fix in (
        "--backend torch",
        "per-call 8",
        "temperature 1.6",
        "--data.robot libero",
        "--algorithm.episodes-per-step",
    ):
        assert fix in said
    assert not Path("checkpoints").exists()
    with pytest.raises(registry.ConfigError, match="group_size must be at least 2 and divide"):
        tiny(OFT, "--algorithm.group-size=3")
    with pytest.raises(registry.ConfigError, match="'supervised' does not go with a 'openvla_oft' model"):
        tiny(OFT, "--algorithm.type=supervised")


@pytest.mark.slow
@pytest.mark.long
def test_kills_of_the_trainer_and_of_a_simulator_and_a_signal_leave_no_mark():
    flags = ("--resume-or-start", "--num-train-steps=9", "--save-interval=2", "--algorithm.episodes-per-step=256")
    flags += ("--algorithm.parallel-episodes=32", "--batch-size=400", "--num-workers=1")
    for number in (signal.SIGKILL, signal.SIGTERM):
        with start(*flags, "--run-dir=run", entry="demo_grpo") as process:
            read_until(process, "grad_norm")
            psutil.Process(process.pid).children()[0].kill()
            read_until(process, "It was restarted")
            read_until(process, "grad_norm")
            time.sleep(0.05)
            process.send_signal(number)
            process.communicate(timeout=60)
    assert (process.returncode, RUN.steps[-1]) == (143, RUN.latest["step"])
    assert (
        train(*flags, "--run-dir=run", entry="demo_grpo") == train(*flags, "--run-dir=unbroken", entry="demo_grpo") == 0
    )
    ours, unbroken = outcome(RUN), outcome(trainers.Run("unbroken"))
    assert sum(row.pop("simulator_restarts", 0) for row in ours["rows"]) >= 1
    assert not sum(row.pop("simulator_restarts", 0) for row in unbroken["rows"])
    assert ours == unbroken


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("entry", ["demo_grpo", OFT])
def test_two_workers_match_one(entry):
    flags = ("--algorithm.parallel-episodes=3", "--micro-batch-size=4")
    result = command(*train_args(*flags, "--run-dir=two", "--cluster.workers=2", "--fsdp-devices=2", entry=entry))
    assert result.returncode == 0, result.stderr
    assert_close(trainers.Run("two"), trainers.train(tiny(entry, *flags)))


@pytest.mark.slow
def test_the_demo_gains_thirty_points():
    result = command("train", "demo_grpo", "--run-dir=run")
    assert result.returncode == 0, result.stderr
    first, *_, last = column(RUN, "success_rate")
    assert last - first >= 0.3
