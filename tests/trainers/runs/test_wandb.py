"""What wandb hears of a run. Its only server is a closed port on loopback."""

import os
import signal
from pathlib import Path

import attrs
import pytest
import wandb

import trainers
from registry.schema.weights import WEAK_START
from robots.files import read_json
from tests.helpers import command, read_until, start, tiny, train, train_args
from trainers.algorithms.robot_grpo import weak_start
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.errors import SkippedUpdate
from trainers.launch.cluster.node import LOOPBACK, free_port
from trainers.runs.wandb_agent import as_trial

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")


def diverge():
    raise SkippedUpdate("The loss is nan.")


@pytest.mark.parametrize(
    ("during_a_step", "told"),
    [
        (lambda: None, [0]),
        (diverge, [1]),
        (lambda: signal.raise_signal(signal.SIGTERM), ["preempted", 143]),
        (lambda: signal.raise_signal(signal.SIGUSR1), ["preempted", 138]),
        (lambda: signal.raise_signal(signal.SIGINT), [130]),
    ],
    ids=["finished", "diverged", "terminated", "warned", "interrupted"],
)
def test_wandb_hears_how_the_run_ended(monkeypatch, during_a_step, told):
    step, finish, heard = SupervisedTraining.step, wandb.Run.finish, []
    monkeypatch.setattr(SupervisedTraining, "step", lambda *args: during_a_step() or step(*args))
    monkeypatch.setattr(wandb.Run, "mark_preempting", lambda _: heard.append("preempted"))
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: heard.append(exit_code) or finish(run, exit_code))
    assert train("--wandb-enabled") == told[-1]
    assert heard == told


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


@pytest.fixture
def trial(monkeypatch):
    """The variables by which `wandb agent` speaks to a trial."""
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")


@pytest.mark.usefixtures("trial")
@pytest.mark.parametrize(
    ("flag", "resumes"), [("--exp-name=x", True), ("--exp-name=x-trial", True), ("--overwrite", False)]
)
def test_a_trial_resumes_unless_it_is_to_overwrite(flag, resumes):
    config = as_trial(tiny("pi05_libero", flag))
    assert (config.exp_name, config.resume_or_start) == ("x-trial", resumes)


@pytest.mark.slow
@pytest.mark.usefixtures("trial")
def test_a_trial_that_is_ended_early_dies_of_the_signal_and_goes_on_when_it_is_queued_again():
    with start("--num-train-steps=99999") as process:
        read_until(process, "step 2:")
        process.terminate()
        assert "after saving" in process.communicate(timeout=60)[1]
    run = trainers.Run(f"{RUN.path}-trial")
    assert (process.returncode, run.state) == (-signal.SIGTERM, "stopped")
    (saved,) = run.steps
    assert train(f"--num-train-steps={saved + 1}") == 0
    assert [launch["step"] for launch in read_json(run.path / "provenance.json")["launches"]] == [0, saved]


@pytest.mark.slow
@pytest.mark.usefixtures("trial")
def test_the_run_that_makes_a_trials_starting_weights_is_no_trial(monkeypatch):
    imitation_for = weak_start.imitation_for
    monkeypatch.setattr(weak_start, "imitation_for", lambda own: attrs.evolve(imitation_for(own), num_train_steps=1))
    config = tiny("demo_grpo", f"--weight-loader.params-path={WEAK_START}", "--num-train-steps=1")
    assert trainers.train(config).path.name == "x-trial"
    assert weak_start.find(config)
