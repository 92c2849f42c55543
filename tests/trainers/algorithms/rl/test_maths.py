"""Advantages and KL estimators against the outputs of verl's and RLinf's own functions."""

import numpy as np
import pytest
import torch

from tests.vectors import assert_matches, case
from trainers.algorithms.rl.advantages import group_advantages, whitened
from trainers.algorithms.rl.on_torch import kl_estimate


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


@pytest.mark.parametrize("estimator", ["k1", "abs", "k2", "k3"])
def test_kl_estimators(estimator):
    given = case("kl")
    log_prob = torch.tensor(given["logp"], requires_grad=True)
    estimate = kl_estimate(log_prob - torch.tensor(given["ref_logp"]), estimator)
    assert_matches(estimate, given[estimator])
    assert_matches(torch.autograd.grad(estimate.sum(), log_prob)[0], given[f"{estimator}.grad"])
