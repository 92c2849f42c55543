"""Advantages, losses and gradients against the outputs of verl's and RLinf's own functions."""

import numpy as np
import pytest
import torch

from registry import GRPO
from tests.vectors import assert_matches, case
from trainers.algorithms.grpo.on_torch import policy_loss
from trainers.algorithms.grpo.targets import STATISTICS, Targets
from trainers.algorithms.rl.advantages import group_advantages, token_weights, whitened
from trainers.algorithms.rl.on_torch import kl_estimate
from trainers.models.causal_lm.on_torch.model import score_logits

AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")


def weights_of(mask, aggregation):
    return token_weights(mask.sum(axis=1), aggregation, mask.shape[1])[:, None] * mask


@pytest.mark.parametrize(
    "name", ["adv_g5_binary", "adv_g2_pm5", "adv_g8_real", "adv_g4_tiny_spread", "adv_g1", "adv_ragged"]
)
def test_advantages(name):
    given = case(name)
    mask, ours, plain = given["mask"], np.empty(len(given["score"])), np.empty(len(given["score"]))
    for members in (given["group"] == group for group in set(given["group"])):
        ours[members] = group_advantages(given["score"][None, members])[0]
        plain[members] = group_advantages(given["score"][None, members], divide_by_std=False)[0]
    assert_matches(ours[:, None] * mask, given["verl"])
    if name != "adv_ragged":
        assert_matches(plain[:, None] * mask, given["verl_no_std"])
    if name not in ("adv_ragged", "adv_g1"):  # RLinf gives NaN for a group of one
        assert_matches(ours[:, None] * mask, given["rlinf"])
        assert_matches(whitened(ours, mask.sum(axis=1))[:, None] * mask, given["rlinf_whitened"] * mask)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(("name", "peer"), [("agg", "verl"), ("agg_empty_row", "verl08")])
def test_aggregations(name, peer, aggregation):
    given = case(name)
    assert_matches((given["x"] * weights_of(given["mask"], aggregation)).sum(), given[f"{peer}.{aggregation}"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("loss_sym_dual", GRPO()),
        ("loss_asym_dual", GRPO(clip_high=0.28)),
        ("loss_asym_nodual", GRPO(clip_high=0.28, dual_clip=None)),
    ],
)
def test_losses_gradients_and_statistics(name, settings):
    given = case(name)
    expected = [key.removesuffix(".loss") for key in given if key.endswith(".loss")]
    assert expected
    for key in expected:
        weight = weights_of(given["mask"], key.partition(".")[2])
        log_prob, old, advantage, weight = (
            torch.tensor(x).float().flatten() for x in (given["logp"], given["old_logp"], given["adv"], weight)
        )
        loss, (count, *sums) = policy_loss(
            log_prob.requires_grad_(), old, Targets(advantage, weight, old, old, None), settings
        )
        assert_matches(loss, given[f"{key}.loss"])
        assert_matches(torch.autograd.grad(loss, log_prob)[0], given[f"{key}.grad"].ravel())
    means = {name: total / count for name, total in zip(STATISTICS, sums, strict=True)}
    assert_matches(means["approx_kl"], given["rlinf.approx_kl"])
    assert_matches(means["clip_fraction"], given["rlinf.clip_fraction"])
    assert_matches(means["dual_clip_fraction"], given.get("verl.pg_clipfrac_lower", 0))


@pytest.mark.parametrize("estimator", ["k1", "abs", "k2", "k3"])
def test_kl_estimators(estimator):
    given = case("kl")
    log_prob = torch.tensor(given["logp"], requires_grad=True)
    estimate = kl_estimate(log_prob - torch.tensor(given["ref_logp"]), estimator)
    assert_matches(estimate, given[estimator])
    assert_matches(torch.autograd.grad(estimate.sum(), log_prob)[0], given[f"{estimator}.grad"])


def test_log_probs_and_entropy_at_a_temperature():
    given = case("logits")
    log_prob, entropy = score_logits(torch.tensor(given["logits"]), torch.tensor(given["target"]), 1.6)
    assert_matches(log_prob, given["rlinf.logp"])
    assert_matches(entropy, given["verl.entropy"])


def test_kl_and_entropy_enter_the_loss_with_their_signs():
    ones = torch.ones(2)
    targets = Targets(0 * ones, ones / 2, ones, None, -3 * ones)
    loss, _ = policy_loss(-ones, 5 * ones, targets, GRPO(kl_coef=0.1, kl_estimator="k1", entropy_coef=0.01))
    assert loss == pytest.approx(0.1 * 2 - 0.01 * 5)
