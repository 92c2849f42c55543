"""`registry.cli()` in a user's script."""

import json
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import registry

SCRIPT = """
import attrs, registry
registry.register(attrs.evolve(registry.get("demo"), name="mine", seed=123, description="Stacks cups."))
print(registry.to_json(registry.cli()))
"""


def script(*args):
    Path("fit.py").write_text(SCRIPT)
    return subprocess.run([sys.executable, "fit.py", *args], capture_output=True, text=True)


def test_a_script_gets_its_own_entry_with_the_overrides():
    config = json.loads(script("mine", "--batch_size", "6", "model.action_horizon=9").stdout)
    assert (config["name"], config["seed"], config["batch_size"]) == ("mine", 123, 6)
    assert config["model"]["action_horizon"] == 9


def test_help_names_the_script_and_shows_the_entrys_values():
    result = script("mine", "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert all(text in result.stdout for text in ("usage: fit.py mine", "Stacks cups.", "--tiny", "123)"))


@pytest.mark.parametrize(
    ("args", "answers"),
    [
        (["mien", "--batch-sise", "3"], ["2 problems", "Did you mean mine", "Did you mean --batch-size"]),
        ([], ["fit.py NAME [overrides]", "Yours are: mine."]),
    ],
)
def test_a_script_exits_with_2_and_all_mistakes(args, answers):
    result = script(*args)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ")
    assert all(answer in result.stderr for answer in answers)


def test_given_arguments_replace_those_of_the_process_and_win_over_tiny():
    expected = attrs.evolve(registry.tiny(registry.get("pi05_libero")), batch_size=2)
    assert registry.cli(["--batch-size=2", "--tiny", "--config-name", "pi05_libero"]) == expected
