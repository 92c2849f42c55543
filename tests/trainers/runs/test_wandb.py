"""What wandb hears of a run. Its only server is a closed port on loopback."""

import os
import signal
from pathlib import Path

import pytest
import wandb

import trainers
from tests.helpers import command, train, train_args
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.errors import SkippedUpdate
from trainers.launch.cluster.node import LOOPBACK, free_port

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")


def diverge():
    raise SkippedUpdate("The loss is nan.")


@pytest.mark.parametrize(
    ("during_a_step", "status"),
    [(lambda: None, 0), (diverge, 1), (lambda: signal.raise_signal(signal.SIGTERM), 143)],
    ids=["finished", "diverged", "stopped"],
)
def test_wandb_gets_the_exit_status(monkeypatch, during_a_step, status):
    step, finish, heard = SupervisedTraining.step, wandb.Run.finish, []
    monkeypatch.setattr(SupervisedTraining, "step", lambda *args: during_a_step() or step(*args))
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: heard.append(exit_code) or finish(run, exit_code))
    assert train("--wandb-enabled") == status
    assert heard == [status]


def test_the_advice_to_sync_names_every_launch():
    assert train("--wandb-enabled") == train("--wandb-enabled", "--resume", "--num-train-steps=3") == 0
    advice = [line for line in (RUN.path / "train.log").read_text().splitlines() if "wandb sync" in line]
    assert [line.count("offline-run-") for line in advice] == [1, 2]


@pytest.mark.slow
def test_a_saved_login_is_found_and_a_silent_server_leaves_an_offline_run(tmp_path):
    server = f"{LOOPBACK}:{free_port(LOOPBACK)}"
    (settings := Path(os.environ["WANDB_CONFIG_DIR"], "settings")).parent.mkdir()
    settings.write_text(f"[default]\nbase_url = http://{server}\n")
    (netrc := tmp_path / ".netrc").write_text(f"machine {server}\n  login user\n  password {'a' * 40}\n")
    netrc.chmod(0o644)
    environment = {
        name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_BASE_URL", "NETRC")
    }
    environment |= {"HOME": str(tmp_path), "WANDB_INIT_TIMEOUT": "10", "WANDB_X_GRAPHQL_RETRY_MAX": "1"}
    result = command(*train_args("--wandb-enabled"), env=environment)
    assert result.returncode == 0
    assert f"wandb cannot use http://{server}" in result.stdout + result.stderr
    assert len(list(RUN.path.glob("wandb/offline-run-*/*.wandb"))) == 1
