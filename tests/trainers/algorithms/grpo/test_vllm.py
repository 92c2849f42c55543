"""Sampling with a real vLLM. Run `tests/with-vllm pytest -m vllm`."""

import os
from pathlib import Path

import psutil
import pytest

import trainers
from tests import helpers
from tests.helpers import column, command
from tests.language import save_model
from trainers.models.causal_lm.vllm import Client, Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="VLLM_PYTHON is not set"),
]
FLAGS = (
    "--weight-loader.params-path=./model",
    "--algorithm.sampler=vllm",
    "--algorithm.temperature=0.8",
    "--run-dir=run",
)
OWN = f"--algorithm.vllm-python={os.environ.get('VLLM_PYTHON')}"
QWEN3, RUN = "qwen3_4b_grpo_gsm8k", trainers.Run("run")


@pytest.fixture(autouse=True)
def model():
    save_model("model", "qwen3", head_dim=32)  # vLLM has no smaller heads on a CPU


def test_it_follows_each_update_and_a_run_fails_if_weights_are_withheld(monkeypatch, capsys):
    post, loads, started = Client.post, [], set()

    def withholding(client, route, **content):
        started.update(psutil.Process().children(recursive=True))
        loads.extend([route] * (route == "collective_rpc"))
        is_withheld = route == "collective_rpc" and len(loads) == 4
        return None if is_withheld else post(client, route, **content)

    monkeypatch.setattr(Client, "post", withholding)
    assert helpers.train(*FLAGS, OWN, "--num-train-steps=9", "--algorithm.kl-coef=0", entry=QWEN3) == 1
    assert "does not hold the trainer's weights" in capsys.readouterr().err
    assert len(gaps := column(RUN, "sampler_gap")) == 3
    assert max(gaps) < 1e-4 < min(map(abs, column(RUN, "approx_kl")))
    assert not [process for process in psutil.wait_procs(started, 10)[1] if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.long
def test_a_server_that_dies_is_restarted_and_adapters_reach_it(monkeypatch, capsys):
    check, checks = Client.check_holds, []

    def dying(server, folder):
        check(server, folder)
        checks.append(folder)
        psutil.Process(server.process.pid).children()[0].kill() if len(checks) == 3 else None

    monkeypatch.setattr(Server, "check_holds", dying)
    assert helpers.train(*FLAGS, OWN, "--model.lora-rank=2", "--lr-schedule.peak-lr=1e-2", entry=QWEN3) == 0
    assert "The rollout is repeated" in capsys.readouterr().out
    assert checks[2] == checks[3]
    assert max(column(RUN, "sampler_gap")) < 1e-4


@pytest.mark.long
def test_two_workers_share_a_server_at_a_url():
    flags = ["--dtype=float32", "--max-model-len=256", "--enforce-eager", "--no-enable-chunked-prefill"]
    server = Server(
        os.environ["VLLM_PYTHON"], Path("model").absolute(), [*flags, f"--kv-cache-memory-bytes={2**28}"], {}
    )
    try:
        while not server.is_ready():
            psutil.wait_procs([psutil.Process(server.process.pid)], 1)
        team = f"--algorithm.vllm-url={server.url}", "--cluster.workers=2", "--fsdp-devices=2"
        result = command(*helpers.train_args(*FLAGS, *team, entry=QWEN3))
    finally:
        server.close()
    assert result.returncode == 0, result.stderr
    assert max(column(RUN, "sampler_gap")) < 1e-4
