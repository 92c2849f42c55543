"""Jobs on a real Slurm. Run them as `tests/with-slurm pytest -m slurm`."""

import os
import subprocess
from pathlib import Path

import pytest

import trainers
from tests.helpers import command_line, outcome, wait_until
from tests.trainers.studies.test_housekeeping import SECOND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.slurm,
    pytest.mark.skipif(
        "ClusterName=tests" not in (Path(os.environ["SLURM_CONF"]).read_text() if "SLURM_CONF" in os.environ else ""),
        reason="needs tests/with-slurm",
    ),
]
ON_SLURM = ("--launcher=slurm", "--gpus=0")


def test_a_job_outlives_its_time_limit_with_the_code_that_was_submitted(book):
    book.edit("net.py", "from torch", "import os\nimport time\n\nfrom torch")
    # The first job is too slow to finish.
    book.edit(
        "net.py",
        "    def loss(self, batch):\n",
        "    def loss(self, batch):\n        time.sleep(float(os.environ.get('PAUSE', 0)))\n",
    )
    flags = ("pick", "--num-train-steps=200", "--log-interval=7")
    book("train", *flags, "--exp-name=unbroken")
    pause = "--setup=export PAUSE=$((SLURM_RESTART_COUNT ? 0 : 1))"
    book("submit", *flags, "--run-dir=odd 100% $x 'run'", *ON_SLURM, "--time=2", pause)
    book.edit("constants.py", "1.0", "raise SystemExit('an edit has reached the job')")

    run = trainers.Run("odd 100% $x 'run'")
    wait_until(lambda: run.exists and run.status["state"] in ("finished", "failed"), 400)
    assert [launch["step"] > 0 for launch in run.launches] == [False, True], (run.path / "job/output.log").read_text()
    assert len({launch["job"]["id"] for launch in run.launches}) == 1
    found, unbroken = outcome(run), outcome(trainers.Run("checkpoints/pick/unbroken"))
    assert (found["arrays"], found["rows"]) == (unbroken["arrays"], unbroken["rows"])


def test_waiting_and_running_jobs_are_listed_and_cancelled(book):
    line = ("submit", "pick", "--num-train-steps=1000000", *ON_SLURM)
    book(*line, "--exp-name=held", "--sbatch=hold")
    book(*line, "--exp-name=busy")
    assert "has Slurm's job" in book(*line, "--exp-name=held", status=2)
    assert "nvalid partition" in book(*line, "--exp-name=lost", "--partition=none", status=2)
    busy = trainers.Run("checkpoints/pick/busy")
    wait_until(lambda: len(busy.metrics) > 2)
    assert [own["state"] for own in book.json("runs")] == ["running", "waiting"]
    book("cancel", "pick")
    assert [own["state"] for own in book.json("runs")] == ["stopped", "unstarted"]
    assert busy.steps[-1] == busy.latest["step"]


def test_a_killed_sweep_finds_its_jobs_again_and_a_pipeline_runs(book):
    line = command_line("trainbook", "sweep", "pick", "--seeds", 0, 1, "--exp-name=s", *ON_SLURM)
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(list(Path("checkpoints").glob("*/*/job/job.json"))) == 2)
        process.kill()
    book(*line[1:])
    assert [len(run.launches) for run in trainers.runs("s")] == [1, 1]

    book.add("entries.py", SECOND)
    assert "eval_action_error at step 2" in book("run", "place", "--exp-name=x", *ON_SLURM)
    assert trainers.Run("checkpoints/place/x").launches[0]["job"]["launcher"] == "slurm"
