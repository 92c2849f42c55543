"""Pipelines, gc, cancel, and the Python interface."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import registry
import trainers
from tests.helpers import command_line, wait_until
from trainers.cli import main
from trainers.studies.launchers.local import Local

SECOND = """
registry.register(
    attrs.evolve(
        registry.get("pick"),
        name="place",
        weight_loader=registry.WeightLoader(params_path="entry:pick/best"),
        evaluations=("replay",),
    )
)
"""


@pytest.fixture
def jobs(monkeypatch):
    """The commands of the local launcher's jobs, which run in this process."""
    taken = []

    def submit(_, job):
        taken.append(f"{job.words[0]} {job.name}")
        return str(main(job.words))

    monkeypatch.setattr(Local, "submit", submit)
    monkeypatch.setattr(Local, "state", lambda *_: "ended")
    return taken


def test_a_pipeline_trains_what_is_missing_or_stale_and_keeps_the_stale_runs(book, jobs):
    def run(*flags):
        jobs.clear()
        return book("run", "place", "--exp-name=x", *flags), list(jobs)

    book.add("entries.py", SECOND)
    assert "Use `trainbook run`" in book("train", "place", "--exp-name=x", status=2)
    assert "has no episode 99" in book("run", "place", "--exp-name=x", "--data.episodes=99", status=2)
    assert (run("--dry-run")[1], Path("checkpoints").exists()) == ([], False)
    assert run()[1] == ["train pick.x", "train place.x", "eval place.x"]
    assert [link["run"] for link in book.json("lineage", "place/x")] == ["pick/x", "place/x"]
    assert run()[1] == []
    assert run("--num-train-steps=3")[1] == ["train place.x", "eval place.x"]
    assert len(trainers.Run("checkpoints/place/x").launches) == 2

    book.edit("constants.py", "1.0", "2.0")
    said, taken = run("--num-train-steps=3")
    assert "pick: stale, as code.transform.scale_arm changed" in said
    assert taken == ["train pick.x", "train place.x", "eval place.x"]
    assert sorted(own.name for own in Path("checkpoints/pick").glob("x*")) == ["x", "x.stale"]
    assert "in a circle" in book("run", "place", "--exp-name=x", "--weight-loader.params-path=entry:place", status=2)


def test_gc_shows_its_plan_and_spares_all_that_is_needed(book):
    def plan(*flags):
        found = book.json("gc", "--older-than=0d", *flags)["checkpoints"]
        return {own["path"].partition("pick/")[2]: own["kept"] for own in found}

    every = ("--save-interval=1", "--keep-last=9", "--num-train-steps=6")
    book.train("a", *every)
    book.train("b", "--weight-loader.params-path=pick/a/1", "--data.val-fraction=0", "--tags=paper")
    book.train("c", "--data.val-fraction=0")
    book("tag", "pick/a/2", "figure")
    Path("checkpoints/pick/a/3/mine.txt").write_text("")
    stopped = trainers.Run("checkpoints/pick/c")
    stopped.set_status("stopped", 2)
    expected = {
        "a/1": "another run started from it",
        "a/2": "tagged",
        "a/3": "not trainbook's alone",
        "a/4": None,
        "a/5": None,
        "a/6": "the best",
        "b/2": "tagged",
        "c/2": "its run can be resumed",
    }
    before = sorted(Path().rglob("*"))
    assert (plan(), sorted(Path().rglob("*"))) == (expected, before)
    assert "Nothing" in book("gc", "--yes")
    stopped.set_status("running", 2)
    with stopped.locked():
        assert plan("--unfinished", "--yes")["c/2"] == "its run is live"

    assert [own.parent.name for own in sorted(Path("checkpoints/pick/a").glob("*/train_state"))] == ["1", "2", "3", "6"]
    book("verify", "pick/a")
    book("eval", "pick/a/4")
    assert "no training state" in book.train("d", *every, "--resume-from=pick/a/4", status=2)
    plan("a", "--drop=checkpoints", "--yes")
    assert trainers.Run("checkpoints/pick/a").steps == [1, 2, 3, 6]


def test_python_gives_the_data_and_an_evaluation(book):
    book.train("a")
    with book.process():
        samples = trainers.dataset("pick")
        frame, batch = samples[5], samples.batch(0)
        assert (len(samples), frame["actions"].shape[0], len(batch["state"])) == (192, 3, 4)
        assert not np.allclose(samples.transformed(5)["state"], frame["state"])
        report = trainers.evaluate("pick/a", max_episodes=1, backend="torch")
        assert trainers.runs("a").to_pandas()["eval_action_error"][0] == report["action_error"]
        assert "<td" in registry.get("pick")._repr_html_()


@pytest.mark.slow
def test_cancel_stops_a_run_on_this_machine_after_a_save(book):
    line, run = (
        command_line("train", "pick", "--exp-name=a", "--num-train-steps=1000000"),
        trainers.Run("checkpoints/pick/a"),
    )
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(run.metrics) > 2)
        said = book("cancel", "a")
    assert (process.returncode, run.state) == (143, "stopped")
    assert f"saved at step {run.latest['step']}" in said
    assert "None of these" in book("cancel", "a", status=2)
