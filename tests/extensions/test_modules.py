"""A user's four modules get all that pi0 has: the manual's, its Flax twin, and one with state in each framework."""

import contextlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import trainers
from tests.extensions import lab
from tests.extensions.lab import FAST_RATE, train
from tests.helpers import column, command, command_line, outcome, read_until, request_for, sample_dataset
from trainers.cli import main

ENTRIES = {
    "conv": "experiments.py",
    "flax_conv": "flax_twin.py",
    "stateful": "torch_stateful.py",
    "flax_stateful": "flax_stateful.py",
}
FLAGS = (
    *FAST_RATE,
    "--model.width=12",
    "--model.action-horizon=2",
    "--data.val-fraction=0.2",
    "--algorithm.val-samples=16",
    "--eval-interval=15",
)
STEPS = 30


def among(*names, marks=()):
    return [pytest.param(name, marks=[pytest.mark.xdist_group(name), *marks]) for name in names]


@pytest.fixture(scope="module", params=among(*ENTRIES))
def trained(request, tmp_path_factory):
    """A finished run, in a repository that has only the entry's own file."""
    with lab.inside(lab.write(tmp_path_factory.mktemp(request.param), ENTRIES[request.param])):
        yield train(request.param, "straight", STEPS, *FLAGS)


@pytest.fixture
def entry(trained, scratch_home, monkeypatch):
    monkeypatch.chdir(trained.path.parent)
    return trained.values["name"]


def test_the_held_out_loss_falls(trained):
    first, *_, last = column(trained, "val_loss")
    assert last < 0.9 * first


@pytest.mark.slow
def test_the_held_out_loss_falls_on_a_real_recording(entry):
    real = (f"--data.repo-id={sample_dataset('g1_small_v30')}", "--eval-interval=100", "--frame-cache-gb=1")
    first, last = column(train(entry, "real", 60, *FLAGS, *real, "--model.image-size=32"), "val_loss")
    assert last < 0.9 * first


def test_its_field_is_a_flag_and_shows_in_diffs_and_snapshots(trained, entry, capsys):
    shapes = [array.shape for array in trainers.read_params(trained).values()]
    assert (12,) in shapes
    assert main(["diff", entry, "straight", "--format=json"]) == 0
    (change,) = (own for own in json.loads(capsys.readouterr().out)["changes"] if own["path"] == "model.width")
    assert (change["new"], change["affects_results"]) == (12, True)
    assert main(["snapshot"]) == 0
    lines = {f'model.type: "my_lab.{entry}"', f"model.width: {change['old']}"}
    assert lines <= set(Path(f"snapshots/{entry}.txt").read_text().splitlines())


def test_it_resumes_to_the_bit(trained, entry):
    train(entry, "resumed", STEPS // 2, *FLAGS)
    assert outcome(train(entry, "resumed", STEPS, *FLAGS, "--resume")) == outcome(trained)


def test_eval_replays_the_held_out_episodes(trained, entry, capsys):
    assert main(["eval", "straight", "--format=json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (len(report["episodes"]), report["trained_on"], report["failed_chunks"]) == (2, False, 0)
    assert all(0 < joint["mean_absolute_error"] < 0.4 for joint in report["joints"])  # the joints swing by 0.4


@contextlib.contextmanager
def client_of(run):
    line = command_line("trainbook", "serve", run.path, "--port=0")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield WebsocketClientPolicy("127.0.0.1", int(read_until(server, "Serving").rpartition(":")[2]))
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi-client connects in a way that websockets warns of
def test_it_answers_openpis_client_without_dropout(trained, entry, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    policy = trainers.load_policy(trained)
    request = request_for(policy.robot)
    with client_of(trained) as client:
        first, second = (client.infer(request)["actions"] for _ in range(2))
    assert first.shape == (2, 6)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, policy.infer(request)["actions"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.long), 2])
@pytest.mark.parametrize(
    "trained", among("stateful", "flax_conv") + among("conv", "flax_stateful", marks=[pytest.mark.long]), indirect=True
)
def test_it_trains_on_two_ray_workers(trained, entry, shards):
    """Without state the workers match one process. With it, they draw and normalise by their own rows."""

    def on_ray(name, steps, *flags):
        team = ("--cluster.workers=2", f"--fsdp-devices={shards}")
        result = command("trainbook", *lab.train_line(entry, f"{name}{shards}", steps, *FLAGS, *team, *flags))
        assert result.returncode == 0, result.stdout + result.stderr
        return trainers.Run(f"{name}{shards}")

    run = on_ray("ray", STEPS, "--save-interval=15", "--keep-period=15")
    if "stateful" not in entry:
        for name in ("loss", "grad_norm", "param_norm", "val_loss"):
            np.testing.assert_allclose(column(run, name), column(trained, name), rtol=1e-3, err_msg=name)
        return
    first, *_, last = column(run, "val_loss")
    assert first == pytest.approx(column(trained, "val_loss")[0], rel=1e-5)
    assert last < 0.9 * first
    assert trainers.read_params(run)["passes"] == STEPS
    if shards == 2:
        assert outcome(on_ray("resumed", STEPS, f"--resume-from={run.path}/15"))["arrays"] == outcome(run)["arrays"]
