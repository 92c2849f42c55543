"""Losses and gradients against the outputs of verl's and RLinf's own functions."""

import pytest
import torch

from registry import GRPO
from tests.vectors import assert_matches, case
from trainers.algorithms.grpo.on_torch import policy_loss
from trainers.algorithms.grpo.targets import STATISTICS, Targets
from trainers.algorithms.rl.advantages import token_weights

AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")


def weights_of(mask, aggregation):
    return token_weights(mask.sum(axis=1), aggregation, mask.shape[1])[:, None] * mask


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


def test_kl_and_entropy_enter_the_loss_with_their_signs():
    ones = torch.ones(2)
    targets = Targets(0 * ones, ones / 2, ones, None, -3 * ones)
    loss, _ = policy_loss(-ones, 5 * ones, targets, GRPO(kl_coef=0.1, kl_estimator="k1", entropy_coef=0.01))
    assert loss == pytest.approx(0.1 * 2 - 0.01 * 5)
