"""The user's code is part of the experiment."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import registry
import trainers
from robots import UserError
from tests.helpers import batches_of, column, request_for

RUN = trainers.Run("checkpoints/pick/a")
STATISTICS = Path("assets/pick/stack_cups/norm_stats.json")


def test_an_edited_constant_shows_in_review_recomputes_statistics_and_is_refused(book):
    book("snapshot")
    for line in ("init -q -b main", "add snapshots", "-c user.name=t -c user.email=t@example.com commit -qm Add"):
        subprocess.run(["git", *line.split()], check=True)
    book.train("a")
    before, fingerprint = json.loads(STATISTICS.read_text()), book.json("show", "pick")["derived"]["fingerprint"]

    book.edit("constants.py", "UNUSED = 1", "UNUSED = 2  # a comment")
    book.edit("tf.py", "return 1", "return 2")
    book.edit(
        "tf.py", "class ScaleArm(transforms.Transform):", 'class ScaleArm(transforms.Transform):\n    """Scales."""'
    )
    book("snapshot", "--check")
    assert "Computed" not in book.train("a", "--resume", "--num-train-steps=3") + book.train("b", "--dry-run")

    book.edit("constants.py", "1.0", "57.3")
    assert "code.transform.scale_arm" in book("diff", "--rev=main", "--exit-code", status=1)
    assert "statistics need recomputing" in book("diff", "pick/a", "pick")
    book("snapshot", "--check", status=1)
    assert book.json("show", "pick")["derived"]["fingerprint"] == fingerprint
    for line in (
        ("train", RUN.path / "config.json", "--resume", "--num-train-steps=4"),
        ("eval", "pick/a"),
        ("serve", "pick/a", "--port=0"),
    ):
        assert "--allow-changed-code" in book(*line, status=2)
    with book.process():
        with pytest.raises(UserError, match="scale_arm"):
            trainers.load_policy(RUN)
        assert trainers.load_policy(RUN, allow_changed_code=True).robot.name
    book.train("b")
    stds = [own["norm_stats"]["actions"]["std"][0] for own in (before, json.loads(STATISTICS.read_text()))]
    assert stds[1] == pytest.approx(57.3 * stds[0])

    book("eval", "pick/a", "--allow-changed-code")
    assert book.json("runs", "a")[0]["evaluations"][0]["changed_code"] == ["code.transform.scale_arm"]
    book.train("a", "--resume", "--num-train-steps=4", "--allow-changed-code")
    assert "code.transform.scale_arm" in [change["path"] for change in RUN.launches[-1]["changes"]]
    book("eval", "pick/a")


def test_a_changed_calibration_file_is_found_by_the_outputs_that_the_checkpoint_keeps(book):
    book.edit("constants.py", "1.0", "float(open('scale.txt').read())")
    Path("scale.txt").write_text("2")
    book.train("a")
    Path("scale.txt").write_text("2.01")
    assert "scale_arm" in book("eval", "pick/a", status=2)
    assert "other state and actions" in book.train("a", "--resume", "--num-train-steps=3", status=2)
    assert "Computed statistics" in book.train("b")


def test_a_transform_that_draws_its_own_noise_is_not_taken_for_changed(book):
    book.edit("tf.py", "*= SCALE", "*= np.random.uniform(1, 2)")
    book.train("a")
    assert "Action error" in book("eval", "pick/a")


@pytest.mark.slow
def test_an_edited_model_is_refused_by_a_resume_and_by_its_sweep(book):
    Path("s.yaml").write_text("command: [train, pick]\nmethod: grid\nparameters: {batch_size: {values: [2]}}")
    book.train("a")
    book("sweep", "s.yaml")
    book.edit("net.py", ".square()", ".abs()")
    assert "code.model.lab.linear" in book.train("a", "--resume", "--num-train-steps=3", status=2)
    assert "code.model.lab.linear" in book("sweep", "s.yaml", status=2)


def test_a_transforms_fields_are_flags_and_are_stored_and_diffed(book):
    book.edit("entries.py", '("scale_arm",)', '("scale_arm", tf.Shift(by=2))')
    with book.process():
        config = registry.get("pick")
        assert registry.from_json(registry.to_json(config)) == config
        flat = registry.flatten(config)
        assert (flat["data.transforms"], flat["data.transforms.shift.by"]) == (["scale_arm", "shift"], 2.0)
        for words in (
            ["--data.transforms.shift.by", "3"],
            ["data.transforms.1.by=3"],
            ['{"data": {"transforms": {"shift": {"by": 3}}}}'],
        ):
            assert registry.override(config, words).data.transforms[1].by == 3
        assert registry.override(config, ["--data.transforms", "shift"]).data.transforms[0].by == 2
        twice = registry.override(config, ["--data.transforms", "shift", "shift", "--data.transforms.1.by=5"])
        assert [item.by for item in twice.data.transforms] == [2, 5]
        assert registry.fingerprint(twice) != registry.fingerprint(config)
    assert "--data.transforms.shift.by" in book.train("a", "--data.transforms.shift.bye=1", status=2)
    assert "a finite number" in book.train("a", "--data.transforms.shift.by=far", status=2)
    book.train("a", "--data.transforms.shift.by=7")
    assert "data.transforms.shift.by: 2.0 -> 7.0" in book("diff", "pick", "pick/a")

    book.edit("tf.py", "by: float = 0.0", "by: float = 1.0")  # the run holds its own value
    book("eval", "pick/a")
    book.add("entries.py", book("new", "winner", "--from", "pick/a"))
    assert book.json("show", "winner")["derived"]["fingerprint"] == RUN.launches[0]["fingerprint"]
    assert book.json("show", "winner")["exp_name"] is None
    Path("pyproject.toml").unlink()
    assert book.json("runs")[0]["state"] == "finished"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('@transforms.register("shift")\n', "", "has no name"), ("by: float", "by: np.ndarray", "cannot be stored")],
)
def test_a_value_that_a_config_cannot_hold_is_refused(book, old, new, message):
    book.edit("entries.py", '("scale_arm",)', "(tf.Shift(by=2.0),)")
    book.edit("tf.py", old, new)
    assert message in book("show", "pick", status=2)


WIDTHS = """

@transforms.register("widths")
class Widths(transforms.Transform):
    def forward(self, sample):
        sample["state"] = np.append(sample["state"], np.cos(sample["state"][:2]))
        if "actions" in sample:
            sample["actions"] = sample["actions"][:, 1:]
        return sample

    def inverse(self, sample):
        return {**sample, "actions": np.insert(sample["actions"], 0, 0.25, axis=1)}
"""


@pytest.mark.parametrize("pads", [False, True])
def test_a_transform_may_change_widths_and_deltas_follow_the_joints_that_it_keeps(book, pads):
    book.add("tf.py", WIDTHS)
    entry = (
        ("pi05_lerobot", "--tiny", "--backend=torch", "--num-workers=0", "--no-wandb-enabled") if pads else ("pick",)
    )
    book(
        "train",
        *entry,
        "--run-dir=r",
        "--num-train-steps=1",
        "--data.transforms=widths",
        "--data.use-delta-joint-actions",
    )
    with book.process():
        policy = trainers.load_policy("r", "torch")
        robot, actions = policy.robot, policy.infer(request_for(policy.robot))["actions"]
        assert policy.config.data.delta_from[:2] == (robot.state[1].name, robot.state[2].name)
    [file] = Path("r/1/assets").glob("*/norm_stats.json")
    widths = {key: len(own["mean"]) for key, own in json.loads(file.read_text())["norm_stats"].items()}
    assert widths == {"state": len(robot.state) + 2, "actions": len(robot.actions) - 1}
    assert (actions.shape[1], set(actions[:, 0])) == (len(robot.actions), {0.25})


def test_a_transform_for_training_is_seeded_and_leaves_statistics_and_validation_alone(book):
    book.add(
        "tf.py",
        "\n\n@transforms.register('jitter')\nclass Jitter(transforms.Transform):\n"
        "    def in_training(self, sample, rng):\n        return {**sample, 'state': sample['state'] + rng.normal()}\n",
    )
    book.train("a")
    book.train("b", "--data.transforms=jitter")
    plain, jittered = RUN, trainers.Run("checkpoints/pick/b")
    assert plain.metrics[0] == jittered.metrics[0]
    assert column(plain, "loss")[0] != column(jittered, "loss")[0]
    with book.process():
        batches = batches_of(registry.override(registry.get("pick"), ["exp_name=c", "data.transforms=jitter"]))
        whole, half = batches.training(3, range(4))["state"], batches.training(3, range(2, 4))["state"]
    np.testing.assert_array_equal(whole[2:], half)
