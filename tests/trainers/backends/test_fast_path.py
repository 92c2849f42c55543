"""What a bfloat16 run does differently: halved weights, gradients added in place, and on a GPU a kernel and graphs."""

import inspect

import attrs
import jax
import numpy as np
import pytest
import torch

import registry
from tests.helpers import needs_gpu, outline, slow_on_jax, tiny
from tests.trainers.learners import IMITATION, imitate, pi0_blueprint
from tests.vectors import REFERENCE, read_arrays
from trainers.backends import interface as backends
from trainers.backends.on_jax import layers
from trainers.backends.on_jax.learner import JaxLearner
from trainers.backends.on_torch import stack
from trainers.backends.on_torch.layers import LayerNorm, gelu
from trainers.backends.on_torch.replay import Replayed
from trainers.backends.on_torch.weights import halves, joined
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import Scope, assemble, fresh_weights
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of


def test_halves_lose_no_bit_and_one_is_the_nearest_bfloat16():
    edges = np.array([0, 0x8000, 0x7FFF, 0x3F808000, 0x7F7FFFFF, 0x7F800000, 0x80000000, 0xFFFFFFFF], np.uint32)
    bits = np.concatenate([edges, np.random.default_rng(0).integers(0, 2**32, 10_000, np.uint32)])
    whole = torch.from_numpy(bits.view(np.float32))
    rounded, low_bits = halves(whole)
    np.testing.assert_array_equal(joined(rounded, low_bits).numpy().view(np.uint32), bits)
    clear = whole.isfinite() & (low_bits != -0x8000)  # a tie goes away from zero
    assert torch.equal(rounded[clear], whole[clear].bfloat16())


def bfloat16_learner(backend, **options):
    checkpoint, given = Checkpoint(REFERENCE / "pi05"), read_arrays("pi05/vectors.npz")["in"]
    blueprint = pi0_blueprint(architecture_of(checkpoint)[0], backend, "bfloat16", **options)
    learner = backends.load(backend).learner(blueprint, registry.AdamW(), 0.5, {"params": checkpoint.weights}, 0)
    batch = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), blueprint.architecture)
    return learner, blueprint, batch


@slow_on_jax
def test_a_bfloat16_learner_holds_and_updates_float32_weights(backend):
    checkpoint, vectors = Checkpoint(REFERENCE / "pi05"), read_arrays("pi05/vectors.npz")
    learner, blueprint, batch = bfloat16_learner(backend)
    assert len(blueprint.halved) == 18

    def held(group):
        pieces = {leaf: [learner.fetch(group, leaf, layer)() for layer in leaf.layers] for leaf in blueprint.leaves}
        return [assemble(leaf, slices) for leaf, slices in pieces.items()]

    start = held("params")
    for leaf, weight, average in zip(blueprint.leaves, start, held("ema"), strict=True):
        np.testing.assert_array_equal(weight, assemble(leaf, checkpoint.weights(leaf)))
        np.testing.assert_array_equal(average, weight)

    for share in (0.25, 0.75):
        learner.accumulate(IMITATION, batch, share)
    gradients = held("gradient")
    np.testing.assert_allclose([np.linalg.norm(g) for g in gradients], vectors["out"]["grad_norms"], 0.05, 2e-3)

    learner.apply(1e-5, 0.5)  # far less than one step of bfloat16
    for old, gradient, new, average in zip(start, gradients, held("params"), held("ema"), strict=True):
        np.testing.assert_allclose(new, old - 1e-5 * gradient / (np.abs(gradient) + 2e-8), rtol=2e-7, atol=1e-9)
        np.testing.assert_allclose(average, (old + new) / 2, rtol=2e-7, atol=1e-9)
    assert not any(gradient.any() for gradient in held("gradient"))


@slow_on_jax
def test_a_step_whose_loss_is_not_finite_changes_no_bit_and_leaves_no_gradient(backend):
    learner, blueprint, batch = bfloat16_learner(backend)

    def held(*groups):
        return [learner.fetch(g, leaf, layer)() for g in groups for leaf in blueprint.leaves for layer in leaf.layers]

    assert imitate(learner, [batch], 1e-3, 1).was_applied
    before, spoilt = held("params", "ema", "adam_mu", "adam_nu"), batch.velocity.copy()
    for velocity in (np.nan, 3e19):  # the second overflows the loss, but not its gradient
        spoilt[0, 0, 0] = velocity
        assert np.isnan(imitate(learner, [batch._replace(velocity=spoilt), batch], 1e-3, 1).grad_norm)
        np.testing.assert_equal(held("params", "ema", "adam_mu", "adam_nu"), before)
        assert not any(gradient.any() for gradient in held("gradient"))


@pytest.mark.slow
def test_a_deterministic_step_on_jax_repeats_to_the_bit_without_cudnn(monkeypatch):
    monkeypatch.setattr(layers, "_has_fused_attention", lambda *_: True)  # to call it would fail on a CPU too

    def gradient():
        learner, blueprint, batch = bfloat16_learner("jax", deterministic=True)
        learner.accumulate(IMITATION, batch, 1)
        assert learner.norm("gradient", blueprint.leaves) > 0
        return [learner.fetch("gradient", leaf, layer)() for leaf in blueprint.leaves for layer in leaf.layers]

    np.testing.assert_equal(gradient(), gradient())


@pytest.mark.slow
def test_compiled_layers_keep_less_when_they_recompute_and_give_the_same_gradient(monkeypatch):
    compiled = torch.compile(stack._run, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(stack, "can_compile", lambda _: True)
    monkeypatch.setattr(stack, "compiled", lambda *_: compiled)
    usual = outline(tiny()).architecture
    wide = attrs.evolve(usual, vision=attrs.evolve(usual.vision, width=96, mlp_dim=384))
    pictures = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 56, 56, 3), np.uint8))

    def kept_and_gradient(recompute):
        blueprint = pi0_blueprint(wide, "torch", "bfloat16", recompute=recompute)
        learner = backends.load("torch").learner(blueprint, registry.AdamW(), None, {"params": fresh_weights(0)}, 0)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            tokens = learner._runner.module.vision(pictures)
        tokens.square().sum().backward()
        return sum(x.shape == (64, 384) for x in kept), learner.norm("gradient", blueprint.leaves)

    (products, gradient), (none, recomputed_gradient) = map(kept_and_gradient, (False, True))
    assert (products, none) == (wide.vision.depth, 0)
    assert gradient == recomputed_gradient > 0


def test_the_formulas_for_the_compiler_are_gelu_and_layer_normalisation(monkeypatch):
    torch.manual_seed(0)
    x, error = (4 * torch.randn(9, 40) + 1).requires_grad_(), torch.randn(9, 40)
    norm = LayerNorm(Scope({"scale": torch.randn(40), "bias": torch.randn(40)}))

    def results():
        return [(y, *torch.autograd.grad(y, x, error)) for y in (gelu(x), norm(x))]

    usual = results()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(results(), usual)


@pytest.mark.slow
def test_a_resumed_jax_learner_has_its_state_in_the_buffers_of_a_new_one(monkeypatch):
    def noted_zeros(held):
        new = zeros(held)
        made.extend(array.unsafe_buffer_pointer() for array in jax.tree.leaves(new))
        return new

    module = inspect.getmodule(JaxLearner)
    zeros, made = module._zeros, []
    monkeypatch.setattr(module, "_zeros", noted_zeros)
    blueprint = pi0_blueprint(architecture_of(Checkpoint(REFERENCE / "pi05"))[0], "jax", "bfloat16")
    state = {group: fresh_weights(seed) for seed, group in enumerate(("params", "adam_mu", "adam_nu"))}
    learner = JaxLearner(blueprint, registry.AdamW(), None, state, 1)
    held = jax.tree.leaves([learner._group(group) for group in ("gradient", "adam_mu", "adam_nu")])
    assert sorted(array.unsafe_buffer_pointer() for array in held) == sorted(made)
    for leaf in blueprint.leaves:
        for layer, saved in zip(leaf.layers, state["adam_nu"](leaf), strict=True):
            np.testing.assert_array_equal(learner.fetch("adam_nu", leaf, layer)(), saved)


@needs_gpu
def test_a_recorded_function_runs_once_a_call_on_that_calls_input():
    total = torch.zeros((), device="cuda")
    add = Replayed(lambda x: total.add_(x.sum()).clone(), records=True)
    results = [add(np.full(size, value, np.float32)) for size, value in ((2, 1), (2, 10), (3, 100), (2, 1000))]
    assert [float(result) for result in results] == [2, 22, 322, 2322]


@needs_gpu
@pytest.mark.parametrize("sizes", [(3, 3, 2), (3, 2, 2)])
def test_graphs_make_room_on_a_full_card_until_the_largest_is_recorded_first(monkeypatch, sizes):
    total, runs = torch.zeros((), device="cuda"), []

    def function(x):
        runs.append(len(x))
        return total.add_(x.repeat(2**24).amax()).clone()

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (-(2**40), 0))
    add = Replayed(function, records=True)
    assert [float(add(np.ones(size, np.float32))) for size in sizes * 3] == list(range(1, 10))
    assert runs == [3, 3, 2, 2, 3, 2]
    add.make_room()
    assert not add.has_recorded
