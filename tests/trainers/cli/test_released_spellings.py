"""Every flag, positional argument and spelling of release 0.1.0, and the values that the command must get for it."""

import inspect
import shlex
from pathlib import Path

import attrs
import pytest

from registry.command_line import Request
from trainers.cli import arguments, commands

POLICY = {"config": None, "backend": None, "dtype": None, "norm_stats": None, "default_prompt": None, "overrides": {}}
DEFAULTS = {
    "train": {"dry_run": False, "values": {}},
    "compute-norm-stats": {"max_frames": None, "plot": None, "values": {}},
    "fetch": {"values": {}},
    "list": {"robots": False, "format": "text"},
    "show": {"format": "text", "values": {}},
    "new": {"description": None, "overrides": []},
    "snapshot": {"check": False, "format": "text"},
    "diff": {"sides": (), "rev": None, "exit_code": False, "format": "text"},
    "sweep": {"count": None, "search_seed": 0, "dry_run": False, "format": "text", "overrides": []},
    "runs": {"patterns": (), "checkpoint_base_dir": Path("checkpoints"), "metric": (), "plot": None, "format": "text"},
    "verify": {"format": "text"},
    "convert": {"dtype": None, "norm_stats": None, "asset_id": None},
    "serve": POLICY | {"host": "127.0.0.1", "port": 8000, "api_key": None, "max_message_mb": 64},
    "eval": POLICY
    | {"format": "text", "data": None, "episodes": (), "max_episodes": 20, "plot": Path("eval.png")}
    | {"sim": None, "trials": 50, "videos": 1, "out": None, "parallel": None, "max_steps": None}
    | {"actions_per_call": None, "seed": 7, "simulator_seconds": 300},
    "completion": {},
}

# The shortest line of each command, and what it gives.
SHORTEST = {
    **{name: ("demo", {"base": "demo"}) for name in ("train", "compute-norm-stats", "fetch", "show")},
    **dict.fromkeys(("list", "snapshot", "diff", "runs"), ("", {})),
    **dict.fromkeys(("serve", "eval"), ("ckpt", {"source": "ckpt"})),
    "new": ("mine --from demo", {"name": "mine", "from_": "demo"}),
    "sweep": ("s.yaml", {"file": Path("s.yaml")}),
    "verify": ("run", {"path": Path("run")}),
    "convert": ("gs://a b --to hf", {"source": "gs://a", "destination": Path("b"), "to": "hf"}),
    "completion": ("bash", {"shell": "bash"}),
}

TEXTS = ("x", "None", "", "-", "-5", "-a b", "--a=b c", "a=b", "é 1")
# Commands, a flag that they have, and values for it.
FLAGS = [
    ("list show snapshot diff sweep runs verify eval", "--format", ("text", "json")),
    ("diff", "--format", ("markdown",)),
    ("diff", "--rev", TEXTS),
    ("compute-norm-stats", "--max-frames", (1,)),
    ("compute-norm-stats", "--max_frames", (9,)),
    ("compute-norm-stats runs eval", "--plot", (Path("a b.png"), Path("None"))),
    ("new", "--description", TEXTS),
    ("sweep", "--count", (3,)),
    ("sweep", "--search-seed", (4, -4)),
    ("runs", "--checkpoint-base-dir", (Path("a_b"),)),
    ("runs", "--checkpoint_base_dir", (Path("~/a"),)),
    ("convert serve eval", "--dtype", ("bfloat16", "float32")),
    ("convert serve eval", "--norm-stats", (Path("stats.json"),)),
    ("convert", "--asset-id", TEXTS),
    ("serve eval", "--config", ("demo", "entry.json")),
    ("serve eval", "--backend", ("jax", "torch")),
    ("serve eval", "--default-prompt", TEXTS),
    ("serve", "--host", ("::1",)),
    ("serve", "--port", (0, 65535)),
    ("serve", "--api-key", TEXTS),
    ("serve", "--max-message-mb", (1,)),
    ("eval", "--data", ("./recording",)),
    ("eval", "--sim", ("reach", "libero_130")),
    ("eval", "--out", (Path("results"),)),
    *(("eval", flag, (0, 3)) for flag in ("--videos", "--seed")),
    *(("eval", flag, (1,)) for flag in ("--max-episodes", "--trials", "--parallel", "--max-steps")),
    *(("eval", flag, (2,)) for flag in ("--actions-per-call", "--simulator-seconds")),
]

LINES = [
    ("list --robots --robots", {"robots": True}),
    ("list --format json --format text", {}),
    ("snapshot --check", {"check": True}),
    ("diff a b", {"sides": ("a", "b")}),
    ("diff --exit-code a --format json b@main", {"sides": ("a", "b@main"), "exit_code": True, "format": "json"}),
    ("runs a --metric loss 'b*' --metric=reward c", {"patterns": ("a", "b*", "c"), "metric": ("loss", "reward")}),
    ("verify -- -odd", {"path": Path("-odd")}),
    ("verify --format json -- --format", {"path": Path("--format"), "format": "json"}),
    ("convert --to=trainbook gs://a b", {"to": "trainbook"}),
    ("convert gs://a --to openpi-torch b", {"to": "openpi-torch"}),
    ("convert gs://a b --to hf --to rlinf", {"to": "rlinf"}),
    ("completion zsh", {"shell": "zsh"}),
    ("new --from=demo mine", {}),
    ("new mine --seed -1 --from demo --tiny a=b", {"overrides": ["--seed", "-1", "--tiny", "a=b"]}),
    ("new --batch_size=3 mine --from demo", {"overrides": ["--batch_size=3"]}),
    ("sweep --dry-run s.yaml", {"dry_run": True}),
    ("sweep s.yaml --tiny --count 2 --seed 1", {"count": 2, "overrides": ["--tiny", "--seed", "1"]}),
    ("serve --data.robot=aloha ckpt", {"overrides": {"data.robot": "aloha"}}),
    ("serve ckpt --model.tokenizer t --port 1 seed=2", {"port": 1, "overrides": {"model.tokenizer": "t", "seed": 2}}),
    (
        "eval ckpt --episodes 3 -1 2 --data.robot aloha",
        {"episodes": (3, -1, 2), "overrides": {"data.robot": "aloha"}},
    ),
    ("eval ckpt --episodes 1 2 --episodes 3 '--data=a b'", {"episodes": (3,), "data": "a b"}),
    ("eval --episodes=1 ckpt", {"episodes": (1,)}),
    ("eval --episodes 1 2 -- ckpt", {"episodes": (1, 2)}),
    *(
        (f"{name} {spelling}", {})
        for name in ("train", "compute-norm-stats", "fetch", "show")
        for spelling in ("--config-name demo", "--config_name demo", "--config-name=demo")
    ),
    ("show demo --seed 1 --format json --tiny", {"format": "json", "values": {"seed": 1, "tiny": True}}),
    ("train --seed 1 --config-name demo batch_size=2", {"values": {"seed": 1, "batch_size": 2}}),
    ("train demo --data.default-prompt -x", {"values": {"data.default_prompt": "-x"}}),
    *(
        (f"train demo {spelling}", {"dry_run": True, "values": {"dry_run": True}})
        for spelling in ("--dry-run", "--dry_run", "--dry-run=True", "--dry-run true", "dry_run=true", "+dry_run=True")
    ),
    *(
        (f"train demo {spelling}", {"values": {"dry_run": False}})
        for spelling in ("--no-dry-run", "--dry-run=False", "--dry-run --no_dry_run", "'{\"dry_run\": false}'")
    ),
]


def received(name, args):
    """What the command's function is called with, with its attrs classes opened."""
    bound, found = arguments.parse(commands.function(name), name, args), {}
    bound.apply_defaults()
    for key, value in bound.arguments.items():
        if isinstance(value, Request):
            found |= {"base": value.base.name, "values": value.values}
        else:
            found |= attrs.asdict(value, recurse=False) if attrs.has(type(value)) else {key: value}
    return found


def usual(name):
    return DEFAULTS[name] | SHORTEST[name][1]


def today(name):
    return received(name, SHORTEST[name][0].split())


def with_flags():
    """Each flag with each value, apart and after `=`, before and after the positional arguments."""
    for names, flag, values in FLAGS:
        for name in names.split():
            shortest = SHORTEST[name][0].split()
            for value in values:
                for words in ([flag, str(value)], [f"{flag}={value}"]):
                    for args in (shortest + words, words + shortest):
                        yield name, args, {flag[2:].replace("-", "_"): value}


@pytest.mark.parametrize("name", SHORTEST)
def test_a_command_keeps_its_defaults_and_reads_each_of_its_flags_in_every_place(name):
    assert usual(name).items() <= received(name, SHORTEST[name][0].split()).items()  # later releases add flags
    for _, args, expected in (case for case in with_flags() if case[0] == name):
        assert received(name, args) == today(name) | expected, args


@pytest.mark.parametrize(("line", "expected"), LINES)
def test_a_released_line_means_what_it_meant(line, expected):
    name, *args = shlex.split(line)
    assert received(name, args) == today(name) | expected


@pytest.mark.parametrize("flag", ["-h", "--help"])
@pytest.mark.parametrize("name", SHORTEST)
def test_help_needs_no_other_argument_and_gives_the_docstring_and_every_flag(name, flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        received(name, [flag])
    shown = " ".join(capsys.readouterr().out.split())
    assert inspect.getdoc(commands.function(name)).partition("\n")[0] in shown
    assert all(own.replace("_", "-") in shown for names, own, _ in FLAGS if name in names.split())
