"""PPO: its numbers beside RLinf's, from `tests/peers_side.py`, and whole runs."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import trainers
from registry import PPO
from robots import UserError
from tests.helpers import ROOT, column, command, outcome, tiny, train, train_args
from trainers.algorithms.ppo.critic import Critic, Targets
from trainers.algorithms.ppo.on_torch import value_loss
from trainers.algorithms.robot_grpo.rollout import Chunk, Rollout

RLINF = {
    name[6:]: own for name, own in np.load(ROOT / "tests/reference/rl/vectors.npz").items() if name[:6] == "rlinf/"
}
MASK = np.arange(6)[:, None] < RLINF["lengths"]
PI05, RUN = "libero_spatial_ppo_pi05", trainers.Run("run")
OPENVLA = ("--algorithm.type=ppo", "--algorithm.group-size=1")


def test_advantages_targets_and_the_value_loss_are_rlinfs():
    config, lengths = (
        tiny(PI05, "--algorithm.max-episode-steps=6", "--algorithm.actions-per-call=1", "--algorithm.huber-delta=0.5"),
        RLINF["lengths"],
    )
    head = SimpleNamespace(served=SimpleNamespace(call=lambda _, features: features[:, 0]))
    placement = SimpleNamespace(total=lambda own: own, options=lambda *_, **__: None, devices=1)
    critic = Critic(SimpleNamespace(config=config, placement=placement, load_other=lambda *_, **__: head), 1)
    chunks = {
        own: [Chunk((), (), np.array([[value]])) for value in RLINF["values"][:length, own]]
        for own, length in enumerate(lengths)
    }
    rewards = {own: RLINF["rewards"][:length, own] for own, length in enumerate(lengths)}
    rollout = critic.judge(
        Rollout(lengths=lengths, advantages=np.ones(5), chunks=chunks, filler=chunks[0][0], metrics={}, rewards=rewards)
    )
    places = np.argwhere(MASK)[:, ::-1].tolist()
    np.testing.assert_allclose(
        [rollout.advantage(*place) for place in places], RLINF["advantages"][MASK], atol=1e-5, rtol=0
    )

    with (
        mock.patch("trainers.algorithms.ppo.critic.update") as update,
        mock.patch("trainers.algorithms.ppo.critic.summarize", return_value=({}, {})),
    ):
        critic.learn(rollout, [(places, MASK.size)], 0)
    targets, new = (
        Targets(*map(torch.tensor, update.call_args.args[2][0])),
        torch.tensor([*RLINF["new"][MASK], 5.0], requires_grad=True),
    )
    np.testing.assert_allclose(targets.target[:-1], RLINF["returns"][MASK], atol=1e-5, rtol=0)
    loss = value_loss(new, targets, config.algorithm)
    np.testing.assert_allclose(loss.item(), RLINF["loss"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(torch.autograd.grad(loss, new)[0], [*RLINF["gradient"][MASK], 0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("entry", "flags"),
    [(PI05, ()), (PI05, ("--model.no-pi05",)), ("libero_90_grpo_openvlaoft", OPENVLA)],
    ids=["pi05", "pi0", "openvla"],
)
def test_only_the_head_trains_in_the_warm_up_and_a_resume_is_exact(entry, flags):
    flags = (*flags, "--algorithm.critic-warmup-steps=2", "--save-interval=1", "--keep-period=1", "--resume-or-start")
    assert train(*flags, "--run-dir=unbroken", "--num-train-steps=4", entry=entry) == 0
    assert [train(*flags, "--run-dir=run", f"--num-train-steps={steps}", entry=entry) for steps in (1, 3, 4)] == [
        0,
        0,
        0,
    ]
    ours, theirs = outcome(RUN), outcome(trainers.Run("unbroken"))
    assert (ours["arrays"], ours["rows"][-1]) == (theirs["arrays"], theirs["rows"][-1])
    first, second, third = (trainers.read_params(f"run/{step}") for step in (1, 2, 3))
    np.testing.assert_equal(first, second)
    assert any((second[name] != third[name]).any() for name in third)
    assert (len(column(RUN, "value_loss")), len(column(RUN, "loss"))) == (4, 2)


def test_a_filter_of_groups_is_refused():
    with pytest.raises(UserError, match="must be None for PPO"):
        PPO(min_group_reward=0.1)


@pytest.mark.slow
def test_two_workers_match_one():
    flags = ("--algorithm.parallel-episodes=3", "--micro-batch-size=4", "--num-train-steps=3")
    result = command(*train_args(*flags, "--run-dir=two", "--cluster.workers=2", "--fsdp-devices=2", entry=PI05))
    assert result.returncode == 0, result.stderr
    assert train(*flags, "--run-dir=run", entry=PI05) == 0
    for name in ("reward", "value_loss", "value_grad_norm", "explained_variance", "grad_norm", "param_norm"):
        np.testing.assert_allclose(column(trainers.Run("two"), name), column(RUN, name), rtol=1e-3, err_msg=name)


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_gains_thirty_points():
    result = command("train", "demo_ppo", "--run-dir=run")
    assert result.returncode == 0, result.stderr
    first, *_, last = column(RUN, "success_rate")
    assert last - first >= 0.3
