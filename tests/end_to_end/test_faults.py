"""A run that is killed again and again ends as one that never was. The long form is `--kills 50`."""

import collections
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

import trainers
from tests.helpers import outcome, start, wait_until
from trainers.cli import main

MOMENTS = ("training", "saving", "pruning", "starting")
STEPS_A_KILL = 12  # more than one launch gets through


def drafts(run):
    """The steps whose folders are being written or removed."""
    names = [path.name.split(".")[1] for path in run.path.glob(".*.draft")]
    return [int(name) for name in names if name.isdecimal()]


def is_saving(run):
    return any(step > max(run.steps, default=0) for step in drafts(run))


def is_pruning(run):
    return any(step < max(run.steps, default=0) for step in drafts(run))


def launches(run):
    return (
        (run.path / "provenance.json").read_text().count('"command"') if (run.path / "provenance.json").exists() else 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.long), "torch"])
def test_a_run_that_is_killed_at_random_ends_with_the_same_bits(backend, request):
    kills, rng = request.config.getoption("--kills"), random.Random(f"faults on {backend}")
    flags = [
        *(f"--backend={backend}", f"--num-train-steps={STEPS_A_KILL * kills}", "--num-workers=1", "--resume-or-start"),
        *("--log-interval=5", "--save-interval=2", "--keep-period=40", "--eval-interval=14"),
        *("--data.val-fraction=0.2", "--algorithm.val-samples=12"),
    ]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path("compiled").absolute())}

    def launch(name):
        return start(*flags, f"--run-dir={name}", env=environment, stdout=subprocess.DEVNULL, stderr=None)

    assert launch("unbroken").wait() == 0
    run, hit = trainers.Run("broken"), collections.Counter()
    for kill in range(kills):
        moment, before, saved = MOMENTS[kill % len(MOMENTS)], launches(run), max(run.steps, default=0)
        with launch("broken") as process:

            def wait_for(condition, process=process):
                wait_until(lambda: process.poll() is not None or condition())

            if moment != "starting":
                wait_for(lambda before=before: launches(run) > before)
                wait_for(lambda saved=saved: max(run.steps, default=0) > saved if moment == "training" else True)  # noqa: B023
            if moment in ("saving", "pruning"):
                wait_for(lambda: (is_saving if moment == "saving" else is_pruning)(run))  # noqa: B023
            time.sleep(rng.random() * {"starting": 6, "training": 1, "saving": 0.3, "pruning": 0.004}[moment])
            process.kill()
        assert process.returncode == -9, "it ended before it could be killed"
        hit[
            "start" if launches(run) == before else "prune" if is_pruning(run) else "save" if is_saving(run) else "step"
        ] += 1
        assert max(run.steps, default=0) >= saved
        assert all(main(["verify", str(run.path / str(step))]) == 0 for step in run.steps[-1:])

    print(f"{backend}: {kills} kills by step {max(run.steps)}, in: {dict(hit)}")
    assert launch("broken").wait() == 0
    assert hit["save"] > 0
    assert hit["prune"] > 0 or kills < 20  # it takes milliseconds, so a few tries may all miss it
    assert outcome(run) == outcome(trainers.Run("unbroken"))
    assert main(["verify", "broken"]) == 0
    assert not drafts(run)
