"""One server for many robots, and playing under latency."""

import asyncio
import contextlib
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import requests

import registry
import trainers
from robots import DataError, catalog, wire
from robots.client import Client
from tests.helpers import request_for, serving, tiny, wait_until
from trainers.cli import main
from trainers.inference.serving.batcher import Batcher
from trainers.inference.serving.metrics import Metrics
from trainers.inference.serving.server import Server
from trainers.inference.simulation.control import Control, Driver


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextlib.contextmanager
def held(policy, monkeypatch):
    """Keep the model in its first call until the block ends. It yields the sizes of the batches."""
    sizes, gate, compute = [], threading.Event(), policy.outputs_for

    def outputs_for(requests):
        sizes.append(len(requests))
        assert gate.wait(60)
        if any(map(policy.warning_for, requests)):
            raise DataError("This one breaks the model.")
        return compute(requests, noise=np.ones((len(requests), *policy.spec.noise_shape)))

    monkeypatch.setattr(policy, "outputs_for", outputs_for)
    yield sizes
    gate.set()


def test_waiting_requests_are_answered_together_and_each_as_if_alone(monkeypatch):
    policy = trainers.load_policy(trainers.train(tiny()), "torch")
    requests = [request_for(catalog.LIBERO) | {"prompt": f"task {number}"} for number in range(8)]
    requests[3]["prompt"], requests[7]["observation/state"] = "a long one " * 30, np.full(8, 1e3)
    alone = [policy.infer(request, noise=np.ones((10, 32)))["actions"] for request in requests[:7]]
    with contextlib.closing(Batcher(policy, Metrics(), max_batch=4, guided=False)) as batcher:
        with held(policy, monkeypatch) as sizes:
            futures = [batcher.submit(policy.prepare(requests[0]))]
            wait_until(lambda: sizes)
            futures += [batcher.submit(policy.prepare(request)) for request in requests[1:]]
        np.testing.assert_allclose([policy.actions_from(own.result()[0]) for own in futures[:7]], alone, atol=1e-5)
        assert isinstance(futures[7].exception(), DataError)
    assert sizes == [1, 4, 1, 2, 1, 1]  # the first; four of the usual; the long one; two that fail, and each again


def test_a_request_past_the_queues_limit_is_refused_at_once(monkeypatch):
    policy, message = trainers.load_policy(trainers.train(tiny()), "torch"), wire.pack(request_for(catalog.LIBERO))
    server = Server(policy, api_key=None, max_message_bytes=2**20, max_queue=2)

    async def three():
        with held(policy, monkeypatch):
            tasks = [asyncio.create_task(server._reply(message)) for _ in range(3)]
            assert await tasks[2] == wire.BUSY
        return [await tasks[0], await tasks[1], await server._reply(message)]

    server._batcher = Batcher(policy, Metrics(), max_batch=2, guided=False)
    with contextlib.closing(server._batcher):
        assert [reply["actions"].shape for reply in asyncio.run(three())] == [(10, 7)] * 3


def test_the_policy_describes_itself_names_a_stray_state_and_counts(caplog):
    run, request = trainers.train(tiny("pi05_aloha")), request_for(catalog.ALOHA)
    with serving(run.path, "--backend=torch", "--real-time", "--max-batch=2") as (host, port):
        with Client(f"ws://{host}:{port}", ask_after=1) as client:
            wait_until(lambda: client.act(request) is not None and client.delays)
            assert not caplog.text.count("far outside")
            client.reset()
            client.act(request | {"state": request["state"] + 57 * (np.arange(14) == 2)})
        counted = requests.get(f"http://{host}:{port}/metrics", timeout=10).text
    assert "far outside of the training data: left_elbow is -57" in caplog.text
    assert "trainbook_stray_states_total 1.0" in counted
    assert 'trainbook_requests_total{outcome="answered"}' in counted
    assert "refused" not in counted

    said = client.metadata
    assert (said["robot"], said["joints"][6], said["cameras"]["images/cam_high"]) == ("aloha", "left_gripper", [56, 56])
    assert (said["action_horizon"], said["fps"], said["step"], said["real_time"]) == (50, 50, 2, True)
    assert (said["fingerprint"], len(said["reset_pose"])) == (registry.fingerprint(run.config), 6)
    assert main(["convert", str(run.path), "copy", "--to=rlinf"]) == 0
    card, links = (
        json.loads(block.partition("```")[0]) for block in Path("copy/README.md").read_text().split("```json")[1:]
    )
    assert (card.items() <= said.items(), links[0]["run"]) == (True, "pi05_aloha.tiny/x")


@pytest.mark.parametrize(
    ("chunking", "carried_out"),
    [
        ("switch", [0, 1, 2, 3, 4, 105, 106, 107, 208]),
        ("real-time", [0, 1, 2, 3, 4, 105, 106, 107, 208]),
        ("wait", [0, 1, 2, 2, 2, 103, 104, 105, 105, 105, 206, 207, 208]),
    ],
)
def test_an_answer_is_used_only_after_its_delay(chunking, carried_out):
    """The hundreds tell the chunk, and the rest the step that it was meant for."""
    driver, found, asked = (
        Driver(Control(actions_per_call=3, delay_steps=2, chunking=chunking), catalog.POINTER),
        [],
        [],
    )
    for call in range(3):
        asked.append(driver.request({}))
        found += driver.actions(np.column_stack([103 * call + np.arange(6), np.zeros(6)]))[:, 0].tolist()
    assert (found, driver.jumps) == (carried_out, [101, 101])
    assert [bool(request) for request in asked] == [False, *[chunking == "real-time"] * 2]
    if chunking == "real-time":
        assert (asked[2][wire.REMAINING][:, 0].tolist(), asked[2][wire.DELAY]) == ([106, 107, 108], 2)


def test_eval_plays_with_a_delay_that_the_chunk_allows(capsys):
    line = [
        "eval",
        str(trainers.train(tiny("demo")).path),
        "--sim=reach",
        "--backend=torch",
        "--trials=4",
        "--videos=0",
    ]
    jumps = {}
    for chunking in ("switch", "real-time"):
        capsys.readouterr()
        assert (
            main([*line, "--delay-steps=1", f"--chunking={chunking}", "--guidance-without-jacobian", "--format=json"])
            == 0
        )
        jumps[chunking] = json.loads(capsys.readouterr().out)["mean_jump"]
    assert jumps["real-time"] < jumps["switch"]
    assert main([*line, "--delay-steps=3"]) == 2
    assert "the actions would run out" in capsys.readouterr().err
