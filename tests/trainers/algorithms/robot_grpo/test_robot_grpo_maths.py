"""Credit and losses against the outputs of RLinf's own functions."""

import collections

import attrs
import numpy as np
import pytest
import torch

import registry
from tests.trainers.learners import one_device
from tests.vectors import assert_matches, case
from trainers.algorithms.robot_grpo import credit, sizes
from trainers.algorithms.robot_grpo.rollout import Chunk, Rollout
from trainers.algorithms.robot_grpo.updates import Updater
from trainers.algorithms.training import LearnerTraining
from trainers.backends.interface import Blueprint, RunOptions
from trainers.core.leaves import Leaf

OFT = {
    "reward_coef": 5.0,
    "min_group_reward": 0.5,
    "max_group_reward": 4.5,
    "clip_high": 0.28,
    "reward_level": "action",
}
LEVELS = {
    "emb_oft": OFT | {"log_prob_level": "token"},
    "emb_action": OFT | {"log_prob_level": "action"},
    "emb_pi05": {"min_group_reward": 0.1, "max_group_reward": 0.9},
}


class Table(torch.nn.Module):
    """A policy whose weights are its log-probabilities. A decision is a call and an episode."""

    def __init__(self, weights, blueprint):
        super().__init__()
        self.values = weights["table", None]

    def log_probs(self, decisions):
        return self.values[decisions[:, 0], decisions[:, 1]]


class TableTraining(LearnerTraining):
    """Trains a `Table` in one update. Without momentum and clipping, Adam's first moment is the gradient."""

    step = None

    def __init__(self, settings, log_probs):
        optimizer = registry.AdamW(b1=0.0, clip_gradient_norm=1e9)
        self.config = attrs.evolve(registry.get("demo_grpo"), algorithm=settings, optimizer=optimizer, batch_size=96)
        self.placement, self.leaf = one_device("torch"), Leaf(name="table", slice_shape=log_probs.shape)
        options, state = RunOptions(backend="torch"), {"params": lambda _: [log_probs]}
        blueprint = Blueprint(leaves=[self.leaf], builder=Table, architecture=None, dtype="float32", options=options)
        self.learner = self.placement.backend.learner(blueprint, optimizer, None, state, 0)

    def gradient(self):
        return self.learner.fetch("adam_mu", self.leaf, None)()


@pytest.mark.parametrize(("name", "numbers_in_a_ratio"), [("emb_oft", 1), ("emb_action", 7), ("emb_pi05", 28)])
def test_credit_and_loss(name, numbers_in_a_ratio):
    given = case(name)
    settings = registry.RobotGRPO(episodes_per_step=32, max_episode_steps=12, actions_per_call=4, **LEVELS[name])
    success = given["success"].swapaxes(0, 1).reshape(32, 12).astype(bool)
    lengths, succeeded = np.where(success.any(axis=1), success.argmax(axis=1) + 1, 12), success.any(axis=1)
    if settings.reward_level == "chunk":  # RLinf's defect: it misses a success that is gone by the end of its chunk
        succeeded &= success[np.arange(32), (lengths - 1) // 4 * 4 + 3]
    returns = settings.reward_coef * succeeded.reshape(4, 8)
    advantages = np.concatenate([credit.advantages(group, settings) for group in returns])
    counts = np.zeros((3, 32, 4), bool)
    chunks = collections.defaultdict(list)
    for episode in np.flatnonzero(advantages):
        for call, weights in enumerate(credit.action_weights(lengths[episode], settings)):
            counts[call, episode] = weights > 0
            chunks[episode].append(Chunk(np.array([[call, episode]]), given["old_logp"][call, episode, None]))

    mask = np.broadcast_to(given["rlinf.mask"], counts.shape)
    assert_matches(counts, mask)
    assert_matches(advantages[:, None] * mask, given["rlinf.adv"] * mask)
    assert_matches(lengths, given["rlinf.episode_len"])

    training = TableTraining(settings, given["logp"])
    rollout = Rollout(lengths=lengths, advantages=advantages, chunks=chunks, filler=chunks[episode][0], metrics={})
    metrics = Updater(training=training, micro_batch_size=7).run(rollout, step=0)
    assert_matches(metrics["loss"], given["rlinf.loss"])
    assert_matches(training.gradient(), given["rlinf.grad"])
    assert_matches(metrics["ratio"], given["rlinf.ratio"])
    overcount = 7 if name == "emb_oft" else 1  # RLinf's defect: it divides by the actions, and not by the tokens
    assert_matches(overcount * metrics["clip_fraction"], given["rlinf.clip_fraction"])
    assert_matches(overcount * numbers_in_a_ratio * metrics["approx_kl"], given["rlinf.approx_kl"])


def test_a_lost_episode_is_neither_judged_nor_compared_with():
    settings = registry.RobotGRPO()
    assert not credit.advantages(np.array([1, np.nan, 1, 1]), settings).any()
    assert not credit.advantages(np.array([1, np.nan]), settings).any()
    assert_matches(credit.advantages(np.array([1, np.nan, 0]), settings), [0.5**0.5, 0, -(0.5**0.5)])


def test_the_recipes_have_rlinfs_numbers_of_episodes_and_updates():
    names = [f"libero_{suite}_grpo_pi05" for suite in ("spatial", "object", "goal", "10")] + [
        "libero_90_grpo_openvlaoft"
    ]
    found = [sizes.sizes(registry.get(name)) for name in names]
    assert [size["episodes_per_step"] for size in found] == [512, 512, 512, 512, 4096]
    assert [size["updates_per_step"] for size in found] == [12, 12, 16, 4 * 12, 16]
