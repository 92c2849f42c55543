"""Both backends against what openpi computes, at the tolerances that correct implementations meet."""

import functools

import attrs
import numpy as np
import pytest

import registry
import trainers
from registry.schema.models.sizes import GemmaSize, VisionSize
from robots import DataError
from tests.helpers import outline, slow_on_jax
from tests.trainers.learners import IMITATION, imitate, pi0_blueprint
from tests.vectors import REFERENCE, read_arrays, read_json
from trainers.backends import interface as backends
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import assemble, fresh_weights
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.fast_inputs import covering, token_batch
from trainers.models.pi0.inputs import flow_batch

each_model = pytest.mark.parametrize("name", ["pi0", "pi05", "pi05_lora"])
with_fast = pytest.mark.parametrize("name", ["pi0", "pi05", "pi05_lora", "pi0_fast"])


@functools.cache
def vectors(name):
    return read_arrays(f"{name}/vectors.npz")


class Training:
    """A learner that starts from a reference model, with the settings of its five-step run."""

    def __init__(self, name, backend, *, recompute):
        self.inputs = vectors(name)["in"]
        self.settings = read_json(f"{name}/sizes.json")["train"]
        self.architecture = trainers.load_model(REFERENCE / name, backend, "float32").architecture
        freeze = ("language_model", "action_expert") if "lora" in name else ()
        blueprint = pi0_blueprint(self.architecture, backend, "float32", freeze, recompute=recompute)
        self.leaves = blueprint.leaves
        self.trained = [leaf for leaf in self.leaves if leaf.trained]
        self.optimizer = self._section(registry.AdamW)
        self.schedule = self._section(registry.CosineSchedule)
        state = {"params": Checkpoint(REFERENCE / name).weights}
        self.learner = backends.load(backend).learner(blueprint, self.optimizer, self.settings["ema_decay"], state, 0)

    def _section(self, cls):
        return cls(**{key: value for key, value in self.settings.items() if key in attrs.fields_dict(cls)})

    def batch(self, draws, step=..., rows=slice(None)):
        """With the `noise` and `time` among `draws`, for a model that takes them."""
        if self.architecture.expert is None:
            return token_batch(_rows(self.inputs, rows), covering(self.inputs), self.architecture)
        noise, time = draws["noise"][step], draws["time"][step]
        shape = BatchShape.covering(self.inputs, action_horizon=noise.shape[1])
        return flow_batch(_rows(self.inputs, rows), noise[rows], time[rows], shape, self.architecture)

    def array(self, group, leaf):
        return assemble(leaf, (self.learner.fetch(group, leaf, layer)() for layer in leaf.layers))


def _rows(tree, rows):
    return {key: _rows(value, rows) for key, value in tree.items()} if isinstance(tree, dict) else tree[rows]


@each_model
def test_loss_and_sampled_actions(name, backend):
    given, expected = vectors(name)["in"], vectors(name)["out"]
    model = trainers.load_model(REFERENCE / name, backend=backend, dtype="float32")

    loss = model.loss(given, noise=given["noise"], time=given["time"])
    np.testing.assert_allclose(loss, expected["loss"], rtol=0, atol=3e-4)
    for steps, key in ((10, "sample_actions"), (1, "sample_actions_1step")):
        actions = model.sample_actions(given, noise=given["noise"], num_steps=steps)
        np.testing.assert_allclose(actions, expected[key], rtol=0, atol=1e-4)


def test_fast_loss_and_greedy_tokens(backend):
    given, decode = vectors("pi0_fast")["in"], vectors("pi0_fast")["decode"]
    model = trainers.load_model(REFERENCE / "pi0_fast", backend, "float32")
    np.testing.assert_allclose(model.loss(given), vectors("pi0_fast")["out"]["loss"], rtol=0, atol=3e-4)

    prompts = {"image": given["image"], **{key: decode[key] for key in ("tokenized_prompt", "tokenized_prompt_mask")}}
    np.testing.assert_array_equal(model.sample_tokens(prompts, max_steps=11), decode["tokens"])


@pytest.mark.parametrize("name", ["pi0", "pi05_lora"])
def test_bfloat16_actions_are_near_but_really_rounded(name, backend):
    given = vectors(name)["in"]
    actions = trainers.load_model(REFERENCE / name, backend, "bfloat16").sample_actions(given, noise=given["noise"])
    assert actions.dtype == np.float32
    assert 1e-3 < np.abs(actions - vectors(name)["out"]["sample_actions"]).max() < 0.15


@with_fast
@slow_on_jax
def test_gradient_norms_summed_over_micro_batches(name, backend):
    given, expected = vectors(name)["in"], vectors(name)["out"]
    run = Training(name, backend, recompute=False)
    for row in range(3):
        run.learner.accumulate(IMITATION, run.batch(given, rows=slice(row, row + 1)), 1 / 3)

    assert [leaf.name for leaf in run.leaves] == list(vectors(name)["param_names"])
    assert [leaf.trained for leaf in run.leaves] == list(vectors(name)["param_trainable"])
    norms = [run.learner.norm("gradient", [leaf]) if leaf.trained else np.nan for leaf in run.leaves]
    np.testing.assert_allclose(norms, expected["grad_norms"], rtol=1e-3, atol=1e-6)
    assert run.learner.norm("gradient", run.trained) == pytest.approx(expected["grad_norm_trainable"], rel=1e-3)


@with_fast
@slow_on_jax
def test_five_step_run(name, backend):
    given, expected = vectors(name)["in"], vectors(name)["train"]
    run = Training(name, backend, recompute=True)
    for step in range(5):
        rate = run.schedule.learning_rate(step)
        batch = run.batch(expected, step)
        result = imitate(run.learner, [batch], rate, run.optimizer.clip_gradient_norm)
        param_norm = run.learner.norm("params", [leaf for leaf in run.leaves if leaf.is_kernel])
        assert rate == pytest.approx(expected["lr"][step], rel=5e-4)
        np.testing.assert_allclose(
            [result.loss, result.grad_norm, param_norm],
            [expected[key][step] for key in ("loss", "grad_norm", "param_norm")],
            1e-3,
            1e-6,
        )

    initial = trainers.read_params(REFERENCE / name)
    # The true gradient of the keys' bias is 0, so Adam amplifies rounding there.
    compared = [index for index, leaf in enumerate(run.leaves) if not leaf.name.endswith("key/bias")]
    for group, prefix in (("params", ""), ("ema", "ema_")):
        final = {leaf.name: run.array(group, leaf) for leaf in run.leaves}
        moved = np.array([np.linalg.norm(final[key] - initial[key].astype(np.float32)) for key in final])
        np.testing.assert_allclose(moved[compared], expected[f"{prefix}delta_norms"][compared], rtol=5e-3, atol=1e-6)
        np.testing.assert_allclose(
            final["PaliGemma/img/head/kernel"], expected[f"{prefix}final_img_head_kernel"], rtol=1e-3, atol=1e-5
        )
    loss = run.learner.served.call("loss", run.batch(given))
    np.testing.assert_allclose(loss, expected["ema_final_loss"].reshape(len(loss), -1), rtol=1e-3, atol=1e-6)


def test_skipping_masked_cameras_and_padding_changes_nothing(backend):
    given = vectors("pi05")["in"]
    run = Training("pi05", backend, recompute=False)
    trimmed = run.batch(given)
    everything = BatchShape(tuple(given["image"]), prompt_length=200, action_horizon=5)
    untrimmed = flow_batch(given, given["noise"], given["time"], everything, run.architecture)

    assert (trimmed.observation.prefix.order.shape[1], untrimmed.observation.prefix.order.shape[1]) == (528, 968)
    np.testing.assert_allclose(
        run.learner.served.call("loss", trimmed), run.learner.served.call("loss", untrimmed), rtol=1e-5
    )


def test_backends_agree_at_sizes_that_no_entry_has():
    """One layer, two key-value heads, and adapters on one expert only."""
    size = GemmaSize(width=20, depth=1, mlp_dim=12, num_heads=4, num_kv_heads=2, head_dim=6)
    vision = VisionSize(width=10, depth=1, mlp_dim=7, num_heads=2, patch=56)
    architecture = Architecture(
        pi05=False, vision=vision, language=size, expert=size.with_lora(3), image_size=224, vocab_size=311, action_dim=9
    )
    blueprints = {name: pi0_blueprint(architecture, name, "float32") for name in ("jax", "torch")}
    assert Architecture.from_shapes({leaf.name: leaf.shape for leaf in blueprints["jax"].leaves}) == architecture
    networks = [backends.load(name).network(blueprint, fresh_weights(0)) for name, blueprint in blueprints.items()]
    given = vectors("pi0")["in"]
    actions = [trainers.Model(net, architecture, 5).sample_actions(given, noise=given["noise"]) for net in networks]
    np.testing.assert_allclose(*actions, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("entry", "manifest"),
    [
        ("pi0_libero", "pi0"),
        ("pi05_libero", "pi05"),
        ("pi05_lerobot_lora", "pi05_lora"),
        ("pi0_fast_droid", "pi0_fast"),
    ],
)
def test_full_size_shapes_equal_the_manifests(entry, manifest):
    config, expected = registry.get(entry), read_json(f"manifests/{manifest}_jax.json")
    assert {leaf.name: list(leaf.shape) for leaf in outline(config).leaves} == expected
    assert Architecture.from_shapes(expected) == Architecture.from_config(config.model)


def test_lora_trains_as_many_parameters_as_in_openpi():
    leaves = outline(registry.get("pi05_lerobot_lora")).leaves
    assert sum(leaf.size for leaf in leaves if leaf.trained) == 466_957_072


def test_a_wrong_batch_is_explained():
    given, model = read_arrays("pi05/vectors.npz")["in"], trainers.load_model(REFERENCE / "pi05", "torch")
    wrong = {**given, "state": given["state"][:, :7], "tokenized_prompt": given["tokenized_prompt"] + 1000}
    with pytest.raises(DataError, match=r"(?s)outside the model's vocabulary.*state must be padded"):
        model.sample_actions(wrong, noise=given["noise"])
