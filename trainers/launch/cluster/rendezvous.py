"""Joins nodes that all run the same command. Node 0 drives the run; the others lend it devices and end as it does.

Each of the others keeps a connection to node 0, with a JSON object a line. It learns Ray's address and the run's end
through that, and passes on its signals.
"""

import contextlib
import ipaddress
import json
import logging
import os
import select
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from registry.schema import TrainConfig
from robots.errors import UserError
from robots.files import write_bytes
from trainers.core import cluster as request
from trainers.errors import RunFailedError, Stopped
from trainers.launch.cluster.node import Node, among_nodes, prepare_environment
from trainers.runs.run import Run
from trainers.system.signals import stop_requests
from trainers.system.threads import in_background

log = logging.getLogger(__name__)

_MAX_LINE = 2**20


class Door:
    """Node 0's side of the rendezvous. Entering waits for all the others, and leaving tells them how the run ended.

    Attributes:
        ip: This node's address, as the others reach it.
        problems: Why others could not join.
    """

    def __init__(self, config: TrainConfig, count: int) -> None:
        self.count, self._config = count, config
        self._guests: dict[int, socket.socket] = {}
        self.problems: list[str] = []
        self._welcome: dict[str, Any] = {"ray": None}
        self._token_file = _address_file(config).with_suffix(f".{uuid.uuid4().hex[:8]}.token")
        self._closed, self._lock = False, threading.Lock()

    def __enter__(self) -> "Door":
        host, port = _master() or (_own_ip(self._config), 0)
        try:
            self._server = socket.create_server((host if _is_ours(host) else "", port))
        except OSError as error:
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
                    raise UserError(
                        f"The nodes with RANK {', '.join(map(str, missing))} did not call within {seconds:g} s. Check "
                        "that they run the same line and reach this one, or pass a larger --cluster.join-seconds."
                    )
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
        self._token_file.unlink(missing_ok=True)
        if not _master():
            _address_file(self._config).unlink(missing_ok=True)

    @property
    def is_complete(self) -> bool:
        return len(self._guests) == self.count - 1

    def announce(self, ray_address: str, token: str | None) -> None:
        """Tell the other nodes Ray's address.

        The token goes through a file that only this user can read, as anybody may connect.
        """
        if token:
            self._token_file.parent.mkdir(parents=True, exist_ok=True)
            self._token_file.touch(0o600, exist_ok=False)
            self._token_file.write_text(token)
        with self._lock:
            self._welcome = {"ray": ray_address, "token": token and self._token_file.name}
            for guest in self._guests.values():
                _send(guest, self._welcome)

    def _admit(self) -> None:
        """Accept nodes for as long as the run lasts, since a node that was replaced calls again."""
        while True:
            threading.Thread(target=self._attend, args=(self._server.accept()[0],), daemon=True).start()

    def _attend(self, guest: socket.socket) -> None:
        with guest:
            messages = _messages(guest)
            hello = next(messages, {})
            if hello.get("run") != _identity(self._config) or (rank := hello.get("rank", 0)) not in range(
                1, self.count
            ):
                return
            with self._lock:
                self.ip, self._guests[rank] = guest.getsockname()[0], guest
                _send(guest, self._welcome)
            for message in messages:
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
    door, message = _knock(config, nodes.rank)
    with door, contextlib.ExitStack() as running, stop_requests(lambda _: _send(door, {"stop": True})):
        node = None
        while message and "end" not in message:
            if message.get("ray") and node is None:
                try:
                    prepare_environment(
                        ip := among_nodes(door.getsockname()[0]), message["token"] and _token(config, message["token"])
                    )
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


def _knock(config: TrainConfig, rank: int) -> tuple[socket.socket, dict[str, Any]]:
    """Connect to node 0, with retries.

    Its address may not resolve yet, and its file may be missing or left from an earlier launch.
    """
    deadline, master = time.monotonic() + (seconds := request.join_seconds(config)), _master()
    while True:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
            host, port = master or _address_file(config).read_text().split(":")
            door = on_failure.enter_context(socket.create_connection((host, int(port)), timeout=10))
            _send(door, {"run": _identity(config), "rank": rank})
            if "ray" in (answer := next(_messages(door), {})):
                door.settimeout(None)
                door.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                on_failure.pop_all()
                return door, answer
        if time.monotonic() > deadline:
            place = "{}:{}".format(*master) if master else f"the address in {_address_file(config)}"
            raise UserError(
                f"Node 0 did not answer at {place} within {seconds:g} s. Check that it runs the same line, and that "
                "MASTER_ADDR names it or the checkpoint folder is shared, or pass a larger --cluster.join-seconds."
            )
        time.sleep(0.5)


def _token(config: TrainConfig, name: str) -> str:
    file = _address_file(config).with_name(name)
    for _ in range(50):  # a network file system may take some seconds to show a new file
        with contextlib.suppress(OSError):
            return file.read_text()
        time.sleep(0.2)
    raise UserError(
        f"It cannot read what node 0 has written in {file.parent}. Pass --checkpoint-base-dir or --run-dir on storage "
        "that all nodes share."
    )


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


def _messages(connection: socket.socket) -> Iterator[dict[str, Any]]:
    """Yield a connection's messages, until it ends or sends anything that is no message. Nothing is read ahead."""
    with contextlib.suppress(OSError, ValueError), connection.makefile("rb", buffering=0) as lines:
        while isinstance(message := json.loads(lines.readline(_MAX_LINE)), dict):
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
