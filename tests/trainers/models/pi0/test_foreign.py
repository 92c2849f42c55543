"""Checkpoints of other tools act as they were trained to, or are refused with the flags that make them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import registry
import trainers
from robots import UserError
from tests.vectors import REFERENCE
from trainers.checkpoint.folder import Checkpoint
from trainers.cli import main
from trainers.models.pi0 import foreign, torch_names

MEAN_STD = {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}


def folder(name, **files):
    shutil.copytree(REFERENCE / "pi05_torch_old", name)
    for stem, content in {"sizes": {"vision": {"num_heads": 4}}, **files}.items():
        Path(name, f"{stem}.json").write_text(json.dumps(content))
    return Checkpoint(name)


@pytest.mark.parametrize(
    ("entry", "files", "expected"),
    [
        (
            "pi05_droid",
            {"config": {"type": "pi05", "chunk_size": 20, "normalization_mapping": MEAN_STD}},
            {"model.action_horizon": 20, "model.normalization": "z_score"},
        ),
        (
            "pi05_libero",
            {
                "config": {"type": "pi05", "normalization_mapping": MEAN_STD},
                "policy_preprocessor": {
                    "steps": [
                        {"registry_name": "relative_actions_processor", "config": {"enabled": True}},
                        {"registry_name": "normalizer_processor", "config": {"norm_map": {"ACTION": "QUANTILES"}}},
                        {"registry_name": "pi05_prepare_state_tokenizer_processor_step"},
                    ]
                },
            },
            {"model.discrete_state_input": True, "data.use_delta_joint_actions": True},
        ),
    ],
)
def test_a_lerobot_fine_tune_is_refused_with_the_flags_that_match_it_also_after_a_conversion(entry, files, expected):
    theirs, config = folder("theirs", **files), registry.get(entry)
    assert main(["convert", "theirs", "ours", "--to", "trainbook"]) == 0
    for checkpoint in (theirs, Checkpoint("ours")):
        with pytest.raises(UserError, match="would give wrong actions") as refusal:
            trainers.load_policy(checkpoint.folder, config=registry.override(config, ["--model.action-dim=9"]))
        fixed = registry.override(config, shlex.split(re.search(r"Pass (.*)\.", str(refusal.value))[1]))
        assert foreign.as_trained(checkpoint, fixed) == registry.with_values(config, expected)


def test_the_released_fast_checkpoint_gets_z_scores_and_any_other_a_warning(caplog):
    config = registry.get("pi0_fast_libero")
    assert not foreign.as_trained(folder("pi0_fast_libero", config={}), config).model.uses_quantiles
    assert foreign.as_trained(mine := folder("29999", config={}), config).model.uses_quantiles
    assert "pass --model.normalization z_score" in caplog.text
    caplog.clear()
    assert foreign.as_trained(mine, registry.get("pi0_fast_droid")).model.uses_quantiles
    assert not caplog.text


def test_newer_files_open_with_short_vision_names_an_untrained_head_and_a_critic():
    file = folder("theirs").folder / "model.safetensors"
    tensors = {name.replace("vision_model.", ""): value for name, value in safetensors.numpy.load_file(file).items()}
    tensors[torch_names.TIED_EMBEDDING] = tensors[torch_names.EMBEDDING]
    tensors[torch_names.EMBEDDING] = np.zeros_like(tensors[torch_names.EMBEDDING])
    safetensors.numpy.save_file(tensors | {"value_head.mlp.0.bias": np.zeros(4)}, file)
    np.testing.assert_equal(trainers.read_params("theirs"), trainers.read_params(REFERENCE / "pi05"))


def test_rlinfs_pickle_is_named_and_not_opened():
    Path("step/actor/model_state_dict").mkdir(parents=True)
    Path("step/actor/model_state_dict/full_weights.pt").touch()
    with pytest.raises(UserError, match="is a pickle"):
        trainers.read_params("step")
