import attrs
import pytest

import registry
from robots.named import Named
from tests.vectors import read_json
from trainers.cli import main

OPENPI = read_json("configs.json")
UP_TO_ALOHA_SIM = list(OPENPI)[: list(OPENPI).index("pi0_aloha_sim") + 1]
SHIPPED = [name for name in UP_TO_ALOHA_SIM if not OPENPI[name]["data"]["kind"].startswith("RLDS")]
PUBLISHED = {"pi0_aloha": "pi0_base", "pi05_aloha": "pi05_base"}


@pytest.mark.parametrize("name", SHIPPED)
def test_entry_has_openpis_values(name):
    theirs, config = OPENPI[name], registry.get(name)
    ours = registry.to_dict(config)
    for key, value in theirs.items():
        if key in ours["model"]:
            assert ours["model"][key] == value, key
        elif key in ("lr_schedule", "optimizer"):
            assert value.items() <= ours[key].items()
        elif key not in ("model", "data", "init_params", "lora_freeze"):
            assert ours[key] == value, key
    assert config.model.title == {"pi0": "pi0", "pi05": "pi0.5", "pi0_fast": "pi0-FAST"}[theirs["model"]]
    transformers = ("language_model",) if theirs["model"] == "pi0_fast" else ("language_model", "action_expert")
    assert config.model.freeze == (transformers if theirs["lora_freeze"] else ())

    data = theirs["data"]
    for key in data.keys() & {"repo_id", "prompt_from_task", "default_prompt", "adapt_to_pi"}:
        assert ours["data"][key] == data[key], key
    assert config.data.use_delta_joint_actions == data.get(
        "use_delta_joint_actions", data.get("extra_delta_transform", False)
    )
    assert config.data.assets.asset_id == data["asset_id"]
    if "repack" in data:
        # An entry for the user's own recording leaves the cameras to be matched by name.
        cameras = list(data["repack"]["images"].values()) if config.data.repo_id else []
        assert list(config.data.cameras.by_slot().values()) == cameras

    # What openpi ships for inference only starts from its published checkpoint, with that one's statistics.
    published = f"gs://openpi-assets/checkpoints/{PUBLISHED.get(name, name)}"
    assert config.weight_loader.params_path == (theirs["init_params"] or f"{published}/params")
    assert config.data.assets.assets_dir == (data["assets_dir"] if theirs["init_params"] else f"{published}/assets")


def test_a_typo_gets_the_nearest_names():
    with pytest.raises(registry.ConfigError, match="Did you mean pi05_libero"):
        registry.get("pi05-libro")


def test_a_registered_variant_is_found_and_cannot_be_replaced(monkeypatch):
    monkeypatch.setattr(registry.lookup, "_entries", Named("config", registry.lookup._entries, registry.ConfigError))
    mine = registry.register(attrs.evolve(registry.get("pi05_libero"), name="mine", batch_size=64))
    assert registry.get("mine") == mine
    with pytest.raises(registry.ConfigError, match="exists already"):
        registry.register(mine)


def test_configs_are_frozen_and_hashable():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        registry.get("demo").batch_size = 1
    assert len({registry.get(name) for name in registry.names()}) == len(registry.names())


@pytest.mark.parametrize("name", registry.names())
def test_tiny_needs_no_download(name):
    """The tests run offline and with empty caches, so `fetch` fails if there is anything to download."""
    assert main(["fetch", name, "--tiny"]) == 0
    config = registry.tiny(registry.get(name))
    assert "://" not in registry.to_json(config)
    assert config.weight_loader.params_path is None
    assert (config.data.train_files[0] if config.trains_language else config.data.repo_id).startswith("builtin:")
    assert not (getattr(config.algorithm, "simulator", None) or "").startswith("libero")
    assert config.name == f"{name}.tiny"
