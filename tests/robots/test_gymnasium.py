import numpy as np
import pytest

from robots import UserError
from robots.catalog import POINTER
from robots.sim import GymnasiumSimulator, Rules, Transition
from robots.suites import Suite
from trainers.inference.simulation.pool import try_out

gymnasium = pytest.importorskip("gymnasium")


class Walk(gymnasium.Env):
    """Walking past x = 2.5 is a success, and past x = -2.5 the end."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = observation_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, render_mode):
        self.render_mode = render_mode

    def reset(self, seed, options):
        super().reset(seed=seed)
        self.at = self.np_random.uniform(-0.1, 0.1, 2)
        return self.seen(), {}

    def step(self, action):
        self.at = self.at + action
        return self.seen(), action[0], self.at[0] < -2.5, False, {"goal": {"reached": self.at[0] > 2.5}}

    def seen(self):
        return {"at": self.at, "cameras": {"top": np.zeros((4, 4, 3), np.uint8)}}


gymnasium.register("Walk-v0", Walk, disable_env_checker=True)


def walker(max_steps=None, **declared):
    usual = {"environment": "Walk-v0", "options": {"max_episode_steps": 5}, "success": "goal/reached"}
    usual |= {"instructions": ("walk",), "observations": {"state": "at", "image": "cameras/top"}}
    kind = type("Walker", (GymnasiumSimulator,), usual | declared)
    return kind(Suite(name="walk", simulator=kind, robot=POINTER), Rules(max_steps=max_steps))


@pytest.mark.parametrize(
    ("speed", "max_steps", "steps", "last"),
    [
        (9.0, None, 3, Transition(1.0, "success")),
        (-1.0, None, 3, Transition(-1.0, "failure")),
        (0.0, None, 5, Transition(timed_out=True)),
        (0.0, 8, 8, Transition(timed_out=True)),
    ],
)
def test_an_episode_ends_as_its_environment_says(speed, max_steps, steps, last):
    world = walker(max_steps)
    world.reset(0, np.random.default_rng(0))
    *earlier, found = [world.step(np.array([speed, 0])) for _ in range(steps)]
    assert (found, any(step.ending for step in earlier)) == (last, False)


def test_a_start_follows_from_its_generator():
    world, starts = walker(), []
    for seed in (0, 1, 0):
        world.reset(0, np.random.default_rng(seed))
        starts.append(world.observe()["state"].tolist())
    assert starts[0] == starts[2] != starts[1]


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ({"success": "is_success"}, "no 'is_success', and has the keys goal there. Correct `success`"),
        ({"observations": {"state": "at", "image": "cameras/side"}}, "has the keys top there"),
        ({"observations": {"state": "at"}}, "lacks 'image'"),
        ({"options": {}}, "no time limit"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, said):
    with pytest.raises(UserError, match=said):
        try_out(lambda: walker(**declared))
