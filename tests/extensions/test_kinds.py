"""Registering kinds, choosing them by flags, and finding them again."""

import json
from pathlib import Path

import pytest

import registry
from registry.consequences import consequences
from robots import catalog, suites
from robots.named import REWARDS, TRANSFORMS
from tests.extensions import lab
from tests.extensions.lab import QUICK, train
from trainers.cli import main

WORDY = """
@registry.kind("my_lab.wordy")
class Wordy(registry.ModuleConfig):
    width: str = registry.setting("narrow", "How wide, in words.")
"""
CELL = """
import attrs, registry, trainers
from robots import catalog, suites, transforms

@registry.kind("notebook.rate")
class Rate(registry.ConstantSchedule):
    number: int = NUMBER

@transforms.register("mine")
class Mine(transforms.Transform):
    number = NUMBER
    def forward(self, sample): ...

trainers.register_reward("mine")(lambda response, example: NUMBER)
robot = catalog.register(attrs.evolve(catalog.POINTER, name="mine", control_hz=NUMBER))
suites.register(suites.Suite(name="mine", simulator="worlds:Mine", robot=robot))
registry.register(registry.TrainConfig(name="mine", lr_schedule=Rate()))
"""


def test_flags_and_help_are_those_of_the_chosen_class(repository, capsys):
    repository("experiments.py", extra=WORDY)
    assert registry.cli(["conv", "--model.width", "12"]).model.width == 12
    assert registry.cli(["conv", "--model.width", "12", "--model.type", "my_lab.wordy"]).model.width == "12"
    assert main(["show", "conv", "--model.width=wide"]) == main(["show", "conv", "--model.widht=1"]) == 2
    assert registry.cli(["conv", "--model.type=my_lab.wordy"]).model.width == "narrow"
    assert main(["show", "demo", "--model.width=1"]) == 2
    assert "Did you mean --model.width" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main(["train", "conv", "--model.type=my_lab.wordy", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert ("in words" in shown, "convolution" in shown, "paligemma" in shown) == (True, False, False)


def test_new_prints_a_variant_with_other_kinds(repository, capsys):
    repository("experiments.py", "schedules.py")
    flags = ["--model.width=8", "--lr-schedule.type=my_lab.halving", "--lr-schedule.period=3"]
    assert main(["new", "slim", "--from=conv", *flags]) == 0
    exec(capsys.readouterr().out, {"registry": registry, "attrs": __import__("attrs")})
    assert registry.fingerprint(registry.get("slim")) == registry.fingerprint(registry.cli(["conv", *flags]))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (WORDY.replace("wordy", "conv"), "'my_lab.conv' exists already, from {0}/experiments.py:23. Give the one at"),
        (WORDY.replace("my_lab.", ""), "needs a prefix of your own"),
        (WORDY.replace('("my_lab.wordy")', ""), "is registered under a tag"),
        (
            "class Bare(type(registry.get('conv').model)): ...\nregistry.TrainConfig(name='a', model=Bare())",
            "@registry.kind",
        ),
    ],
)
def test_a_repeated_or_missing_tag_is_refused(repository, capsys, code, message):
    repository("experiments.py", extra=code)
    assert main(["list"]) == 2
    assert message.format(Path.cwd()) in capsys.readouterr().err


def test_a_notebook_cell_that_is_run_again_replaces_what_it_registered(repository):
    repository()
    for number in (1, 2):
        exec(compile(CELL, f"<cell {number}>", "exec"), {"__name__": "__main__", "NUMBER": number})
        stored = registry.from_json(registry.to_json(registry.get("mine")))
        assert stored == registry.get("mine") == registry.cli(["mine", f"--lr-schedule.number={number}"])
        assert stored.lr_schedule.number == TRANSFORMS["mine"].number == REWARDS["mine"]("", None) == number
        assert catalog.get("mine").control_hz == suites.suite("mine").robot.control_hz == number


def test_without_the_users_code_a_run_can_be_read_but_not_run(capsys):
    with lab.inside(lab.write(".", "experiments.py")):
        train("conv", "checkpoints/conv/a", 1)
        train("conv", "checkpoints/conv/b", 1, "--model.width=8")
    Path("pyproject.toml").unlink()
    with lab.inside("."):
        capsys.readouterr()
        assert main(["diff", "checkpoints/conv/a", "checkpoints/conv/b"]) == 0
        assert "model.width: 64 -> 8" in capsys.readouterr().out
        assert main(["runs", "conv", "--format=json"]) == 0
        assert len(json.loads(capsys.readouterr().out)) == 2
        assert main(["verify", "checkpoints/conv/a"]) == 0
        for line in (["serve", "--port=0"], ["train", "--resume"]):
            assert main([line[0], "checkpoints/conv/a", line[1]]) == 2
            error = capsys.readouterr().err
            assert ("'my_lab.conv'" in error, "TRAINBOOK_CONFIGS" in error) == (True, True)


@pytest.mark.slow
def test_a_sweep_varies_a_users_field(repository, capsys):
    repository("experiments.py")
    Path("sweep.yaml").write_text(
        f"command: {['train', 'conv', '--num-train-steps=1', *QUICK, '${args}']}\n"
        "method: grid\nmetric: {name: loss, goal: minimize}\nparameters: {model.width: {values: [4, 8]}}"
    )
    assert main(["sweep", "sweep.yaml"]) == 0
    configs = [json.loads(file.read_text()) for file in Path("checkpoints/conv").glob("*/1/config.json")]
    assert sorted(config["model"]["width"] for config in configs) == [4, 8]


def test_a_diff_of_a_modules_field_warns_about_old_checkpoints(repository):
    repository("experiments.py")
    old, wider, narrow = (
        registry.flatten(registry.cli(["conv", flag]))
        for flag in ("--seed=42", "--model.width=8", "--model.dtype=bfloat16")
    )
    assert consequences(old, wider) == ["Old checkpoints may no longer load into this module, as model.width changed."]
    assert consequences(old, narrow) == []


def test_a_users_objective_may_be_the_one_that_reads_the_mask(dock):
    flags = ("--algorithm.simulator=None", "--model.action-horizon=16")
    plain, masked = (
        train("dock", "plain", 1, *flags),
        train("dock", "masked", 1, *flags, "--algorithm.mask-padded-steps"),
    )
    assert masked.latest["loss"] < plain.latest["loss"]


@pytest.mark.parametrize("flag", ["--data.episodes", "--data.exclude-episodes"])
def test_an_episode_that_a_users_source_lacks_is_refused(dock, capsys, flag):
    assert "has no episode 10; its 10 run from 0 to 9" in lab.refusal(capsys, "dock", flag, "3", "10")
