"""The driver's connection to Ray, and the check that the cluster can hold the run."""

import contextlib
import logging
import socket
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from registry.schema import TrainConfig
from robots.errors import UserError
from trainers.core import cluster as request
from trainers.errors import RunFailedError
from trainers.launch.checks import misfits
from trainers.launch.cluster.node import LOOPBACK, Node, among_nodes, new_token, prepare_environment
from trainers.launch.cluster.rendezvous import Door
from trainers.system import host

log = logging.getLogger(__name__)

_CPU_WORKERS_A_CORE = 2


class Capacity(NamedTuple):
    """The workers that a cluster gives the run. `is_ours` says whether the run started the cluster."""

    workers: int
    use_gpu: bool
    is_ours: bool


@contextlib.contextmanager
def connect(config: TrainConfig, door: Door | None, *, counts_workers: bool = True) -> Iterator[Capacity]:
    """Join the cluster that is named or that this program has joined already, or else start one.

    Only what is started here is stopped afterwards.

    Args:
        counts_workers: Whether the cluster must have room for the config's workers now.
    """
    with contextlib.ExitStack() as started:
        node, token, address = None, None, request.address(config)
        if address or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            prepare_environment()
        else:
            ip, nodes = (among_nodes(door.ip), door.count) if door else (LOOPBACK, 1)
            if (token := new_token()) and door:
                token = door.key.ray_token  # which the other nodes can work out
            prepare_environment(ip, token)
            port = request.number("RAY_PORT", 6379) if door else 0
            node = started.enter_context(Node(config, ip, port=port, nodes=nodes))
            address = node.address
        import ray

        if not ray.is_initialized():
            assert address is not None
            _init(address, node)
            started.callback(ray.shutdown)
        if door and node:
            door.announce(node.address, has_token=bool(token))
            _assemble(door, node, request.join_seconds(config))
        if node and config.cluster.dashboard_port:
            log.info("Ray's dashboard: http://%s:%d", LOOPBACK, config.cluster.dashboard_port)
        try:
            yield _capacity(config, is_ours=bool(node)) if counts_workers else Capacity(0, False, bool(node))
        except RunFailedError:
            if node:
                node.keep_logs = True
                log.info("Ray's logs are kept in %s.", node.folder)
            raise


def _init(address: str, node: Node | None) -> None:
    import ray

    ip, _, port = address.rpartition(":")
    try:
        if ip:  # Ray would go on trying for minutes
            socket.create_connection((ip, int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, _node_ip_address=ip if node else None)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join a Ray cluster at {address}: {error}. Correct --cluster.address or RAY_ADDRESS, or leave both "
            "out to start one here."
        ) from error


def _assemble(door: Door, node: Node, seconds: float) -> None:
    import ray

    deadline = time.monotonic() + seconds
    while (joined := sum(member["Alive"] for member in ray.nodes())) < door.count:
        if door.problems:
            raise UserError(*door.problems)
        if time.monotonic() > deadline or not door.is_complete:
            raise UserError(
                f"Only {joined} of {door.count} nodes joined Ray at {node.address}. See the others' output."
            )
        time.sleep(0.2)


def _capacity(config: TrainConfig, *, is_ours: bool) -> Capacity:
    import ray

    deadline = time.monotonic() + (0 if is_ours else config.cluster.scale_up_seconds)
    while True:
        total, nodes = ray.cluster_resources(), sum(member["Alive"] for member in ray.nodes())
        kind = "GPU" if total.get("GPU") else "CPU"
        free = int((total if is_ours else ray.available_resources()).get(kind, 0))
        if is_ours and kind == "CPU":
            free = _CPU_WORKERS_A_CORE * host.cores() * nodes
        workers = config.cluster.workers or (int(total["GPU"]) if kind == "GPU" else nodes if is_ours else 1)
        if workers <= free:
            break
        if time.monotonic() >= deadline:
            fix = f"Pass --cluster.workers {free}" if free else "Free some"
            raise UserError(
                f"The run needs {workers} {kind} workers, and the cluster has room for {free}. {fix}, or if it can "
                "grow, a larger --cluster.scale-up-seconds."
            )
        demand = ray.util.placement_group([{kind: 1}] * workers)  # which an autoscaler answers
        demand.wait(deadline - time.monotonic())
        ray.util.remove_placement_group(demand)
        time.sleep(0.5)
    if problems := list(misfits(config, workers)):
        raise UserError(*problems)
    return Capacity(workers, kind == "GPU", is_ours)
