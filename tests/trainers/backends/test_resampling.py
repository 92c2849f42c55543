"""A request's pictures are resized on the device."""

from unittest import mock

import numpy as np
import pytest

from robots.transforms import Resize
from trainers.backends.on_jax import resampling as on_jax
from trainers.backends.on_jax.network import JaxNetwork
from trainers.backends.on_torch import resampling as on_torch


@pytest.fixture(autouse=True)
def no_size_is_compiled(monkeypatch):
    monkeypatch.setattr(on_jax, "_programs", {})


def picture_of(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def once_compiled(*request):
    on_jax.resample(*request)
    on_jax._compiler.submit(int).result()
    return on_jax.resample(*request)


@pytest.mark.parametrize("resample", [on_torch.resample, once_compiled], ids=["torch", "jax"])
@pytest.mark.parametrize("shape", [(480, 640), (256, 256), (96, 128), (1080, 1920), (900, 300), (1, 700), (225, 5)])
def test_the_device_resizes_to_the_bits_that_training_saw(resample, shape):
    sample = {"image": {"base": picture_of(*shape)}}
    on_device = Resize(224, resampler=lambda *request: resample(*request).copy())  # it must not decline
    np.testing.assert_equal(on_device.forward(sample), Resize(224).forward(sample))


def test_jax_compiles_for_few_sizes_and_leaves_the_others_to_pillow(monkeypatch):
    monkeypatch.setattr(on_jax, "_MOST_SIZES", 1)
    assert once_compiled(picture_of(8, 8), 4, 4).shape == (4, 4, 3)
    assert once_compiled(picture_of(9, 9), 4, 4) is None
    sample = {"image": {"base": picture_of(9, 9)}}
    np.testing.assert_equal(Resize(4, resampler=on_jax.resample).forward(sample), Resize(4).forward(sample))


def test_a_picture_does_not_queue_behind_a_chunk_on_jax():
    request, answers = (picture_of(8, 8), 4, 4), [once_compiled(picture_of(8, 8), 4, 4)]

    def bind(*_):
        answers.append(network._resample(*request))
        return mock.Mock(sample=lambda rows: rows)

    blueprint = mock.Mock(plain=False, mesh=None, dtype="float32")
    network = JaxNetwork(blueprint, {}, bind)
    network.call("sample", np.zeros(1))
    assert answers[1] is None
    np.testing.assert_array_equal(network._resample(*request), answers[0])
