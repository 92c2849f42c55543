"""A user's own repository, through the installed commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import registry
from tests.helpers import ROOT, command, command_line

HEAD = "import attrs\nimport registry\nbase = registry.get('demo')\n"


def trainbook(*args, status=0, **options):
    result = command("trainbook", *args, **options)
    assert result.returncode == status, result.stderr + result.stdout
    assert "Traceback" not in result.stderr
    return result.stdout if status != 2 else result.stderr


def as_json(*args, **options):
    return json.loads(trainbook(*args, "--format", "json", **options))


def git(*args):
    subprocess.run(
        ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args], check=True, capture_output=True
    )


def edit(old, new):
    text = Path("experiments.py").read_text()
    assert old in text
    Path("experiments.py").write_text(text.replace(old, new))


@pytest.fixture
def lab():
    """The example's desk arm entries, with their snapshots committed on main."""
    shutil.copytree(ROOT / "examples/my_lab", ".", dirs_exist_ok=True)
    Path("pyproject.toml").write_text("[tool.trainbook]\nconfigs = ['experiments.py']")
    trainbook("snapshot")
    git("init", "--initial-branch=main")
    git("add", ".")
    git("commit", "-m", "Add the experiments")


def test_entries_come_from_files_and_modules_and_are_found_from_below(lab):
    Path("lab").mkdir()
    Path("lab/more.py").write_text(
        HEAD + "import experiments\nprint('noise')\nregistry.register(attrs.evolve(experiments.DESK, name='more'))"
    )
    Path("lab/json.py").write_text(HEAD + "registry.register(attrs.evolve(base, name='odd_file_name'))")
    rows = as_json("list", cwd="lab", env=os.environ | {"TRAINBOOK_CONFIGS": "lab.more, json.py"})
    assert {row["name"] for row in rows} == {*registry.names(), "stack_cups", "sort_pens", "more", "odd_file_name"}
    assert "desk_arm  " in trainbook("list")
    assert as_json("show", "pi05_lerobot", "--data.robot", "desk_arm")["data"]["robot"]["control_hz"] == 30


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("registry.register(base)", "mine.py:4: A config named 'demo' exists already, from trainbook itself"),
        ("for _ in 1, 2:\n  registry.register(attrs.evolve(base, name='a'))", "exists already, from {}/mine.py:5"),
        ("attrs.evolve(base, batch_size=0)", "mine.py:4: batch_size must be greater than 0"),
        ("attrs.evolve(base, batch_sise=1)", "mine.py:4: TypeError"),
        ("def f():\n  return 1 / 0\nf()", "mine.py:5: ZeroDivisionError"),
        ("x = (", "mine.py:4: SyntaxError"),
        ("import no_such_module", "mine.py:4: ModuleNotFoundError"),
    ],
)
def test_an_error_in_a_config_file_names_the_file_and_line(line, message):
    Path("mine.py").write_text(HEAD + line)
    assert message.format(Path.cwd()) in trainbook("list", status=2, env=os.environ | {"TRAINBOOK_CONFIGS": "mine.py"})


def test_files_saved_on_windows_work(lab):
    before = as_json("show", "stack_cups")
    Path("shown.json").write_text(json.dumps(before, indent=2))
    for file in ("pyproject.toml", "experiments.py", "shown.json", "snapshots/stack_cups.txt"):
        Path(file).write_text(Path(file).read_text(), "utf-8-sig", newline="\r\n")
    assert as_json("show", "stack_cups") == as_json("show", "shown.json") == before
    trainbook("snapshot", "--check")


@pytest.mark.parametrize(
    "args",
    ["list", "show pi05_libero", "diff pi0_libero pi05_libero", "snapshot --check", "--help", "train demo --help"],
)
def test_reading_the_registry_imports_no_framework(args):
    result = command("trainbook", *args.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "trainers.cli" in imported
    assert not imported & {"jax", "torch", "ray", "wandb", "pyarrow", "av", "tensorstore", "ml_dtypes"}


def test_show_derives_sizes_and_a_fingerprint_that_any_process_agrees_on():
    derived = as_json("show", "pi05_lerobot_lora", "--backend=torch", env=os.environ | {"PYTHONHASHSEED": "1"})[
        "derived"
    ]
    assert (derived["parameters"], derived["trainable_parameters"]) == (3_403_421_456, 466_957_072)
    assert derived["tokens_per_sample"]["total"] == 3 * 256 + 200 + 50
    assert derived["checkpoint_bytes"] == 12 * 466_957_072 + 2 * (3_403_421_456 - 466_957_072)
    assert derived["fingerprint"] == registry.fingerprint(registry.get("pi05_lerobot_lora"))


def test_a_stale_snapshot_fails_the_check_with_its_diff(lab):
    Path("snapshots/notes.txt").write_text("not a snapshot")
    trainbook("snapshot", "--check")
    edit("action_horizon=30", "action_horizon=31")
    edit(', "sort_pens")', ",)")
    output = trainbook("snapshot", "--check", status=1)
    assert "-model.action_horizon: 30\n+model.action_horizon: 31" in output
    assert Path("snapshots/sort_pens.txt").exists()

    trainbook("snapshot")
    trainbook("snapshot", "--check")
    assert sorted(path.name for path in Path("snapshots").iterdir()) == ["notes.txt", "stack_cups.txt"]


def test_a_shared_change_is_stated_once_with_its_consequence(lab):
    assert trainbook("diff", "--rev", "main", "--exit-code") == "No differences.\n"
    edit("num_train_steps=10_000", "num_train_steps=20_000, log_interval=5")
    edit('Joint("elbow", unit="deg")', 'Joint("elbow", unit="rad")')
    text = trainbook("diff", "--rev", "main", "--exit-code", status=1)
    assert text.count("num_train_steps: 10000 -> 20000\n      in 2 entries: sort_pens, stack_cups") == 1
    assert 'data.robot.state.2.unit: "deg" -> "rad"' in text
    assert text.index("num_train_steps") < text.index("no longer spans the run") < text.index("log_interval")
    assert "\033[31m10000" in trainbook("diff", "--rev", "main", env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": ""})
    assert as_json("diff", "stack_cups@main", "stack_cups")["changes"][1:] == [
        {"path": "num_train_steps", "old": 10000, "new": 20000, "affects_results": True},
        {"path": "log_interval", "old": 100, "new": 5, "affects_results": False},
    ]


def test_added_removed_and_renamed_entries_are_listed(lab):
    edit('"sort_pens")', '"sort_pencils")')
    edit("name=task,", 'name=task.replace("cups", "mugs"),')
    printed = trainbook("new", "long", "--from", "stack_mugs", "--model.action-horizon", "60")
    with Path("experiments.py").open("a") as file:
        file.write(printed)
    assert "batch_size" not in printed
    review = as_json("diff", "--rev", "HEAD")
    assert (review["added"], review["removed"], review["renamed"]) == (
        ["long", "sort_pencils"],
        ["sort_pens"],
        {"stack_cups": "stack_mugs"},
    )
    assert "long, like stack_mugs but for\n      model.action_horizon: 30 -> 60" in trainbook("diff", "--rev", "HEAD")


def test_old_revisions_are_read_and_never_run(lab):
    good = Path("experiments.py").read_text()
    Path("experiments.py").write_text("open('ran', 'w')")
    with Path("snapshots/stack_cups.txt").open("a") as file:
        file.write("field_of_another_release: 1\n")
    git("commit", "-am", "Old")
    Path("experiments.py").write_text(good)
    assert as_json("diff", "stack_cups@HEAD", "stack_cups")["changes"] == [
        {"path": "field_of_another_release", "old": 1, "new": None, "affects_results": True, "absent": "new"}
    ]
    assert not Path("ran").exists()
    assert "Cannot read the revision '--output=x'" in trainbook("diff", "--rev=--output=x", status=2)
    assert "Did you mean stack_cups" in trainbook("diff", "stack_cup@main", "stack_cups", status=2)


def test_users_text_stays_text_in_markdown_and_on_the_terminal():
    prompt = "``a` | <img src=x> **b** @everyone [c](d)\n# e \x1b[31m \x9b"
    Path("b.json").write_text(
        registry.to_json(registry.with_values(registry.get("demo"), {"data.default_prompt": prompt}))
    )
    tokens = MarkdownIt().parse(trainbook("diff", "demo", "b.json", "--format", "markdown"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert inline[-1].content.startswith(json.dumps(prompt.partition(" \x1b")[0])[:-1])
    assert trainbook("diff", "demo", "b.json").replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_run_with_a_custom_transform_repeats_and_serves_only_with_its_code(lab):
    quick = ["--tiny", "--backend=torch", "--no-wandb-enabled", "--num-train-steps=2", "--num-workers=1"]
    Path("shown.json").write_text(trainbook("show", "stack_cups", *quick, "--format=json"))
    trainbook("train", "shown.json", "--exp-name=first")
    first = Path("checkpoints/stack_cups.tiny/first")
    trainbook("train", first / "config.json", "--exp-name=again", "--num-workers=0")
    assert [change["path"] for change in as_json("diff", first / "2", first.with_name("again"))["changes"]] == [
        "exp_name",
        "num_workers",
    ]
    results = as_json("runs", "stack_cups.tiny")
    assert results[0]["metrics"]["val_loss"] == results[1]["metrics"]["val_loss"]

    # The generated joints swing around 0.5, and the statistics are of what the transform makes of them.
    means = json.loads((first / "2/assets/generated/norm_stats.json").read_text())["norm_stats"]["actions"]["mean"]
    assert max(means[:4]) < 0.02 < 0.3 < means[4]
    script = """if True:
        import sys, numpy as np, trainers
        picture = np.zeros((8, 8, 3), np.uint8)
        request = {"state": np.full(5, 0.5), "images": {"front": picture, "wrist": picture}, "prompt": "go"}
        actions = trainers.load_policy(sys.argv[1], "torch").infer(request)["actions"]
        assert actions.shape == (30, 5) and 0.2 < actions[:, :4].mean() < 0.8
    """
    assert subprocess.run([sys.executable, "-c", script, first]).returncode == 0
    Path("pyproject.toml").unlink()
    refused = subprocess.run([sys.executable, "-c", script, first], capture_output=True, text=True)
    assert "No transform is named 'degrees_to_radians'" in refused.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainbook s", "show snapshot sweep submit serve"),
        ("train st", "stack_cups"),
        ("trainbook diff demo so", "sort_pens"),
        ("train demo --lr-schedule.pe", "--lr-schedule.peak-lr"),
        ("train demo --no-w", "--no-wandb-enabled"),
        ("train demo --data.robot d", "desk_arm droid"),
        ("trainbook diff --format m", "markdown"),
    ],
)
def test_bash_completes(lab, line, expected):
    script = f"""
        eval "$(trainbook completion bash)"
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        _trainbook
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(command_line('trainbook')[0]).parent}:{os.environ['PATH']}"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert result.stdout.strip() == expected
