"""Joins nodes that all run the same command. Node 0 drives the run; the others lend it devices and end as it does.

Each of the others keeps a connection to node 0, with a JSON object a line. It learns Ray's address and the run's end
through that, and passes on its signals. Anybody may connect, so node 0 hears only those who prove that they have read
its `Key`.
"""

import contextlib
import hmac
import ipaddress
import json
import logging
import os
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from registry.schema import TrainConfig
from robots.errors import UserError
from robots.files import write_bytes
from trainers.core import cluster as request
from trainers.errors import RunFailedError, Stopped
from trainers.launch.cluster.key import Key
from trainers.launch.cluster.node import Node, among_nodes, prepare_environment
from trainers.runs.run import Run
from trainers.system.signals import stop_requests
from trainers.system.threads import in_background

log = logging.getLogger(__name__)

_MAX_LINE = 2**20
_MAX_CALLERS_LINE = 2**12
_SPARE_CALLERS = 64


class Door:
    """Node 0's side of the rendezvous. Entering waits for all the others, and leaving tells them how the run ended.

    Attributes:
        ip: This node's address, as the others reach it.
        key: The secret of this launch.
        problems: Why others could not join.
    """

    def __init__(self, config: TrainConfig, count: int) -> None:
        self.count, self._config = count, config
        self._guests: dict[int, socket.socket] = {}
        self.problems: list[str] = []
        self._welcome: dict[str, Any] = {"ray": None}
        self._callers: list[socket.socket] = []  # who have yet to prove themselves, oldest first
        self._challenged: set[int] = set()
        self._closed, self._lock = False, threading.Lock()

    def __enter__(self) -> "Door":
        host, port = _master() or (_own_ip(self._config), 0)
        self.key = Key.create(Run.of(self._config).path)
        try:
            self._server = socket.create_server((host if _is_ours(host) else "", port))
        except OSError as error:
            self.key.file.unlink()
            raise UserError(
                f"Node 0 cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT."
            ) from error
        try:
            if not _master():
                write_bytes(_address_file(self._config), f"{host}:{self._server.getsockname()[1]}".encode())
            in_background(self._admit)
            log.info("Node 0 of %d is waiting for the others.", self.count)
            deadline = time.monotonic() + (seconds := request.join_seconds(self._config))
            while missing := sorted(set(range(1, self.count)) - set(self._guests)):
                if time.monotonic() > deadline:
                    raise self._absence(missing, seconds)
                time.sleep(0.1)
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        with self._lock:
            self._closed = True
            for guest in self._guests.values():
                _send(guest, _ending(error))
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.key.file.unlink(missing_ok=True)
        if not _master():
            _address_file(self._config).unlink(missing_ok=True)

    @property
    def is_complete(self) -> bool:
        return len(self._guests) == self.count - 1

    def announce(self, ray_address: str, *, has_token: bool) -> None:
        """Tell the other nodes Ray's address, and whether Ray demands the key's token."""
        with self._lock:
            self._welcome = {"ray": ray_address, "has_token": has_token}
            for guest in self._guests.values():
                _send(guest, self._welcome)

    def _absence(self, missing: list[int], seconds: float) -> UserError:
        if keyless := sorted(self._challenged.intersection(missing)):
            return UserError(
                f"The nodes with RANK {', '.join(map(str, keyless))} called, but have not read {self.key.file}. Pass "
                "--checkpoint-base-dir or --run-dir on storage that all nodes share, and run all as one user."
            )
        return UserError(
            f"The nodes with RANK {', '.join(map(str, missing))} did not call within {seconds:g} s. Check that they "
            "run the same line and reach this one, or pass a larger --cluster.join-seconds."
        )

    def _admit(self) -> None:
        """Accept nodes for as long as the run lasts, since a node that was replaced calls again.

        When too many callers wait, the oldest is hung up on. So idle ones neither use up our files nor keep a node out.
        """
        while not self._closed:
            try:
                caller = self._server.accept()[0]
            except OSError:
                time.sleep(0.1)
                continue
            with self._lock, contextlib.suppress(OSError):
                self._callers.append(caller)
                if len(self._callers) > self.count + _SPARE_CALLERS:
                    self._callers.pop(0).shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._attend, args=(caller,), daemon=True).start()

    def _proven_rank(self, caller: socket.socket) -> int | None:
        """The caller's rank, if it is a node of this run and has read the key."""
        messages, challenge = _messages(caller, _MAX_CALLERS_LINE), secrets.token_hex(16)
        hello = next(messages, {})
        if hello.get("run") != _identity(self._config) or (rank := hello.get("rank", 0)) not in range(1, self.count):
            return None
        self._challenged.add(rank)
        _send(caller, {"key": self.key.name, "challenge": challenge})
        answer = str(next(messages, {}).get("answer"))
        return rank if answer.isascii() and hmac.compare_digest(answer, self.key.answer(challenge)) else None

    def _attend(self, guest: socket.socket) -> None:
        with guest:
            rank = self._proven_rank(guest)
            with self._lock, contextlib.suppress(ValueError):
                self._callers.remove(guest)
            if rank is None:
                return
            with self._lock:
                self.ip, self._guests[rank] = guest.getsockname()[0], guest
                _send(guest, self._welcome)
            for message in _messages(guest):
                if "problem" in message:
                    self.problems.append(f"Node {rank}: {message['problem']}")
                elif not self._closed:
                    log.info("Node %d was told to stop.", rank)
                    os.kill(os.getpid(), signal.SIGTERM)
            with self._lock:
                if self._guests.get(rank) is guest:
                    del self._guests[rank]


def follow(config: TrainConfig, nodes: request.Nodes) -> Run:
    """Be one of the other nodes until the run ends, and then return or raise as node 0 does."""
    log.info("Node %d of %d is looking for node 0.", *nodes)
    door, key, message = _knock(config, nodes.rank)
    with door, contextlib.ExitStack() as running, stop_requests(lambda _: _send(door, {"stop": True})):
        node = None
        while message and "end" not in message:
            if message.get("ray") and node is None:
                try:
                    ip = among_nodes(door.getsockname()[0])
                    prepare_environment(ip, key.ray_token if message["has_token"] else None)
                    node = running.enter_context(Node(config, ip, head=message["ray"], nodes=nodes.size))
                except UserError as error:
                    _send(door, {"problem": str(error)})
                    raise
                log.info("Node %d has joined %s. Node 0 prints the run's progress.", nodes.rank, node.address)
            while not select.select([door], [], [], 1)[0]:
                # Ray's head ends a little before the run does.
                if node and not node.is_running and not select.select([door], [], [], 60)[0]:
                    node.keep_logs = True
                    raise RunFailedError(f"Ray has ended on this node. Its output is in {node.folder}.")
            message = next(_messages(door), {})
    match message:
        case {"end": "finished"}:
            return Run.of(config)
        case {"end": "stopped", "signal": number, "step": step}:
            raise Stopped(signal.Signals(number), step)
        case {"end": "interrupted"}:
            raise KeyboardInterrupt
        case {"end": "refused", "problems": problems}:
            raise UserError(*problems)
    raise RunFailedError(message.get("reason") or "Node 0 is gone. Its output says why.")


def _knock(config: TrainConfig, rank: int) -> tuple[socket.socket, Key, dict[str, Any]]:
    """Connect to node 0, with retries.

    Its address may not resolve yet, and its file may be missing or left from an earlier launch.
    """
    deadline, master = time.monotonic() + (seconds := request.join_seconds(config)), _master()
    while True:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
            host, port = master or _address_file(config).read_text().split(":")
            door = on_failure.enter_context(socket.create_connection((host, int(port)), timeout=10))
            _send(door, {"run": _identity(config), "rank": rank})
            if "challenge" in (asked := next(_messages(door), {})):
                key = Key.find(Run.of(config).path, asked["key"])
                _send(door, {"answer": key.answer(asked["challenge"])})
                if "ray" in (welcome := next(_messages(door), {})):
                    door.settimeout(None)
                    door.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    on_failure.pop_all()
                    return door, key, welcome
        if time.monotonic() > deadline:
            place = "{}:{}".format(*master) if master else f"the address in {_address_file(config)}"
            raise UserError(
                f"Node 0 did not answer at {place} within {seconds:g} s. Check that it runs the same line, and that "
                "MASTER_ADDR names it or the checkpoint folder is shared, or pass a larger --cluster.join-seconds."
            )
        time.sleep(0.5)


def _ending(error: BaseException | None) -> dict[str, Any]:
    if isinstance(error, Stopped):
        return {"end": "stopped", "signal": error.exit_status - 128, "step": error.step}
    if isinstance(error, UserError):
        return {"end": "refused", "problems": error.problems}
    if isinstance(error, KeyboardInterrupt):
        return {"end": "interrupted"}
    return {"end": "failed", "reason": str(error)} if error else {"end": "finished"}


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


def _messages(connection: socket.socket, max_line: int = _MAX_LINE) -> Iterator[dict[str, Any]]:
    """Yield a connection's messages, until it ends or sends anything that is no message. Nothing is read ahead."""
    with contextlib.suppress(OSError, RecursionError, ValueError), connection.makefile("rb", buffering=0) as lines:
        while isinstance(message := json.loads(lines.readline(max_line)), dict):
            yield message


def _master() -> tuple[str, int] | None:
    return (host, request.number("MASTER_PORT", 29500)) if (host := os.environ.get("MASTER_ADDR")) else None


def _identity(config: TrainConfig) -> list[Any]:
    return [config.name, Run.of(config).path.name, request.number("WORLD_SIZE", 1)]


def _address_file(config: TrainConfig) -> Path:
    """The file with node 0's address. It lies beside the run's folder, which is not touched before preflight."""
    path = Run.of(config).path
    return path.with_name(f".{path.name}.head")


def _own_ip(config: TrainConfig) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    if (name := config.cluster.interface) is None:
        outward = (address for address in addresses.values() if not ipaddress.ip_address(address).is_loopback)
        return next(outward, "127.0.0.1")
    if name not in addresses:
        raise UserError(
            f"{name} has no IPv4 address here. Pass --cluster.interface with one of {', '.join(addresses)}."
        )
    return addresses[name]


def _is_ours(host: str) -> bool:
    """Whether node 0 can listen on `host`.

    A service's name may stand for an address in front of this machine, and the machine's own name for loopback.
    """
    with contextlib.suppress(OSError):
        socket.create_server((host, 0)).close()
        return host.startswith(("127.", "localhost")) or not socket.gethostbyname(host).startswith("127.")
    return False
