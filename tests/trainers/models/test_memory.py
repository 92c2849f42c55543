"""The choice of a micro-batch from a device's memory."""

import attrs
import pytest

import registry
from robots import SLOTS, UserError
from tests.helpers import outline
from trainers.backends import interface as backends
from trainers.core.batch import BatchShape
from trainers.models import memory

LIBERO_SHAPE = BatchShape(("base_0_rgb", "left_wrist_0_rgb"), prompt_length=24, action_horizon=10)
ALOHA_SHAPE = BatchShape(SLOTS, prompt_length=88, action_horizon=50)


def test_the_micro_batch_is_the_fastest_that_fits():
    def fit(gib, *, earlier=None, devices=1, has_compiler=True, **changes):
        config = attrs.evolve(registry.get("pi05_libero"), backend="torch", **changes)
        model = attrs.evolve(outline(config), shape=LIBERO_SHAPE)
        card = backends.Device("card", gib * memory.GIB, is_accelerator=True, has_compiler=has_compiler)
        return attrs.astuple(memory.fit(model, card, devices=devices, earlier=earlier))[:2]

    assert [fit(gib) for gib in (68, 75, 139)] == [(8, True), (8, False), (32, False)]
    assert fit(75, has_compiler=False) == (32, True)
    assert fit(75, devices=8) == fit(75)
    assert [fit(gib, devices=8, fsdp_gather="layer") for gib in (75, 80)] == [(16, True), (32, True)]
    assert fit(75, earlier=32) == (32, True)
    assert fit(75, micro_batch_size=64) == (64, True)
    with pytest.raises(UserError, match=r"62 of them for weights.*LoRA"):
        fit(40)


def test_micro_batches_differ_by_a_row_where_that_saves_a_quarter_of_the_passes():
    def sizes(gib, share=32, *, shape=LIBERO_SHAPE, earlier=None, backend="torch", **changes):
        config = attrs.evolve(registry.get("pi05_libero"), batch_size=share, backend=backend, **changes)
        model, card = attrs.evolve(outline(config), shape=shape), backends.Device("card", int(gib * memory.GIB), True)
        fit = memory.fit(model, card, earlier=earlier, uneven=True)
        assert fit.estimated_bytes < card.memory_bytes
        assert memory.fit(model, card, earlier=fit.micro_batch_size, uneven=True) == fit
        return fit.sizes(share)

    assert sizes(78.5) == sizes(139, earlier=11) == [11, 11, 10]
    assert sizes(78.5, shape=ALOHA_SHAPE) == [7, 7, 6, 6, 6]
    assert sizes(78.7, algorithm=registry.Supervised(noise_draws=8)) == [8] * 4  # each copies the prefix's keys
    assert sizes(78.5, 256) == [11] * 16 + [10] * 8
    assert sizes(77, 256) == [8] * 32  # 9 fit, and would save 3 passes
    assert sizes(75) == sizes(75, earlier=11) == sizes(78.5, earlier=8) == sizes(78.5, micro_batch_size=8) == [8] * 4
    reserved = 75.22  # by JAX, of an H100
    assert sizes(reserved, backend="jax") == [11, 11, 10]
    assert sizes(reserved, backend="jax", shape=ALOHA_SHAPE) == [7, 7, 6, 6, 6]
    assert sizes(reserved, backend="jax", cluster=registry.Cluster(workers=1)) == [8] * 4


def test_jax_may_fill_a_card_with_activations_but_not_with_its_state():
    model = attrs.evolve(outline(registry.get("pi05_libero")), shape=LIBERO_SHAPE)
    card = backends.Device("card", 64 * memory.GIB, is_accelerator=True)
    assert model.step_bytes(1, card, recompute=True) < card.memory_bytes
    with pytest.raises(UserError, match="62 of them for weights"):
        memory.fit(model, card)


@pytest.mark.parametrize(("devices", "address"), [(8, ""), (1, "auto")])
def test_a_team_that_the_config_does_not_name_needs_as_much_as_one_that_it_does(monkeypatch, devices, address):
    def needed(*flags, devices):
        config = registry.override(registry.get("libero_sft"), ["micro_batch_size=8", "fsdp_gather=layer", *flags])
        card = backends.Device("card", 200 * memory.GIB, is_accelerator=True)
        return memory.fit(attrs.evolve(outline(config), shape=LIBERO_SHAPE), card, devices=devices).estimated_bytes

    alone, named = needed(devices=1), needed(f"cluster.workers={devices}", devices=devices)
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert needed(devices=devices) == named > alone


def test_shards_are_mirrored_where_that_leaves_room_for_a_busy_micro_batch():
    def fit(gib, *flags, earlier=None):
        config = registry.override(registry.get("libero_sft"), ["fsdp_devices=8", *flags])
        card, model = backends.Device("card", gib * memory.GIB, True), attrs.evolve(outline(config), shape=LIBERO_SHAPE)
        return memory.fit(model, card, devices=8, earlier=earlier)

    assert [fit(gib).mirrored for gib in (79, 40, 24)] == [True, True, False]
    assert not fit(79, "fsdp_gather=layer").mirrored
    assert not fit(24, "micro_batch_size=8").mirrored
    for gib in (24, 28, 30, 32, 40, 79):  # so a resume rounds as the run did
        assert fit(gib, earlier=fit(gib).micro_batch_size) == fit(gib)
    with pytest.raises(UserError, match="--fsdp-gather layer"):
        fit(24, "fsdp_gather=step")
