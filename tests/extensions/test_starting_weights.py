"""A module starts from the files that its author's own code has saved, and is exported for that code again."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import registry
import trainers
from robots.datasets.generated import ANY_ARM
from tests.extensions.lab import refusal, train
from trainers.cli import main
from trainers.data.interface import DataSpec

DATA = DataSpec(robot=ANY_ARM, cameras=dict.fromkeys(("base_0_rgb", "left_wrist_0_rgb"), (16, 16)))


def started_from(entry, path):
    """The weights after a step too small to move them."""
    still = ("--lr-schedule.peak-lr=1e-30", "--ema-decay=None", "--overwrite")
    return trainers.read_params(train(entry, "run", 1, *still, f"--weight-loader.params-path={path}"))


def test_a_state_dict_with_tied_weights_is_read_and_written_back(repository, capsys):
    from safetensors import torch as files

    repository("torch_stateful.py")
    config = registry.get("stateful").model
    module, again = (config.on_torch(config, DATA) for _ in range(2))
    module.passes += 7
    files.save_model(module, "one_name.safetensors")
    files.save_file({name: own.clone() for name, own in module.state_dict().items()}, "all_names.safetensors")
    for file in ("one_name.safetensors", "all_names.safetensors"):
        found = started_from("stateful", file)
        assert found["passes"] == 8
        for name, weight in module.named_parameters():
            np.testing.assert_allclose(found[name], weight.detach(), rtol=0, atol=1e-20)

    assert main(["convert", "run", "exported", "--to=hf"]) == 0
    files.load_model(again, "exported/model.safetensors")
    np.testing.assert_equal({name: again.state_dict()[name].numpy() for name in found}, found)
    flags = ("--weight-loader.params-path=one_name.safetensors", "--model.width=8")
    assert "first.weight is [16, 12], not [8, 12]" in refusal(capsys, "stateful", *flags)


@pytest.mark.parametrize("way", ["state", "pure_dict", "manager", "beside_an_optimizer"])
def test_an_orbax_checkpoint_is_read(repository, way):
    optax, ocp, nnx = map(importlib.import_module, ("optax", "orbax.checkpoint", "flax.nnx"))
    repository("flax_stateful.py")
    config = registry.get("flax_stateful").model
    module, older = (config.on_jax(config, DATA, nnx.Rngs(seed)) for seed in (1, 2))
    module.passes[...] += 7
    state, folder = nnx.state(module), Path("saved").absolute()
    if way == "manager":
        with ocp.CheckpointManager(folder) as manager:
            manager.save(9, args=ocp.args.StandardSave(nnx.state(older)))
            manager.save(10, args=ocp.args.StandardSave(state))
    else:
        optimizer = nnx.state(nnx.Optimizer(module, optax.adam(1e-3), wrt=nnx.Param))
        trees = {"state": state, "pure_dict": nnx.to_pure_dict(state)}
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder, trees.get(way, {"model": state, "optimizer": optimizer}))
    found = started_from("flax_stateful", folder)
    assert found["passes"] == 8
    for path, weight in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        np.testing.assert_allclose(found[".".join(map(str, path))], weight[...], rtol=0, atol=1e-20)
