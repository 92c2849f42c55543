"""What people type works, and what is past a limit is refused in a sentence."""

import sys
from pathlib import Path

import attrs
import pytest

import registry
from tests.helpers import tiny
from trainers.cli import main, openpi_serving
from trainers.launch.preflight import Preflight


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--port 9 policy:checkpoint --policy.dir run/9 --policy.config pi0_aloha",
            "run/9 --config=pi0_aloha --port 9",
        ),
        ("--env=droid", "gs://openpi-assets/checkpoints/pi05_droid --config=pi05_droid"),
        ("--env ALOHA policy:checkpoint --policy.config=mine --policy.dir=run", "run --config=mine"),
        ("run --default_prompt=go", "run --default_prompt=go"),
    ],
)
def test_openpis_serving_line_is_translated(theirs, ours):
    assert openpi_serving.translate(theirs.split()) == ours.split()


def test_openpis_serving_line_reaches_the_checkpoint(capsys):
    assert main(["serve", "--port=0", "policy:checkpoint", "--policy.config=pi0_aloha", "--policy.dir=./typo"]) == 2
    assert "typo does not exist" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["தமிழ்", "مُحَمَّد-2", "u\u0308ber", "実" * 85])
def test_a_run_may_be_named_in_any_script(name):
    assert registry.override(registry.get("demo"), ["--exp-name", name]).exp_name == name


@pytest.mark.parametrize("name", ["ж" * 128, "a" + "\u0308" * 200, "a/b", "\u0308"])
def test_a_name_that_no_folder_can_have_is_refused(name):
    with pytest.raises(registry.ConfigError, match="must be a folder name"):
        registry.override(registry.get("demo"), ["--exp-name", name])


@pytest.mark.parametrize("depth", [400, 100_000])
def test_deep_nesting_is_refused_in_a_flag_and_in_a_file(depth, capsys):
    deep = '{"a":' + "[" * depth + "]" * depth + "}"
    Path("deep.json").write_text(f'{{"name": "x", "policy_metadata": {deep}}}')
    assert main(["show", "demo", "--policy-metadata", deep]) == main(["show", "deep.json"]) == 2
    assert len(capsys.readouterr().err) < 1000
    with pytest.raises(registry.ConfigError, match="nested"):
        registry.from_json(Path("deep.json").read_text())


def test_a_closed_output_is_no_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["show", "demo"]) == 0


def test_pi05_brings_its_own_prompt_along_unless_that_was_chosen(caplog):
    def model(entry, *flags):
        own = registry.override(registry.get(entry), flags).model
        return own.discrete_state_input, own.max_token_len

    assert model("pi0_droid", "--model.pi05") == (True, 200)
    assert model("pi0_aloha", "--model.pi05", "--model.max-token-len=96") == (True, 96)
    assert model("pi05_aloha", "--model.no-pi05") == (False, 48)
    assert model("pi05_libero", "--model.action-horizon=5") == (False, 200)

    config = tiny("pi0_libero", "--model.max-token-len=48")
    Preflight(attrs.evolve(config, model=attrs.evolve(config.model, pi05=True)), fetch=False)
    assert "sees no state" in caplog.text
