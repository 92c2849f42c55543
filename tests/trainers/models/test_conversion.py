"""Every layout loads, and converts to every other."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import registry
import trainers
from tests.helpers import flip_byte, outline, train
from tests.language import save_model
from tests.vectors import REFERENCE, read_arrays, read_json
from trainers.cli import main
from trainers.models.pi0 import torch_names

STATS = "demo/tiny_arm/norm_stats.json"
FILES = [("pi0_torch_old", "openpi-torch"), ("pi05_torch_old", "openpi-torch"), ("pi05_torch_new", "rlinf")]


def copy_of(name):
    """With the one size that a Torch layout does not show."""
    shutil.copytree(REFERENCE / name, name)
    Path(name, "sizes.json").write_text('{"vision": {"num_heads": 4}}')
    return Path(name)


def tensors(folder):
    return safetensors.numpy.load_file(Path(folder) / "model.safetensors")


def convert(source, destination, to, *flags):
    return main(["convert", str(source), destination, "--to", to, *map(str, flags)])


def assert_reference_actions(folder, name, backend="torch"):
    vectors = read_arrays(f"{name}/vectors.npz")
    actions = trainers.load_model(folder, backend, "float32").sample_actions(
        vectors["in"], noise=vectors["in"]["noise"]
    )
    expected = trainers.load_model(REFERENCE / name, "torch", "float32").sample_actions(
        vectors["in"], noise=vectors["in"]["noise"]
    )
    np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name, _ in FILES])
def test_a_torch_layout_loads_as_the_weights_that_it_was_made_from(name, backend):
    folder, original = copy_of(name), name.partition("_")[0]
    np.testing.assert_equal(trainers.read_params(folder), trainers.read_params(REFERENCE / original))
    assert_reference_actions(folder / "model.safetensors", original, backend)


def test_lerobots_variant_loads():
    folder, rng = copy_of("pi05_torch_old"), np.random.default_rng(0)
    theirs = {name.replace("time_mlp", "action_time_mlp"): tensor for name, tensor in tensors(folder).items()}
    theirs[torch_names.TIED_EMBEDDING] = theirs.pop(torch_names.EMBEDDING)
    theirs |= {
        "state_proj.bias": rng.random(24),
        "paligemma_with_expert.gemma_expert.model.norm.weight": rng.random(24),
    }
    safetensors.numpy.save_file(
        {f"model.{name}": tensor for name, tensor in theirs.items()}, folder / "model.safetensors"
    )
    np.testing.assert_equal(trainers.read_params(folder), trainers.read_params(REFERENCE / "pi05"))


@pytest.mark.parametrize(("name", "to"), FILES)
def test_our_output_is_the_peers_and_the_way_back_loses_no_bit(name, to):
    original = REFERENCE / name.partition("_")[0]
    assert convert(original, "out", to) == convert("out", "back", "trainbook") == main(["verify", "back"]) == 0
    ours, theirs = tensors("out"), tensors(REFERENCE / name)
    assert {key: (x.shape, x.dtype) for key, x in ours.items()} == {
        key: (x.shape, x.dtype) for key, x in theirs.items()
    }
    np.testing.assert_equal(ours | {torch_names.UNUSED_HEAD: 0}, theirs | {torch_names.UNUSED_HEAD: 0})
    np.testing.assert_equal(trainers.read_params("back"), trainers.read_params(original))
    kept = Path("out", "" if to == "rlinf" else "assets", STATS)
    assert kept.read_bytes() == Path("back/assets", STATS).read_bytes() == (original / "assets" / STATS).read_bytes()
    assert json.loads(Path("out/config.json").read_text()).keys() == read_json(f"{name}/config.json").keys()


@pytest.mark.parametrize(("name", "layout"), FILES)
def test_the_table_gives_the_full_size_manifests(name, layout):
    leaves = outline(registry.TrainConfig(name=name, model=registry.Pi0Config(pi05=name.startswith("pi05")))).leaves
    ours = {
        place.tensor: list(place.tensor_shape(leaf))
        for leaf in leaves
        for layer in leaf.layers
        for place in torch_names.places(leaf, layer, layout)
    }
    theirs = read_json(f"manifests/{name}.json")
    assert ours == {key: shape for key, shape in theirs.items() if key != torch_names.UNUSED_HEAD}


def test_merged_adapters_give_the_same_actions():
    assert convert(REFERENCE / "pi05_lora", "out", "rlinf") == 0
    assert not any("lora" in name for name in tensors("out"))
    assert_reference_actions("out", "pi05_lora")


def test_the_type_changes_only_on_request():
    assert (
        convert(REFERENCE / "pi05", "narrow", "openpi-torch", "--dtype=bfloat16")
        == convert("narrow", "kept", "rlinf")
        == 0
    )
    assert {array.dtype.name for array in trainers.read_params("kept").values()} == {"bfloat16"}


def test_statistics_can_be_given_and_a_run_starts_from_a_torch_layout_with_them(capsys):
    assert train("--run-dir=base") == convert("base", "plain", "openpi-torch") == 0
    stats = shutil.move("plain/assets/generated/norm_stats.json", "stats.json")
    assert convert("plain", "out", "rlinf", "--norm-stats", stats) == 2
    assert convert("plain", "out", "rlinf", "--norm-stats", stats, "--asset-id=../up") == 2
    assert convert("plain", "out", "rlinf", "--norm-stats", stats, "--asset-id=me/arm") == 0
    assert train("--pytorch-weight-path=./out", "--data.statistics=borrowed", "--data.assets.asset-id=me/arm") == 0
    shown = capsys.readouterr().out
    assert "loaded 51 tensors" in shown
    assert f"Statistics (borrowed): {Path.cwd()}/out/me/arm/norm_stats.json" in shown


def test_what_cannot_be_converted_whole_leaves_nothing(capsys):
    def refused(source, to="rlinf"):
        assert convert(source, "outputs/out", to) == 2
        assert not list(Path("outputs").iterdir())
        return capsys.readouterr().err

    Path("outputs").mkdir()
    assert convert(REFERENCE / "pi05", "outputs", "rlinf") == 2
    assert "exists already" in capsys.readouterr().err
    assert "a robot policy" in refused(REFERENCE / "pi05", "hf")
    assert "how many heads" in refused(REFERENCE / "pi05_torch_old")

    file = copy_of("pi05_torch_old") / "model.safetensors"
    safetensors.numpy.save_file(tensors(file.parent) | {"q_proj.lora_A.weight": np.ones(2)}, file)
    assert "lora_A.weight has no place" in refused(file)
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut short" in refused(file)

    assert train("--run-dir=run") == 0
    flip_byte(Path("run/2/params/params.time_mlp_out.bias/0"))
    assert "is damaged" in refused("run")


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_transformers_opens_a_language_model_with_its_adapters_merged(family):
    save_model("model", family)
    flags = (
        "--weight-loader.params-path=./model",
        "--model.lora-rank=4",
        "--model.lora-alpha=8",
        "--num-train-steps=1",
    )
    assert train(*flags, "--run-dir=run", entry="qwen_grpo") == convert("run", "out", "hf") == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template

    trained, module = trainers.read_params("run"), "model.layers.1.mlp.up_proj"
    change = 2 * trained[f"{module}.lora_B.weight"] @ trained[f"{module}.lora_A.weight"]
    assert np.abs(change).max() > 1e-4
    torch.testing.assert_close(
        model.get_parameter(f"{module}.weight"), torch.tensor(trained[f"{module}.weight"] + change)
    )
