import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainers
from robots import UserError
from tests.helpers import edit_json, tiny
from tests.vectors import REFERENCE, read_arrays
from trainers.checkpoint import store
from trainers.checkpoint.folder import Checkpoint
from trainers.core.leaves import Init, Leaf

HEAD = "PaliGemma/img/head/kernel"
STACKED_CHUNK = "params/params.PaliGemma.llm.layers.mlp.linear/1.0.0"


@pytest.fixture
def run():
    return trainers.train(tiny())


def test_orbax_restores_what_torch_saved_with_its_types():
    import jax
    import orbax.checkpoint as ocp

    run = trainers.train(tiny("pi05_lerobot_lora", "--model.dtype=bfloat16", "--num-train-steps=1", "--batch-size=2"))
    path, checkpointer = run.checkpoint / "params", ocp.PyTreeCheckpointer()
    item = {"params": checkpointer.metadata(path).item_metadata.tree["params"]}
    arguments = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(restore_type=np.ndarray), item)
    restored = checkpointer.restore(path, ocp.args.PyTreeRestore(item=item, restore_args=arguments))["params"]

    theirs = {"/".join(key.key for key in keys): array for keys, array in jax.tree.leaves_with_path(restored)}
    np.testing.assert_equal(theirs, trainers.read_params(run))
    assert (theirs[HEAD].dtype.name, theirs["PaliGemma/llm/layers/mlp/linear"].dtype.name) == ("float32", "bfloat16")


@pytest.mark.slow
def test_torch_trains_and_loads_without_jax():
    script = """if True:
        import sys, registry, trainers
        config = registry.override(registry.tiny(registry.get("pi0_libero")), sys.argv[1:])
        trainers.load_model(trainers.train(config), "torch")
        assert not {"jax", "orbax", "av", "wandb"} & sys.modules.keys()
    """
    Path("unguarded.py").write_text(script)  # workers must not run it again
    flags = ["exp_name=x", "backend=torch", "num_train_steps=1", "wandb_enabled=False"]
    result = subprocess.run([sys.executable, "unguarded.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_released_and_sharded_checkpoints_read_like_the_trainers():
    np.testing.assert_equal(
        trainers.read_params(REFERENCE / "pi05_bare_sharded"), trainers.read_params(REFERENCE / "pi05/params")
    )
    given = read_arrays("pi05/vectors.npz")
    model = trainers.load_model(REFERENCE / "pi05_bare_sharded", "torch", "float32")
    loss = model.loss(given["in"], noise=given["in"]["noise"], time=given["in"]["time"])
    np.testing.assert_allclose(loss, given["out"]["loss"], rtol=0, atol=3e-4)


def test_params_are_the_moving_average_and_the_live_weights_are_in_the_train_state():
    run = trainers.train(tiny("pi05_libero", "--save-interval=1", "--keep-period=1"))
    before, after = Checkpoint(run.path / "1"), Checkpoint(run.path / "2")
    expected = 0.9 * before.params.read(f"params/{HEAD}") + 0.1 * after.train_state.read(f"params/{HEAD}")
    assert np.abs(expected - before.params.read(f"params/{HEAD}")).max() > 1e-5
    np.testing.assert_allclose(after.params.read(f"params/{HEAD}"), expected, rtol=3e-7, atol=1e-9)


def test_a_slice_that_is_cut_into_chunks_reads_whole(monkeypatch):
    monkeypatch.setattr(store, "_MAX_CHUNK_ELEMENTS", 10)
    values, leaf = (
        np.arange(56, dtype=np.float32).reshape(2, 7, 4),
        Leaf(name="w", slice_shape=(7, 4), num_layers=2, init=Init("constant", 0)),
    )
    records = store.write_tree(Path("odd name #1%20").absolute(), [store.Entry("w", leaf, values.__getitem__)])
    assert len(list(Path("odd name #1%20/w").glob("*.*.*"))) == 6
    np.testing.assert_array_equal(list(store.Tree(Path("odd name #1%20"), records).slices("w", leaf)), values)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"\1" + file.read_bytes()[1:])])
def test_a_lost_or_altered_chunk_is_an_error_not_zeros(run, damage):
    damage(run.checkpoint / STACKED_CHUNK)
    config = tiny("pi05_libero", "--exp-name=next", "--weight-loader.params-path", run.path)
    for attempt in (lambda: trainers.read_params(run), lambda: trainers.train(config)):
        with pytest.raises(UserError, match=r"mlp/linear in .* is damaged"):
            attempt()


def test_a_newer_format_is_refused(run):
    edit_json(run.checkpoint / "manifest.json", lambda manifest: manifest.update(format_version=99))
    with pytest.raises(UserError, match="Upgrade trainbook"):
        trainers.load_model(run)


def test_starting_weights_are_loaded_strictly(run):
    def start(entry, path, *flags):
        return trainers.train(tiny(entry, "--exp-name=next", "--weight-loader.params-path", path, *flags))

    with pytest.raises(UserError, match=r"action_in_proj/kernel is \[32, 64\], not \[16, 64\]"):
        start("pi05_libero", run.path, "--model.action-dim=16")
    with pytest.raises(UserError, match="final_norm_1/scale is missing"):
        start("pi0_libero", run.path)
    with pytest.raises(UserError, match="has LoRA adapters"):
        start("pi05_libero", trainers.train(tiny("pi05_lerobot_lora")).path)
    started = start("pi05_libero", run.path, "--lr-schedule.peak-lr=1e-12", "--lr-schedule.decay-lr=0", "--seed=1")
    np.testing.assert_allclose(trainers.read_params(started)[HEAD], trainers.read_params(run)[HEAD], atol=1e-9)
