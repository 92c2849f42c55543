"""Every light simulator fits its suite, repeats its episodes, and ends them."""

import numpy as np
import pytest

from robots import suites
from robots.sim import Rules, Simulator
from tests.contracts.kinds import LIGHT_SIMULATORS
from trainers.core.pointers import class_of
from trainers.inference.simulation.pool import try_out

pytestmark = pytest.mark.parametrize("name", LIGHT_SIMULATORS)


def make(name, **rules):
    suite = suites.suite(name)
    return class_of(suite.simulator, Simulator)(suite, Rules(**rules))


def play(world, seed):
    """All that is seen in an episode of random actions."""
    world.reset(seed % world.suite.num_tasks, np.random.default_rng(seed))
    seen = []
    for action in np.random.default_rng(0).uniform(-1, 1, (10_000, len(world.suite.robot.actions))):
        seen.append((world.observe(), world.step(action)))
        if seen[-1][1].ending:
            return seen
    pytest.fail("The episode does not end.")


def test_it_fits_its_suite(name):
    world = make(name)
    assert try_out(lambda: world)[0] == world.observe()["prompt"]
    assert (world.render().dtype, world.render().shape[2:]) == (np.uint8, (3,))


def test_an_episode_follows_from_its_seed_and_actions_alone(name):
    used = make(name)
    other = play(used, 0)
    np.testing.assert_equal(play(used, 3), play(make(name), 3))
    with pytest.raises(AssertionError):
        np.testing.assert_equal(play(used, 3)[0], other[0])


def test_it_keeps_to_the_limit_of_steps(name):
    assert max(len(play(make(name, max_steps=2), seed)) for seed in range(5)) == 2
