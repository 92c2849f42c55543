"""Who may speak at node 0's port. The nodes are threads, and the port is on loopback."""

import contextlib
import json
import socket
import stat
from pathlib import Path
from unittest import mock

import pytest

from robots import UserError
from tests.helpers import tiny, wait_until
from trainers.launch.cluster import key, rendezvous
from trainers.launch.cluster.node import LOOPBACK, free_port
from trainers.system.threads import in_background

HELLO = {"run": ["pi05_libero.tiny", "x", 2], "rank": 1}


@pytest.fixture
def address(monkeypatch):
    port = free_port(LOOPBACK)
    for name, value in {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    return LOOPBACK, port


@pytest.fixture
def kill():
    with mock.patch.object(rendezvous.os, "kill") as kill:
        yield kill


@pytest.fixture
def joined(address, kill):
    """Node 0's door, and node 1's connection to it."""
    config = tiny("pi05_libero", "--cluster.join-seconds=30")
    knocked = in_background(lambda: rendezvous._knock(config, 1))
    with rendezvous.Door(config, 2) as door, knocked.result()[0] as connection:
        yield door, connection


def lines(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


def heard_after(address, said):
    """What node 0 says to a caller before it hangs up."""
    heard = b""
    with socket.create_connection(address, timeout=10) as caller, contextlib.suppress(ConnectionError):
        caller.sendall(said)
        while more := caller.recv(4096):
            heard += more
    return heard


def test_only_a_caller_that_has_read_the_key_is_heard(address, joined, kill):
    door, connection = joined
    door.announce("127.0.0.2:6379", has_token=True)
    assert stat.S_IMODE(door.key.file.stat().st_mode) == 0o600
    stop = {"stop": True}
    assert b"challenge" in heard_after(address, lines(HELLO, stop, stop))
    for said in (
        lines(HELLO, {"answer": door.key.answer("an earlier challenge")}, stop),
        lines(HELLO, {"answer": "\ud800"}, {"problem": "none"}),
        lines(HELLO | {"rank": [1]}, stop),
        b"GET / HTTP/1.1\r\n\r\n",
        b"[" * 5000,
    ):
        assert b"6379" not in heard_after(address, said)
    assert (kill.called, door.problems, door.is_complete) == (False, [], True)
    connection.sendall(lines(stop))
    wait_until(lambda: kill.called, 10)


def test_idle_callers_are_hung_up_on_and_keep_no_node_out(address, joined):
    door, _ = joined
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, timeout=10)) for _ in range(100)]
        assert idle[0].recv(1) == b""
        replacement, found, _ = rendezvous._knock(tiny(), 1)
        replacement.close()
    assert found.ray_token == door.key.ray_token


def test_both_nodes_say_when_the_storage_is_not_shared_and_nothing_is_left(address, monkeypatch):
    monkeypatch.setattr(key, "_SHOWS_WITHIN_SECONDS", 0.1)
    elsewhere = tiny("pi05_libero", "--run-dir=other/x", "--cluster.join-seconds=30")
    Path("own").mkdir()
    knocked = in_background(lambda: rendezvous._knock(elsewhere, 1))
    with pytest.raises(UserError, match=r"RANK 1 called.*storage that all nodes share"):
        rendezvous.Door(tiny("pi05_libero", "--run-dir=own/x", "--cluster.join-seconds=1.5"), 2).__enter__()
    with pytest.raises(UserError, match="storage that all nodes share"):
        knocked.result()
    assert not list(Path("own").iterdir())
