"""Sweeps under wandb's agent and without it, and comparing their runs."""

import json
import os
import signal
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import registry
import trainers
from tests.helpers import column, command, command_line, tiny
from trainers.cli import main

QUICK = ["pi05_libero", "--tiny", "--backend=torch", "--num-workers=0", "--num-train-steps=2"]
RUNS = Path("checkpoints/pi05_libero.tiny")
SWEPT = {
    "lr_schedule.peak_lr": 1e-05,
    "model": {"action_horizon": 7, "freeze": ["vision"]},
    "data.state_keys": ["a", "b"],
    "ema_decay": None,
    "data.prompt_from_task": False,
    "data.use_delta_joint_actions": True,
}
EXPECTED = {path: value for path, value in SWEPT.items() if path != "model"} | {
    "model.action_horizon": 7,
    "model.freeze": ["vision"],
}


def as_agent(macro, *, launch):
    """Have wandb's own agent start a trial, as it does when the server hands it one."""
    from wandb import wandb_agent

    agent = wandb_agent.Agent(api=None, queue=None, sweep_id="sweep1")
    agent._sweep_command = ["${env}", *command_line("train", *QUICK), macro]
    arguments = {name: {"value": value} for name, value in SWEPT.items()}
    with mock.patch.object(wandb_agent, "AgentProcess", lambda command, env, **_: launch(command, env) or mock.Mock()):
        agent._command_run({"run_id": "trial1", "program": "", "args": arguments})


@pytest.fixture
def agent_environment():
    with mock.patch.dict(os.environ, WANDB_SWEEP_ID="sweep1"):
        yield


def logged_config(file):
    """The run's config from wandb's offline log: a 7-byte header, then records with a 7-byte header each."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start, config = file.read_bytes()[:32768], 7, {}
    while start + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, start)
        if kind == 1:
            record = Record.FromString(data[start + 7 : start + 7 + size])
            config |= {
                item.key: json.loads(item.value_json) for item in (*record.run.config.update, *record.config.update)
            }
        start += 7 + size
    return config


@pytest.mark.slow
@pytest.mark.usefixtures("agent_environment")
@pytest.mark.parametrize(
    "macro",
    [
        "args",
        "args_json",
        "args_json_file",
        "args_no_hyphens",
        "args_no_equals",
        "args_no_boolean_flags",
        "args_override_hydra",
    ],
)
def test_each_form_of_the_agents_command_gives_the_swept_values(macro):
    def launch(line, _environment):
        if macro != "args_no_boolean_flags":  # which leaves False out, so that only the agent's file has it
            del os.environ["WANDB_SWEEP_PARAM_PATH"]
        assert main(["train", *line[2:]]) == 0

    with mock.patch("trainers.launch.train") as train:
        as_agent(f"${{{macro}}}", launch=launch)
    assert EXPECTED.items() <= registry.flatten(train.call_args.args[0]).items()


@pytest.mark.slow
@pytest.mark.usefixtures("agent_environment")
def test_a_trial_gets_its_own_folder_and_logs_the_swept_values():
    as_agent("${args}", launch=lambda line, environment: subprocess.run(line, env=environment, check=True) and None)
    run = trainers.Run(RUNS / "sweep1-trial1")
    assert EXPECTED.items() <= registry.flatten(run.config).items()
    logged = logged_config(next(run.path.glob("wandb/offline-run-*-trial1/*.wandb")))
    assert (SWEPT | EXPECTED).items() <= logged.items()


def write_sweep(**parameters):
    content = {
        "command": ["train", *QUICK, "--no-wandb-enabled", "${args}"],
        "method": "grid",
        "metric": {"name": "loss"},
        "parameters": {name: {"values": values} for name, values in parameters.items()},
    }
    Path("search.yaml").write_text(json.dumps(content))


def test_every_trial_is_checked_before_the_first_starts(capsys):
    write_sweep(batch_size=[12, 0, 7], micro_batch_size=[None, 4])
    assert main(["sweep", "search.yaml"]) == 2
    error = capsys.readouterr().err
    assert "With batch_size=0 micro_batch_size=None: batch_size must be greater than 0" in error
    assert "With batch_size=7 micro_batch_size=4: micro_batch_size=4 does not divide" in error
    assert [path.name for path in Path().iterdir()] == ["search.yaml"]


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_an_interruption_and_ranks_its_trials():
    write_sweep(**{"lr_schedule.peak_lr": [1e-6, 1e30, 3e-3]})
    line = command_line(
        "trainbook",
        "sweep",
        "search.yaml",
        "--num-train-steps=80",
        "--batch-size=2",
        "--log-interval=5",
        "--format=json",
    )
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if text.startswith("Trial 3 of 3"))
        next(text for text in process.stderr if text.startswith("step 5:"))
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    states = {trial["values"]["lr_schedule.peak_lr"]: trial["state"] for trial in json.loads(output)["trials"]}
    assert process.returncode == 130
    assert states == {1e-6: "finished", 1e30: "failed", 3e-3: "stopped"}

    write_sweep(**{"lr_schedule.peak_lr": [1e-6, 3e-3]})
    result = command("trainbook", *line[1:])
    trials = json.loads(result.stdout)["trials"]
    runs = [trainers.Run(trial["path"]) for trial in trials]
    assert result.returncode == 0
    assert [(trial["rank"], trial["values"]["lr_schedule.peak_lr"]) for trial in trials] == [(1, 3e-3), (2, 1e-6)]
    assert [trial["result"] for trial in trials] == [column(run, "loss")[-1] for run in runs]
    launches = [json.loads((run.path / "provenance.json").read_text())["launches"] for run in runs]
    assert len(launches[1]) == 1
    assert [launch["step"] > 0 for launch in launches[0]] == [False, True]


def test_runs_are_listed_and_compared(capsys):
    first = trainers.train(tiny("pi05_libero", "--exp-name=a1"))
    second = trainers.train(tiny("pi05_libero", "--exp-name=a2", "--seed=7", "--lr-schedule.peak-lr=0.01"))
    second.set_status("running", 2)
    (RUNS / "broken").mkdir()
    (RUNS / "broken/status.json").write_text("{")
    capsys.readouterr()

    def table(*args):
        assert main(["runs", *args]) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    assert [row[1] for row in table()] == ["state", "finished", "killed", "unreadable"]
    with second.locked():
        assert table("a2")[1][1] == "running"
    header, row, _ = table("a*", "--plot", "plots/curves.png")
    assert header == ["run", "state", "step", "loss", "lr_schedule.peak_lr", "seed"]
    assert row == ["pi05_libero.tiny/a1", "finished", "2/2", f"{column(first, 'loss')[-1]:.4g}", "0.001", "42"]
    assert Path("plots/curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["runs", "a3"]) == 2
