"""Every kind of data opens the same each time, in a form that can be sent to a worker."""

import pickle

import numpy as np
import pytest

import registry
from tests.contracts.kinds import DATA, tiny_with
from trainers.core.search import Search
from trainers.data.interface import Examples, source_of
from trainers.data.recordings import data_fingerprint, open_or_raise, written_out


@pytest.mark.parametrize("tag", DATA)
def test_a_source(tag):
    config = tiny_with("data", tag)
    {"episodes": check_episodes, "prompts": check_prompts}[config.data.gives](config)


def check_prompts(config):
    search = Search(fetch=True)
    examples = source_of(config).open(search, config)
    assert (type(examples), search.findings.problems) == (Examples, [])
    assert all(example.prompt and example.answers for example in examples.training)
    assert list(pickle.loads(pickle.dumps(examples)).training) == list(source_of(config).open(search, config).training)


def check_episodes(config):
    data = open_or_raise(config)
    stored = registry.from_json(registry.to_json(written_out(config, data)))
    assert stored.data.robot == data.robot
    assert data_fingerprint(open_or_raise(stored)) == data_fingerprint(data)

    (whole,) = data.datasets
    assert whole.state.shape == (len(whole), len(whole.robot.state))
    assert whole.actions.shape == (len(whole), len(whole.robot.actions))
    (chosen,) = open_or_raise(registry.override(config, ["--data.episodes", "2"])).datasets
    chosen, rows = pickle.loads(pickle.dumps(chosen)), range(*whole.episode_bounds[2:4])
    assert (list(chosen.indices), chosen.task(0)) == ([2], whole.task(rows[0]))
    np.testing.assert_array_equal(chosen.actions, whole.actions[rows])
    for camera in whole.cameras.values():
        np.testing.assert_array_equal(chosen.picture(camera, len(rows) - 1), whole.picture(camera, rows[-1]))
