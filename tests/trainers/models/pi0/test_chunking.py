"""Real-time chunking: guidance, and training with prefixes."""

import numpy as np
import pytest
import torch

import trainers
from robots import DataError, catalog
from tests.helpers import ask_lerobot, batches_of, needs_lerobot, request_for, slow_on_jax, tiny
from trainers.core.guidance import Guidance
from trainers.models.pi0 import inputs
from trainers.models.pi0.chunking import Guide

HORIZON, STEPS = 10, 10
NOISE = np.random.default_rng(0).standard_normal((HORIZON, 32))
REQUEST = request_for(catalog.ALOHA)
REMAINING = REQUEST["state"] + np.random.default_rng(1).uniform(-0.2, 0.2, (6, 14))
GUIDED = REQUEST | {"remaining_actions": REMAINING, "delay_steps": 2}


def trained(entry, *flags):
    """pi0.5's gates start at 0, and so hide the time. A few large steps open them."""
    return trainers.train(
        tiny(entry, f"--model.action-horizon={HORIZON}", "--lr-schedule.peak-lr=3e-2", "--ema-decay=None", *flags)
    )


def test_masks_and_gains_are_the_papers():
    def weights(mask):
        return Guidance(mask=mask).weights(np.array([6, 0]), np.array([2, 0]), 10)

    np.testing.assert_allclose(weights("exp")[0], [1, 1, 0.5706, 0.2871, 0.1145, 0.0258, 0, 0, 0, 0], atol=5e-5)
    np.testing.assert_allclose(weights("linear")[0], [1, 1, 0.8, 0.6, 0.4, 0.2, 0, 0, 0, 0], atol=1e-7)
    assert [weights(mask).sum(axis=1).tolist() for mask in ("zeros", "ones")] == [[2, 0], [6, 0]]
    np.testing.assert_allclose(Guidance().gains(inputs.sampler_times(5)), [5, 4.25, 2.1667, 2.1667, 4.25], atol=1e-4)


@pytest.mark.slow
@needs_lerobot
def test_without_the_jacobian_guidance_is_lerobots():
    (x, velocity, actions), times = np.random.default_rng(0).normal(size=(3, 1, 10, 4)), inputs.sampler_times(10)
    np.savez("case.npz", x, velocity, actions[:, :6])
    answers = ask_lerobot("steered", "case.npz")
    assert len(answers) == 4
    for mask, wanted in answers.items():
        guidance = Guidance(mask=mask)
        guide = Guide(actions, guidance.weights(np.array([6]), np.array([2]), 10)[..., None])
        found = [guide.steered(x, velocity, None, *step) for step in zip(times, guidance.gains(times), strict=True)]
        np.testing.assert_allclose(found, wanted, atol=1e-4, err_msg=mask)


def by_the_paper(policy, jacobian):
    """In the paper's own time, which runs from noise at 0 to actions at 1."""
    batch, module = policy.batch_of([GUIDED]), policy.model.network._runner.module
    seen = inputs.observe(batch, policy.spec.shape_for(batch), policy.spec.architecture)
    seen = torch.utils._pytree.tree_map(torch.from_numpy, seen)
    context, x = module.context(seen), torch.tensor(NOISE[None], dtype=torch.float32)
    target = torch.tensor(batch["guide"]["actions"], dtype=torch.float32)
    mask = torch.tensor([1, 1, *(c * np.expm1(c) / np.expm1(1) for c in (0.8, 0.6, 0.4, 0.2)), 0, 0, 0, 0]).float()
    for tau in np.arange(STEPS) / STEPS:
        timing = module.timing(torch.from_numpy(inputs.embed_time(np.array([1 - tau]), policy.spec.architecture)))

        def estimate(point, timing=timing, tau=tau):
            return point - (1 - tau) * module.velocity(seen, context, point, timing)

        clean, pull_back = torch.func.vjp(estimate, x)
        error, r_squared = mask[:, None] * (target - clean), (1 - tau) ** 2 / (tau**2 + (1 - tau) ** 2)
        gain = min(STEPS, (1 - tau) / (tau * r_squared)) if tau else STEPS
        x = x + ((clean - x) / (1 - tau) + gain * (pull_back(error)[0] if jacobian else error)) / STEPS
    return x[0].detach().numpy()


@slow_on_jax
@pytest.mark.parametrize("entry", ["pi0_aloha", "pi05_aloha"])
def test_guidance_is_the_papers_and_a_zero_mask_changes_nothing(entry, backend):
    run = trained(entry)
    policy, direct = trainers.load_policy(run, backend), trainers.load_policy(run, "torch")
    plain, found = policy.outputs([REQUEST], noise=NOISE[None])[0]["actions"], []
    for jacobian in (True, False):
        policy.guidance = Guidance(jacobian=jacobian)
        guided, beside = (own["actions"] for own in policy.outputs([GUIDED, REQUEST], noise=np.stack([NOISE] * 2)))
        np.testing.assert_allclose(guided, by_the_paper(direct, jacobian), atol=2e-4)
        np.testing.assert_allclose(beside, plain, atol=1e-5)
        found.append(guided)
    assert np.abs(found[0] - found[1]).max() > 1e-2
    # The remaining actions are the robot's, whatever deltas and conventions the model has.
    np.testing.assert_allclose(policy.infer(GUIDED, noise=NOISE)["actions"][:2], REMAINING[:2], atol=0.05)


@slow_on_jax
@pytest.mark.parametrize("entry", ["pi0_aloha", "pi05_aloha"])
def test_a_model_trained_with_prefixes_continues_them_and_serves_plain_requests(entry, backend):
    run = trained(entry, "--model.max-delay=3", f"--backend={backend}")
    policy, noise = trainers.load_policy(run, backend), np.stack([NOISE] * 2)
    continued, beside = policy.infer_batch([GUIDED, REQUEST], noise=noise)
    np.testing.assert_allclose(continued[:2], REMAINING[:2], atol=1e-5)
    np.testing.assert_allclose(beside, policy.infer(REQUEST, noise=NOISE)["actions"], atol=1e-5)
    np.testing.assert_allclose(
        continued, trainers.load_policy(run, "torch").infer(GUIDED, noise=NOISE)["actions"], atol=1e-4
    )
    assert np.abs(continued - beside)[2:].max() > 1e-4
    with pytest.raises(DataError, match="delay_steps must be a whole number from 0 to 3"):
        policy.infer(GUIDED | {"delay_steps": 4})


def test_a_prefix_is_clean_and_leaves_a_step_in_the_loss():
    flags = ("--model.action-horizon=10", "--algorithm.mask-padded-steps", "--algorithm.no-augment", "--batch-size=200")
    plain, given = (
        batches_of(tiny("pi05_libero", *flags, *more)).training(0, range(200)) for more in ([], ["--model.max-delay=4"])
    )
    steps = given.clean.steps[..., 0]
    assert set(steps.sum(axis=1)) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(given.noisy_actions[~steps], plain.noisy_actions[~steps])
    assert not given.noisy_actions[steps][:, 7:].any()  # the padding, in which there would be noise
    assert not given.loss_weight[steps].any()
    np.testing.assert_allclose(given.loss_weight.mean(axis=(1, 2)), 1, rtol=1e-5)


def test_wrong_remaining_actions_are_refused():
    policy = trainers.load_policy(trained("pi05_aloha"), "torch")
    for wrong in (np.zeros((11, 14)), np.zeros((3, 13)), np.zeros(14), np.full((3, 14), np.nan), "text"):
        with pytest.raises(DataError, match="from 1 to 10 rows of 14"):
            policy.infer(GUIDED | {"remaining_actions": wrong})
    with pytest.raises(DataError, match="ACT cannot follow"):
        trainers.load_policy(trainers.train(tiny("act_aloha_sim_insertion")), "torch").infer(GUIDED)
