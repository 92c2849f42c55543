"""Bayesian search, early stopping, ablations and launchers."""

import json
import math
import random
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import trainers
from registry.sweep_file import read_sweep
from robots import UserError
from tests.helpers import command_line, outcome, wait_until
from trainers.runs.hyperband import Hyperband
from trainers.studies import search
from trainers.studies.launchers import Job, Resources, local
from trainers.studies.launchers.slurm import Slurm

SPACE = {
    "lr_schedule.peak_lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1.0},
    "batch_size": {"min": 1, "max": 16},
    "data.use_delta_joint_actions": {"values": [True, False]},
}


def sweep_file(**content):
    usual = {"command": ["train", "pick"], "method": "bayes", "metric": {"name": "loss"}, "parameters": SPACE}
    Path("s.yaml").write_text(json.dumps(usual | content))
    return read_sweep(Path("s.yaml"))


def objective(values):
    """0 at a rate of 1e-2, a batch of 12, and deltas."""
    rate, batch, delta = values.values()
    return (math.log10(rate) + 2) ** 2 + (batch - 12) ** 2 / 16 + 0.5 * (not delta)


def test_bayes_beats_random_at_an_equal_count():
    sweep, best = sweep_file(), []
    for seed in range(20):
        earlier = []
        for _ in range(25):
            point = search.suggest(sweep.parameters, earlier, seed)
            earlier.append((point, objective(search.values_at(sweep.parameters, point))))
        best.append((min(result for _, result in earlier), min(map(objective, sweep.trials(25, seed)))))
    bayes, drawn = np.transpose(best)
    assert bayes.mean() < 0.6 * drawn.mean()
    assert (bayes < drawn).sum() >= 14


def test_hyperband_saves_half_of_the_steps_and_keeps_a_good_trial(tmp_path):
    sweep, taken, losses = sweep_file(early_terminate={"type": "hyperband", "max_iter": 27, "s": 2}), 0, []
    assert sweep.bands == [3, 9]
    for seed in range(20):
        rule = Hyperband(folder=str(tmp_path / str(seed)), metric="loss", maximize=False, bands=sweep.bands, eta=3)
        finals, noise, finished = [*map(objective, sweep.trials(25, seed))], random.Random(seed), []
        for trial, final in enumerate(finals):
            behind = (
                band for band in rule.bands if rule.is_behind(str(trial), band, final + 5 / band + noise.gauss(0, 0.05))
            )
            taken += (end := next(behind, 27))
            finished += [final] * (end == 27)
        losses.append(min(finished) - min(finals))
    assert taken < 0.5 * 20 * 25 * 27
    assert max(losses) < 0.2


def test_a_trial_that_comes_to_a_band_again_after_a_kill_keeps_its_verdict(tmp_path):
    rule = Hyperband(folder=str(tmp_path), metric="loss", maximize=False, bands=[2], eta=3)
    losses = {"early": 2.0, "better": 1.0, "worse": 3.0}
    for _ in range(2):
        assert [trial for trial, loss in losses.items() if rule.is_behind(trial, 2, loss)] == ["worse"]


def test_an_ablation_crosses_entries_values_and_seeds(book):
    book.add("entries.py", "registry.register(attrs.evolve(registry.get('pick'), name='place', ema_decay=0.5))")
    line = ("sweep", "pick", "place", "--seeds", 0, 1, "--vary", "data.exclude-episodes=[],[8,9]", "--batch-size", 2)
    assert "--exp-name" in book(*line, status=2)
    trials = book.json(*line, "--exp-name=s", "--dry-run")["trials"]
    assert [(Path(own["path"]).parent.name, *own["values"].values()) for own in trials] == [
        (entry, episodes, seed) for entry in ("pick", "place") for episodes in ([], [8, 9]) for seed in (0, 1)
    ]
    assert not Path("checkpoints").exists()
    assert "Did you mean --batch-size" in book("sweep", "pick", "--vary=batch_sise=1,2", "--exp-name=s", status=2)


def test_jobs_side_by_side_get_gpus_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    job, processes = Job(name="j", words=(), folder=tmp_path, environment={}, devices=2), []

    def start(_command, environment, *_):
        processes.append(
            mock.Mock(pid=len(processes), gpus=environment["CUDA_VISIBLE_DEVICES"], **{"poll.return_value": None})
        )
        return processes[-1]

    monkeypatch.setattr(local, "start_bound", start)
    launcher = local.Local(Resources(), 2)
    launcher.submit(job), launcher.submit(job)
    processes[0].poll.return_value = 0
    launcher.submit(job)
    assert [own.gpus for own in processes] == ["4,5", "6,7", "4,5"]
    with pytest.raises(UserError, match="Pass --parallel 2"):
        local.Local(Resources(), 3).check(job)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("2:30", 150),
        ("12:00:05", 43205),
        ("2-3", 183600),
        ("1-0:30", 88200),
        ("1-1:1:1", 90061),
        ("1h", None),
    ],
)
def test_a_time_is_read_as_slurm_reads_it(text, seconds):
    assert Resources(time=text).seconds == seconds


def test_a_script_has_the_profile_and_keeps_text_as_text(book):
    book.add(
        "pyproject.toml",
        '\n[tool.trainbook.profiles.big]\npartition = "gpu"\ngpus = 4\ntime = "2-0"\nsetup = "module load cuda"',
    )
    book("submit", "pick", "--exp-name=x", "--profile=big", "--time=8", "--sbatch=qos=a b", "--print")
    for line in (
        "--partition=gpu",
        "--gpus-per-node=4",
        "--time=8",
        "--signal=B:USR1@120",
        '--qos="a b"',
        "\nmodule load cuda\n",
    ):
        assert line in book.printed.out
    assert not Path("checkpoints").exists()
    assert "Did you mean big" in book("submit", "pick", "--exp-name=x", "--profile=bgi", status=2)
    assert "one line" in book("submit", "pick", "--exp-name=x", "--partition=a\ntouch x", "--print", status=2)
    assert "has no episode 99" in book("submit", "pick", "--exp-name=x", "--data.episodes=99", "--print", status=2)

    (folder := Path("a $(touch hacked) `touch hacked` ' \" b/job").absolute()).mkdir(parents=True)
    job = Job(
        name="j", words=("$(touch hacked)",), folder=folder, environment={"X": "`touch hacked`"}, directory=folder
    )
    done = subprocess.run(["bash", "-c", Slurm(Resources()).script(job)], capture_output=True, text=True)
    assert (done.returncode, "'$(touch hacked)' is not a command" in done.stderr) == (2, True)
    assert not list(Path().rglob("hacked"))


@pytest.mark.slow
def test_killing_a_search_and_its_trials_at_random_loses_nothing(book):
    sweep_file(run_cap=6, early_terminate={"type": "hyperband", "min_iter": 2, "eta": 2})
    line = command_line(
        "trainbook", "sweep", "s.yaml", "--parallel=2", "--num-train-steps=12", "--save-interval=4", "--format=json"
    )
    rng, done = random.Random(0), {}

    def settled():
        runs = [trainers.Run(file.parent) for file in Path("checkpoints").glob("*/*/status.json")]
        return {run: (run.launches, run.metrics) for run in runs if run.status["state"] in ("finished", "pruned")}

    for _ in range(3):
        with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            before = len(list(Path("checkpoints").glob("*/*/metrics.jsonl")))
            wait_until(
                lambda before=before: (
                    len(list(Path("checkpoints").glob("*/*/metrics.jsonl"))) > before or process.poll() is not None
                )
            )
            time.sleep(rng.random())
            for child in psutil.Process(process.pid).children()[:1] if process.poll() is None else ():
                child.kill()
            time.sleep(rng.random())
            process.send_signal(signal.SIGKILL)
        assert all(settled()[run] == own for run, own in done.items())
        done = settled()
    trials = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["trials"]
    assert all(settled()[run] == own for run, own in done.items())
    assert len(trials) == len(settled()) == len(list(Path("checkpoints/pick").glob("s-*"))) == 6
    assert {own["state"] for own in trials} == {"finished", "pruned"}
    assert {max(row["step"] for row in rows) for _, rows in settled().values()} <= {2, 4, 8, 12}

    book("train", trials[0]["path"], "--exp-name=unbroken")
    assert (
        outcome(trainers.Run("checkpoints/pick/unbroken"))["arrays"]
        == outcome(trainers.Run(trials[0]["path"]))["arrays"]
    )


@pytest.mark.slow
def test_a_sweep_runs_on_ray(book):
    line = command_line("trainbook", "sweep", "pick", "--seeds", 0, 1, "--exp-name=s", "--launcher=ray", "--parallel=2")
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [own["n"] for own in book.json("compare", "s")["groups"]] == [2]
