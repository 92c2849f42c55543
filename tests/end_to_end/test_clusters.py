"""Several devices, workers and nodes, on a real Ray that keeps to loopback."""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import registry
import trainers
from tests.helpers import column, command, have_ended, outcome, read_until, start, train, train_args
from trainers.cli import main
from trainers.launch.cluster.node import LOOPBACK, Node, free_port, new_token, prepare_environment

TWO = ("--cluster.workers=2", "--fsdp-devices=2")
TWENTY_STEPS = (
    *("--num-train-steps=20", "--save-interval=5", "--keep-period=10", "--ema-decay=0.9"),
    *("--data.val-fraction=0.2", "--algorithm.val-samples=20", "--eval-interval=10"),
)
USER_CODE = """
import attrs, registry
from robots import transforms

@transforms.register("halve")
class Halve(transforms.Transform):
    def forward(self, sample):
        return {**sample, "state": sample["state"] / 2}

base = registry.get("libero_sft_lora")
registry.register(attrs.evolve(base, name="mine", data=attrs.evolve(base.data, transforms=("halve",))))
"""


@contextlib.contextmanager
def launched(*flags, entry="libero_sft", **options):
    with start(*flags, entry=entry, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    shown, error = process.communicate(timeout=400)
    assert process.returncode == status, shown + error
    assert "Traceback" not in error
    return shown + error


def assert_close(run, other, rtol=1e-4):
    assert column(run, "step") == column(other, "step")
    for name in ("loss", "grad_norm", "param_norm", "val_loss"):
        np.testing.assert_allclose(column(run, name), column(other, name), rtol=rtol)


def logged(run, pattern):
    return re.findall(pattern, (run.path / "train.log").read_text())


def held_bytes(run):
    return [int(count) for count in logged(run, r"Holding (\d+) bytes")]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("jax", marks=[pytest.mark.xdist_group("jax"), pytest.mark.long]),
        pytest.param("torch", marks=pytest.mark.xdist_group("torch")),
    ],
)
def runs(request, tmp_path_factory):
    """The flags, and the runs that they give in one process and on two workers."""
    folder = tmp_path_factory.mktemp("scaling")
    flags = (*TWENTY_STEPS, f"--backend={request.param}", f"--assets-base-dir={folder}/assets")
    for name, more in (("one", ()), ("two", TWO)):
        with launched(*flags, *more, f"--run-dir={folder / name}", cwd=folder) as process:
            finish(process)
    return flags, trainers.Run(folder / "one"), trainers.Run(folder / "two")


@pytest.mark.slow
def test_two_workers_log_what_one_process_does_and_each_holds_half(runs):
    _, one, two = runs
    assert_close(two, one)
    assert held_bytes(two) == pytest.approx([held_bytes(one)[0] / 2] * 2, rel=0.01)
    assert main(["verify", str(two.path)]) == 0


@pytest.mark.slow
@pytest.mark.long
def test_their_checkpoint_resumes_on_one_on_three_by_layer_and_on_the_other_backend(runs):
    flags, _, two = runs
    other = "jax" if two.config.backend == "torch" else "torch"
    for name, more in (
        ("one", ()),
        ("other", (f"--backend={other}",)),
        ("by_layer", (*TWO, "--fsdp-gather=layer")),
        ("three", ("--cluster.workers=3", "--fsdp-devices=3")),
    ):
        shutil.copytree(two.path, name, ignore=lambda folder, _: ["20"] * (Path(folder) == two.path))
        with launched(*flags, *more, f"--run-dir={name}", "--resume") as process:
            assert "/10." in finish(process)
        assert_close(trainers.Run(name), two, rtol=1e-3 if name == "other" else 1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_worker_leaves_no_mark_on_the_result(runs):
    flags, _, two = runs
    run = trainers.Run("run")
    with launched(*flags, *TWO, "--run-dir=run", "--wandb-enabled") as process:
        read_until(process, "Saved")
        os.kill(int(logged(run, r"Worker 1: process (\d+)")[0]), signal.SIGKILL)
        assert re.search(r"All start again from step [1-9]", finish(process))
    assert outcome(run) == outcome(two)
    assert len(list(run.path.glob("wandb/offline-run-*"))) == 1


@pytest.mark.long
@pytest.mark.slow
def test_without_file_locks_two_workers_save_at_a_signal_or_a_dead_loader_and_resume_to_the_bit(runs):
    flags, _, two = runs
    if two.config.backend == "jax" or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and only Torch's processes take locks to meet")
    run, flags = trainers.Run("run"), (*flags, *TWO, "--run-dir=run", "--resume-or-start", "--num-workers=1")

    def launched_where_locks_give(error):
        library, source = Path(f"{error}.so").absolute(), Path(__file__).with_name("without_locks.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-DLOCK_ERROR={error}", "-o", library, source], check=True)
        return launched(*flags, env=os.environ | {"LD_PRELOAD": str(library)})

    with launched_where_locks_give(errno.ENOSYS) as process:
        read_until(process, "step 1:")
        for member in (process, *psutil.Process(process.pid).children(recursive=True)):  # as some schedulers do
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGUSR1)
        assert "Stopped by SIGUSR1 after saving" in finish(process, 138)
    with launched_where_locks_give(0) as process:
        read_until(process, "grad_norm")
        psutil.Process(int(logged(run, r"Worker 1: process (\d+)")[-1])).children()[0].kill()
        assert "ended with status -9" in finish(process, 1)
    assert run.steps[-1] == run.latest["step"]
    with launched_where_locks_give(errno.ENOSYS) as process:
        finish(process)
    assert outcome(run) == outcome(two)


@pytest.mark.slow
@pytest.mark.long
def test_restarts_are_bounded_and_nothing_outlives_the_driver():
    run = trainers.Run("run")
    for victim in ("worker", "driver"):
        flags = ("--cluster.workers=1", "--cluster.max-restarts=0", "--num-train-steps=99999", "--num-workers=1")
        with launched(*flags, "--run-dir=run", "--resume-or-start", env=os.environ | {"RAY_TMPDIR": "/tmp"}) as process:
            read_until(process, "step 2:")
            family = psutil.Process(process.pid).children(recursive=True)
            listening = [c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"]
            assert {ip.removeprefix("::ffff:") for ip in listening} == {LOOPBACK}
            folder = next(word for word in family[0].cmdline() if word.startswith("--temp-dir=")).partition("=")[2]
            if victim == "worker":
                os.kill(int(logged(run, r"Worker 0: process (\d+)")[0]), signal.SIGKILL)
                assert "not restarted again" in finish(process, 1)
                assert run.state == "failed"
        assert have_ended(family)
        shutil.rmtree(folder)


@contextlib.contextmanager
def nodes(*flags, variables, entry="libero_sft"):
    environment = os.environ | {"WORLD_SIZE": "2", "RAY_PORT": str(free_port(LOOPBACK)), **variables}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(launched(*flags, "--run-dir=run", entry=entry, env=environment | {"RANK": rank}))
            for rank in "01"
        ]


@pytest.mark.slow
def test_two_nodes_run_the_same_line_with_a_users_entry_and_stop_and_finish_together():
    Path("mine.py").write_text(USER_CODE)
    run, own = trainers.Run("run"), {"TRAINBOOK_CONFIGS": "mine.py"}
    master = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port(LOOPBACK))}
    with nodes("--num-train-steps=99999", "--num-workers=1", entry="mine", variables=own | master) as (first, second):
        read_until(first, "step 2:")
        second.send_signal(signal.SIGTERM)
        assert all("Stopped by SIGTERM after saving" in finish(node, 143) for node in (first, second))
    assert len(set(logged(run, r"on Ray's node (\w+)"))) == 2

    steps = f"--num-train-steps={run.steps[-1] + 2}"
    with nodes(steps, "--resume", "--fsdp-devices=2", "--cluster.interface=lo", entry="mine", variables=own) as both:
        for node in both:
            finish(node)
    assert command(*train_args(steps, "--run-dir=alone", entry="mine"), env=os.environ | own).returncode == 0
    assert_close(run, trainers.Run("alone"))


def test_every_node_hears_a_refusal():
    with nodes("--resume", "--cluster.interface=lo", variables={}) as both:
        assert all("There is no run to resume" in finish(node, 2) for node in both)


@pytest.mark.parametrize(("rank", "complaint"), [("0", "RANK 1 did not call"), ("1", "Node 0 did not answer")])
def test_a_node_waits_for_the_others_only_so_long(rank, complaint, monkeypatch, capsys):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert train("--cluster.interface=lo", "--cluster.join-seconds=0.2") == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.slow
@mock.patch.dict(os.environ)
@pytest.mark.long
def test_a_running_cluster_takes_jobs_refuses_too_much_and_is_left_running():
    prepare_environment(LOOPBACK, new_token())
    port = free_port(LOOPBACK)
    config = registry.override(registry.get("demo"), ["cluster.workers=2", f"cluster.dashboard_port={port}"])
    Path("job").mkdir()
    Path("job/mine.py").write_text(USER_CODE)
    with Node(config, LOOPBACK) as node:
        with launched(
            f"--cluster.address={node.address}", "--cluster.workers=3", "--cluster.scale-up-seconds=0"
        ) as process:
            assert "needs 3 CPU workers, and the cluster has room for 2" in finish(process, 2)
        assert not Path("checkpoints").exists()

        line = train_args("--cluster.workers=2", f"--run-dir={Path('run').absolute()}", entry="mine")
        result = command(
            *("ray", "job", "submit", f"--address=http://{LOOPBACK}:{port}", "--working-dir=job"),
            *(
                '--runtime-env-json={"env_vars": {"TRAINBOOK_CONFIGS": "mine.py"}}',
                "--",
                sys.executable,
                "-m",
                "trainers.cli",
            ),
            *line,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert len(held_bytes(trainers.Run("run"))) == 2
        assert node.is_running
        workers = set(map(int, logged(trainers.Run("run"), r"Worker \d: process (\d+)")))
        assert have_ended([process for process in psutil.process_iter() if process.pid in workers], 30)


@pytest.mark.slow
@pytest.mark.long
def test_a_folder_that_a_node_does_not_share_is_refused():
    if subprocess.run(["sh", "-c", "unshare --mount mount -t tmpfs none ."], capture_output=True).returncode:
        pytest.skip("hiding a folder from one node needs the right to mount")
    Path("local").mkdir()
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port(LOOPBACK))}
    environment = os.environ | variables | {"RAY_PORT": str(free_port(LOOPBACK)), "RANK": "0"}
    line = [sys.executable, "-m", "trainers.cli", *train_args("--run-dir=local/run", entry="libero_sft")]
    apart = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none local && exec "$@"', "sh", *line]
    with (
        subprocess.Popen(apart, env=environment | {"RANK": "1"}) as other,
        launched("--run-dir=local/run", "--cluster.join-seconds=30", env=environment) as first,
    ):
        assert "on storage that all nodes share" in finish(first, 2)
    assert (other.returncode, list(Path("local").iterdir())) == (2, [])


@pytest.mark.slow
def test_jax_uses_all_local_devices_without_ray():
    flags = (
        "--backend=jax",
        "--num-train-steps=3",
        "--micro-batch-size=1",
        "--data.val-fraction=0.2",
        "--ema-decay=0.9",
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPROFILEIMPORTTIME": "1"}
    with launched(*flags, "--fsdp-devices=2", "--run-dir=four", entry="demo", env=environment) as process:
        shown = finish(process)
    assert "4 x CPU (2 x 2 shards)" in shown
    assert not re.search(r"\| +ray$", shown, re.MULTILINE)
    assert train(*flags, "--run-dir=one", "--backend=torch", "--micro-batch-size=None", entry="demo") == 0
    four, one = trainers.Run("four"), trainers.Run("one")
    assert_close(four, one, rtol=1e-3)
    assert "exchanged once a step" in shown
    assert held_bytes(four) == pytest.approx([held_bytes(one)[0] / 2], rel=0.01)
    assert column(four, "success_rate") == column(one, "success_rate")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--fsdp-devices=2"], "Pass --cluster.workers 2"),
        (["--cluster.workers=3", "--fsdp-devices=2"], "does not divide the number of devices, 3"),
        (["--cluster.workers=5"], "Pass --batch-size 10"),
        (["--cluster.workers=2", "--micro-batch-size=4"], "such as --micro-batch-size 3"),
        (["--cluster.address=http://127.0.0.1:8265"], "ray job submit"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_ray_starts(flags, complaint, capsys):
    assert train(*flags) == 2
    assert complaint in capsys.readouterr().err
