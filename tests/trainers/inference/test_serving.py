"""The server as robots meet it: openpi's own client, over a real socket."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest
import requests
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import trainers
from robots import UserError, catalog, wire
from tests.helpers import record, request_for, serving, tiny
from tests.vectors import read_json
from trainers.cli import main

# openpi-client connects in the way that websockets now warns of.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def as_openpi_keeps_it(run):
    """Weights and statistics, and nothing that tells the entry."""
    assert main(["convert", str(run.path), "theirs", "--to", "openpi-torch"]) == 0
    Path("theirs/trainbook.json").unlink()
    Path("entry.json").write_text((run.path / "config.json").read_text())
    return "theirs"


@pytest.mark.slow
def test_aloha_on_jax_with_its_metadata_and_openpis_chunk_broker():
    run = trainers.train(tiny("pi0_aloha_towel"))
    with serving(run.path, "--backend=jax") as address:
        assert requests.get("http://{}:{}/healthz".format(*address), timeout=10).text == "OK\n"
        client = WebsocketClientPolicy(*address)
        assert client.get_server_metadata()["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
        picture = np.zeros((3, 224, 224), np.uint8)
        request = {"state": np.ones(14), "images": dict.fromkeys(("cam_high", "cam_low", "cam_left_wrist"), picture)}
        first, second = client.infer(request), client.infer(request)
        assert first["actions"].shape == (50, 14)
        assert (list(first["server_timing"]), list(second["server_timing"])) == (
            ["infer_ms"],
            ["infer_ms", "prev_total_ms"],
        )
        assert 0 < second["policy_timing"]["infer_ms"] <= second["server_timing"]["infer_ms"]
        assert ActionChunkBroker(client, action_horizon=25).infer(request)["actions"].shape == (14,)


@pytest.mark.slow
def test_droid_from_another_tools_checkpoint_with_a_key(capsys):
    folder = as_openpi_keeps_it(trainers.train(tiny("pi05_droid")))
    for flags, fix in (([], "--config"), (["--config=pi0_droid"], "it is pi0.5, not pi0"), (["--prot=1"], "--port")):
        assert main(["serve", folder, "--port=0", *flags]) == 2
        assert fix in capsys.readouterr().err
    flags = ["--config=entry.json", "--backend=torch", "--default-prompt=tidy up"]
    with serving(folder, *flags, TRAINBOOK_API_KEY="sesame") as address:
        for key in (None, "wrong"):
            with pytest.raises(InvalidStatus, match="401"):
                WebsocketClientPolicy(*address, api_key=key)
        request = {
            "observation/exterior_image_1_left": np.zeros((180, 320, 3), np.uint8),
            "observation/wrist_image_left": np.zeros((180, 320, 3), np.uint8),
            "observation/joint_position": np.zeros(7),
            "observation/gripper_position": np.float32(0.5),
        }
        assert WebsocketClientPolicy(*address, api_key="sesame").infer(request)["actions"].shape == (15, 8)


def malformed(good, count):
    rng, packed = np.random.default_rng(0), msgpack_numpy.packb(good)

    def array(**fields):
        return {b"__ndarray__": True, b"data": b"\0" * 8, b"dtype": "<f4", b"shape": [2]} | {
            name.encode(): value for name, value in fields.items()
        }

    values = [
        *(None, 5, [], [[1], [2, 3]], {"a": 1}, msgpack.ExtType(1, b""), [2**64 - 1] * 3, [None] * 8),
        *(np.zeros(0), np.full(8, np.nan), np.zeros((2, 2, 2, 2)), np.full((4, 4, 3), 300), np.array(["a"] * 8)),
        *(array(dtype=name) for name in ("|O", "<c8", "<f3", "|S0", 4)),
        *(array(shape=shape) for shape in ([-1], [2**40, 2**40], "2", [0, 2**63])),
        array(data="text"),
        {b"__npgeneric__": True, b"data": 2**40, b"dtype": "|u1"},
    ]
    yield from ("text", b"", b"\x91" * 2000, b"\x81\xa1a" * 1020 + b"\0", msgpack.packb([1]), packed + b"\0")
    yield msgpack_numpy.packb(good | {"prompt": "x" * 200_000})
    yield from (msgpack_numpy.packb({name: good[name] for name in good if name != key}) for key in good)
    yield from (msgpack_numpy.packb(good | {key: value}) for key in good for value in values)
    yield from (packed[: rng.integers(len(packed))] for _ in range(count // 2))
    yield from (rng.bytes(rng.integers(1, 200)) for _ in range(count // 2))


def test_libero_with_eight_clients_while_others_send_rubbish():
    run, good = trainers.train(tiny()), request_for(catalog.LIBERO)
    with serving(run.path, "--backend=torch", "--max-message-mb=1") as address, ThreadPoolExecutor(8) as pool:
        clients = [WebsocketClientPolicy(*address) for _ in range(8)]
        answers = pool.map(lambda client: [client.infer(good)["actions"] for _ in range(5)], clients)

        with connect("ws://{}:{}".format(*address)) as rubbish:
            rubbish.recv()
            for message in malformed(good, 1000):
                rubbish.send(message)
                complaint = rubbish.recv()
                assert isinstance(complaint, str), message[:200]
                assert "Traceback" not in complaint
                assert "The server failed" not in complaint, message[-200:]
        with pytest.raises(ConnectionClosed):
            WebsocketClientPolicy(*address).infer(good | {"observation/image": np.zeros((1000, 1000, 3), np.uint8)})
        with socket.create_connection(address) as stranger:
            stranger.sendall(b"\xff\xfe not HTTP\r\n\r\n")

        actions = np.array(list(answers))
        assert actions.shape == (8, 5, 10, 7)
        assert np.isfinite(actions).all()
        with pytest.raises(RuntimeError, match="observation/state must be 8 finite numbers"):
            clients[0].infer(good | {"observation/state": np.zeros(7)})
        assert clients[0].infer(good)["actions"].shape == (10, 7)


def test_a_port_that_is_taken_is_reported_before_the_checkpoint_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "nowhere", "--port", str(taken.getsockname()[1])]) == 2
    assert "Pass another --host or --port" in capsys.readouterr().err


def test_messages_are_openpis_byte_for_byte():
    sample = bytes.fromhex(read_json("transforms.json")["msgpack"]["hex"])
    message = {"state": np.float32([[1, 2, 3], [4, 5, 6]]), "flag": np.True_, "prompt": "hi"}
    assert wire.pack(message) == sample
    np.testing.assert_equal(wire.unpack(sample), message)


def test_a_warm_policy_compiles_nothing_whatever_is_asked(caplog):
    import jax

    policy = trainers.load_policy(trainers.train(tiny("pi0_aloha_towel")).path, "jax")
    policy.warm_up()
    request = request_for(catalog.ALOHA)
    with jax.log_compiles():
        policy.infer(request | {"prompt": "fold it " * 40})
        policy.infer({key: value for key, value in request.items() if "wrist" not in key})
    assert "Compiling" not in caplog.text


def test_eval_replays_what_was_held_out_and_shows_a_wrong_offset_in_the_robots_units(capsys):
    def evaluate(*flags):
        capsys.readouterr()
        assert main(["eval", str(run.path), "--backend=torch", "--format=json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    data = record("data", names=["hip", "knee", "$toe$"])
    flags = ["--data.repo-id=./data", "--data.val-fraction=0.3", "--model.action-horizon=2"]
    run = trainers.train(tiny("pi05_lerobot", *flags))
    data.rename("moved")
    report = evaluate("--data=./moved")
    (episode,) = report["episodes"]
    assert (report["trained_on"], report["chunks"]) == (False, [3, 2, 2][episode])
    assert [joint["joint"] for joint in report["joints"]] == ["hip", "knee", "$toe$"]
    assert report["joints"][0]["spread"] == pytest.approx(np.arange([5, 3, 4][episode]).std())
    assert Image.open(report["plot"]).width > 1000

    stats = json.loads(next(run.checkpoint.rglob("norm_stats.json")).read_text())
    for bound in ("q01", "q99"):
        stats["norm_stats"]["actions"][bound][1] += 100
    Path("shifted.json").write_text(json.dumps(stats))
    shifted = evaluate("--data=./moved", "--norm-stats=shifted.json")
    changes = [new["bias"] - old["bias"] for old, new in zip(report["joints"], shifted["joints"], strict=True)]
    np.testing.assert_allclose(changes, [0, 100, 0], atol=1e-6)

    assert evaluate("--data=./moved", "--episodes", "0", "1", "2")["trained_on"] is True
    record("new", lengths=(2, 2), names=["hip", "knee", "$toe$"])
    assert [evaluate("--data=./new")[key] for key in ("episodes", "trained_on")] == [[0, 1], None]
    record("wide", width=5)
    assert main(["eval", str(run.path), "--data=./wide"]) == 2


def test_a_checkpoint_without_statistics_says_how_to_give_them():
    run = trainers.train(tiny())
    folder = Path(as_openpi_keeps_it(run))
    stats = next(folder.rglob("norm_stats.json")).rename("stats.json")
    with pytest.raises(UserError, match="--norm-stats FILE"):
        trainers.load_policy(folder, "torch", config="entry.json")
    request, noise = request_for(catalog.LIBERO), np.random.default_rng(0).standard_normal((10, 32))
    policies = (
        trainers.load_policy(run.path, "torch"),
        trainers.load_policy(folder, "torch", config="entry.json", norm_stats=stats),
    )
    np.testing.assert_allclose(*(policy.infer(request, noise=noise)["actions"] for policy in policies), atol=1e-5)
