"""Several draws of noise and time for each prefix."""

import numpy as np
import pytest
import scipy.stats

import trainers
from tests.helpers import column, slow_on_jax, tiny, train
from tests.trainers.learners import IMITATION
from trainers.backends import interface as backends
from trainers.core.batch import map_arrays
from trainers.core.leaves import fresh_weights
from trainers.launch.preflight import Preflight
from trainers.models.pi0.inputs import balanced_draws


def test_draws_have_one_draws_distribution_and_balance_each_other():
    noise, times = map(
        np.array, zip(*(balanced_draws(np.random.default_rng(seed), (2, 3), 5) for seed in range(400)), strict=True)
    )
    shares = scipy.stats.beta(1.5, 1).cdf((times - 0.001) / 0.999)
    assert ((5 * shares).astype(int) == np.arange(5)).all()
    assert scipy.stats.kstest(shares.ravel(), "uniform").pvalue > 0.05
    assert scipy.stats.kstest(noise[:, ::2].ravel(), "norm").pvalue > 0.05
    np.testing.assert_array_equal(noise[:, [0, 2]], -noise[:, [1, 3]])


@slow_on_jax
@pytest.mark.parametrize("flags", [("--model.no-pi05",), ("--model.max-delay=3",)], ids=["pi0", "pi05-prefixes"])
def test_the_gradient_is_the_mean_of_those_of_its_draws(backend, flags):
    config = tiny("pi05_libero", "--algorithm.noise-draws=3", f"--backend={backend}", "--exp-name=x", *flags)
    ingredients = Preflight(config, fetch=True).ingredients
    blueprint = ingredients.model.blueprint(backends.RunOptions(backend=backend))
    together = ingredients.batches().training(0, range(2))
    drawn = ("noisy_actions", "time_embedding", "velocity")
    apart = [together._replace(**{name: getattr(together, name)[:, draw] for name in drawn}) for draw in range(3)]

    def results(batches):
        learner = backends.load(backend).learner(
            blueprint, config.optimizer, None, {"params": fresh_weights(0, noise_for_zeros=True)}, 0
        )
        losses = np.mean(
            [learner.accumulate(IMITATION, own, 1 / len(batches)).losses.tolist() for own in batches], axis=0
        )
        return losses, *(learner.fetch("gradient", leaf, at)() for leaf in blueprint.trained for at in leaf.layers)

    map_arrays(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), results([together]), results(apart))


def test_one_draw_changes_nothing_validation_keeps_one_and_other_models_are_refused(capsys):
    for draws in (None, 1, 4):
        assert (
            train(
                f"--run-dir=with-{draws}",
                f"--algorithm.noise-draws={draws}",
                "--num-train-steps=1",
                "--data.val-fraction=0.3",
            )
            == 0
        )
    usual, one, four = (
        [column(trainers.Run(f"with-{name}"), key)[0] for key in ("val_loss", "loss")] for name in ("None", "1", "4")
    )
    assert usual == one
    assert (four[0], four[1] != one[1]) == (one[0], True)
    assert train("--run-dir=fast", "--algorithm.noise-draws=2", entry="pi0_fast_libero") == 2
    assert "takes one draw of noise" in capsys.readouterr().err
