"""What all commands share: the list of them, the answer to a mistake, and completion."""

import re
import shlex
from pathlib import Path

import pytest

from trainers.cli import commands, main


@pytest.mark.parametrize("args", [[], ["-h"], ["--help"]])
def test_the_overview_gives_the_first_line_of_each_commands_docstring(args, capsys):
    assert main(args) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[2:])
    assert rows == {name: commands.function(name).__doc__.splitlines()[0] for name in commands.NAMES}


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("list --fromat=json", "--fromat is not a flag. Did you mean --format"),
        ("list --form json", "Did you mean --format?"),
        ("convert a b --too hf", "Did you mean --to?"),
        ("eval ckpt --trails 3", "Did you mean --trials"),
        ("compute-norm-stats demo --max-frame 3", "Did you mean --max-frames"),
        ("train demo --dry-rnu", "Did you mean --dry-run"),
        ("new mine --from demo --descripton x", "Did you mean --description"),
        ("serve --prot 1 ckpt", "Did you mean --port"),
        ("eval ckpt --data.robto aloha", "Did you mean --data.robot"),
        (
            "show demo --fromat json --batch-sise 2",
            "Did you mean --format? - --batch-sise is not a flag.",
        ),
        ("eval ckpt --sim libero_spatail", "Did you mean libero_spatial"),
        ("eval ckpt --trials 3", "--trials: only for a simulator"),
        ("eval ckpt --sim reach --plot a.png", "--plot: only for replaying"),
        ("eval ckpt --episodes", "--episodes needs a value"),
        ("eval ckpt --episodes first", "--episodes"),
        ("eval ckpt --videos -1", "--videos: must be a whole number of at least 0, not '-1'"),
        ("sweep s.yaml --count 0", "--count: must be a whole number of at least 1, not '0'"),
        ("sweep s.yaml --dry-run=False", "--dry-run takes no value"),
        ("serve ckpt --port 65536", "from 0 to 65535"),
        ("serve ckpt --backend None", "'jax', 'torch'"),
        ("list --format jsno", "'text', 'json'"),
        ("diff --rev --exit-code", "--rev needs a value"),
        ("diff demo", "Give two configs"),
        ("verify a b", "'b' is one argument too many"),
        ("verify", "PATH"),
        ("convert a b", "--to"),
        ("completion fish", "'bash', 'zsh'"),
    ],
)
def test_a_mistake_is_refused_with_its_cause_before_anything_is_written(line, answer, capsys):
    assert main(line.split()) == 2
    out, errors = capsys.readouterr()
    assert answer in re.sub(r"[\s│]+", " ", errors)
    assert not out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainbook co", "compute-norm-stats compare convert completion"),
        ("trainbook completion ''", "bash zsh"),
        ("trainbook nothing ''", ""),
        ("bin/compute-norm-stats demo --max-f", "--max-frames"),
        ("train --config_name demo_g", "demo_grpo"),
        ("train demo --dr", "--dry-run"),
        ("train demo --lr_schedule.type co", "cosine constant"),
        ("trainbook sweep s.yaml --ti", "--time --tiny"),
        ("trainbook serve ckpt --ti", ""),
        ("trainbook serve ckpt --data.rob", "--data.robot"),
        ("trainbook serve ckpt --config demo_g", "demo_grpo"),
        ("trainbook new mine --from demo_g", "demo_grpo"),
        ("trainbook eval ckpt --sim libero_1", "libero_10 libero_130"),
        ("trainbook eval ckpt --backend ''", "jax torch"),
        ("trainbook eval ckpt --plot ''", ""),
        ("trainbook diff --exit-code demo_g", "demo_grpo"),
        ("trainbook list --", "--help --robots --format"),
    ],
)
def test_completion_follows_the_declarations(line, expected, capsys):
    assert main(["completion", "--words", *shlex.split(line)]) == 0
    assert capsys.readouterr().out.split() == expected.split()
