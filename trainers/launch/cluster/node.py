"""A Ray node of our own, which contacts nothing but its cluster and ends with this process."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

from registry.schema import TrainConfig
from robots.errors import UserError
from trainers.system.processes import start_kept

LOOPBACK = "127.0.0.1"
REAL_HOME = "TRAINBOOK_HOME"

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off:",  # Ray would still report that reports are off; this is no address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the folder, and build the environment again
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "RAY_worker_niceness": "0",  # the workers are the job
    "RAY_worker_register_timeout_seconds": "600",
    "TPU_SKIP_MDS_QUERY": "1",
}
_START_SECONDS = 300


def prepare_environment(ip: str | None = None, token: str | None = None) -> None:
    """Set Ray's environment variables, before Ray is imported.

    `ip` is this machine's in a cluster of ours, and `token` that cluster's.
    """
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    if ip == LOOPBACK:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or else Ray swaps the address for a public one
    if token:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)


def among_nodes(ip: str) -> str:
    """The address for a node that others join.

    Ray lets none join on 127.0.0.1, but does on other loopback addresses.
    """
    return "127.0.0.2" if ip == LOOPBACK else ip


def new_token() -> str | None:
    """A new token for Ray, without which anyone who reaches it can run code. None if the user has set `RAY_AUTH_*`."""
    return None if any(name.startswith("RAY_AUTH_") for name in os.environ) else secrets.token_hex(32)


def free_port(ip: str) -> int:
    with socket.create_server((ip, 0)) as probe:
        return probe.getsockname()[1]


class Node:
    """A Ray node in a session of its own, so that a signal to the terminal's processes leaves time to save.

    Args:
        head: The address to join. None makes this node the head, on `port`.
        nodes: The number of nodes. Each offers its share of the workers' CPUs, which spreads workers without a GPU.
    """

    def __init__(self, config: TrainConfig, ip: str, *, head: str | None = None, port: int = 0, nodes: int = 1) -> None:
        # Short, as sockets are made in it. Ray gives all nodes the head's folder, and a joining node ignores its own.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR") or "/tmp"))
        self.keep_logs = False
        self.address = head or f"{ip}:{port or free_port(ip)}"
        # Finding this file at home is all that keeps Ray from asking the clouds' metadata services where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": str(self.folder), REAL_HOME: str(Path.home())}
        environment.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        if (token := Path.home() / ".ray/auth_token").is_file():
            environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
        cpus = -(-(config.cluster.workers or nodes) // nodes)
        options = [
            *(f"--node-ip-address={ip}", f"--num-cpus={cpus}", f"--object-store-memory={2**30}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *([f"--address={head}"] if head else self._head_options(config)),
        ]
        self._log = self.folder / "start.log"
        with self._log.open("w") as output:
            command = [sys.executable, "-P", "-u", "-m", "ray.scripts.scripts", "start", "--block", *options]
            self._process = start_kept(command, environment, output)

    def __enter__(self) -> "Node":
        try:
            deadline = time.monotonic() + _START_SECONDS
            while "Ray runtime started" not in (said := self._log.read_text(errors="replace")):
                if not self.is_running or time.monotonic() > deadline:
                    self.keep_logs = True
                    last = said.strip().rpartition("\n")[2]
                    raise UserError(f"Ray did not start at {self.address}: {last} Its output is in {self._log}.")
                time.sleep(0.05)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        if not self.keep_logs:
            shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _head_options(self, config: TrainConfig) -> list[str]:
        port, ip = config.cluster.dashboard_port, self.address.rpartition(":")[0]
        dashboard = [f"--dashboard-host={LOOPBACK}", f"--dashboard-port={port}"] if port else []
        return [
            *("--head", f"--port={self.address.rpartition(':')[2]}", f"--temp-dir={self.folder}"),
            *("--disable-usage-stats", "--no-monitor", f"--ray-client-server-port={free_port(ip)}"),
            *(f"--include-dashboard={bool(port)}", *dashboard),
        ]
