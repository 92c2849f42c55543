"""What each Ray Train worker runs: it carries out the driver's commands on its part of the algorithm."""

import contextlib
import functools
import ipaddress
import itertools
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import cloudpickle
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from robots.errors import UserError
from trainers.backends import interface as backends
from trainers.core.sharding import Meeting, Team
from trainers.errors import RunFailedError, SkippedUpdate, StepAbandoned
from trainers.launch.cluster.mailbox import Reply
from trainers.launch.cluster.node import LOOPBACK, REAL_HOME, free_port
from trainers.runs.interface import Saving, Training
from trainers.system import compile_cache, host, signals, watchdog

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10  # a network file system may take some to show a new file
_PHASES = {"step": "taking a step", "evaluate": "evaluating", "inspect": "taking the metrics", "finish": "finishing"}


@attrs.frozen(kw_only=True)
class Briefing:
    """What a worker is told about the driver's surroundings.

    Attributes:
        shared: Paths that every worker must see, each with what to do if it does not.
    """

    mailbox: Any
    backend: str
    directory: str
    scratch: str
    import_path: Sequence[str]
    environment: Mapping[str, str]
    shared: Mapping[str, str]
    stall_seconds: float | None


def serve(briefing: Briefing) -> None:
    """The main function of a worker.

    An error that the user can mend goes to the driver. Any other ends the worker, and Ray Train restarts all.
    """
    context = ray.train.get_context()
    team = Team(
        rank=context.get_world_rank(),
        size=context.get_world_size(),
        local_rank=context.get_local_rank(),
        local_size=context.get_local_world_size(),
    )
    if ipaddress.ip_address(ip := ray.util.get_node_ip_address()).is_loopback:
        ip = LOOPBACK
    generation = 0
    if team.rank == 0:
        with contextlib.suppress(ray.exceptions.RayActorError):
            generation = ray.get(briefing.mailbox.new_generation.remote())
    own = Meeting(ip, free_port(ip), f"{briefing.scratch}/meeting-{generation}" if ip == LOOPBACK else None)
    generation, meeting = broadcast_from_rank_zero((generation, own))
    if not generation:
        return  # the driver has finished with us
    _settle_in(briefing, team, ip)
    worker = _Worker(briefing, team, generation, meeting)
    with watchdog.Watchdog(briefing.stall_seconds), contextlib.closing(worker):
        try:
            worker.obey()
        except ray.exceptions.RayActorError:
            pass
        except Exception as error:
            log.debug("The traceback:", exc_info=error)
            log.warning("%s: %s", type(error).__name__, str(error).strip().partition("\n")[0])
            raise


class _Worker:
    """Carries out the driver's commands on this process's part of the training."""

    def __init__(self, briefing: Briefing, team: Team, generation: int, meeting: Meeting) -> None:
        self._briefing, self._team, self._generation, self._meeting = briefing, team, generation, meeting
        self._training: Training | None = None
        self._has_joined = False

    def obey(self) -> None:
        obeyed = set()
        for number in itertools.count(1):
            if (command := ray.get(self._briefing.mailbox.receive.remote(self._generation, number))) is None:
                return
            name, args = command
            with watchdog.phase(_PHASES.get(name, "waiting for the other workers")):
                reply = _outcome(getattr(self if name in ("check", "start") else self._training, name), *args)
            if isinstance(saving := reply.value, Saving):
                saving.arrays.add_done_callback(functools.partial(self._answer_later, number))
                reply = Reply(saving.progress)
            self._answer(number, reply)
            # Ray ends its workers without their exit handlers. Those of one host share a cache.
            if name not in obeyed and self._team.local_rank == 0:
                obeyed.add(name)
                compile_cache.seal()

    def check(self) -> None:
        deadline = time.monotonic() + _PROBE_SECONDS
        for path, fix in self._briefing.shared.items():
            while not Path(path).exists():
                if time.monotonic() > deadline:
                    raise UserError(f"Worker {self._team.rank} on {socket.gethostname()} does not see {fix}")
                time.sleep(0.2)
        backends.require(self._briefing.backend)

    def start(self, pickled_factory: bytes) -> Any:
        self.close()
        if not self._has_joined:
            backends.load(self._briefing.backend).join(self._meeting, self._team)
            self._has_joined = True
        log.debug("process %d on Ray's node %s.", os.getpid(), ray.get_runtime_context().get_node_id())
        self._training = training = cloudpickle.loads(pickled_factory)(self._team)
        return training.devices, training.attachments if self._team.rank == 0 else None

    def close(self) -> None:
        if self._training:
            self._training.close()
        self._training = None

    def _answer_later(self, number: int, done: Future) -> None:
        error = done.exception()
        self._answer((number, "done"), Reply(error=error) if error else Reply(done.result()))

    def _answer(self, key: object, reply: Reply) -> None:
        self._briefing.mailbox.reply.remote(self._generation, key, self._team.rank, reply)


def _outcome(function: Callable[..., Any], *args: Any) -> Reply:
    try:
        return Reply(function(*args))
    except (SkippedUpdate, StepAbandoned) as agreed:  # all say so, and all go on
        return Reply(agreed)
    except (UserError, RunFailedError, OSError) as error:
        return Reply(error=error)


class _ToDriver(logging.Handler):
    """Sends a worker's log to the driver.

    All would say the same, so ranks above 0 pass on only warnings and details.
    """

    def __init__(self, mailbox: Any, rank: int) -> None:
        super().__init__()
        self._mailbox, self._rank = mailbox, rank

    def emit(self, record: logging.LogRecord) -> None:
        if self._rank == 0 and record.name != __name__:
            self._mailbox.log.remote(record.levelno, self.format(record))
        elif record.levelno != logging.INFO:
            self._mailbox.log.remote(record.levelno, f"Worker {self._rank}: {self.format(record)}")


def _settle_in(briefing: Briefing, team: Team, ip: str) -> None:
    os.environ["HOME"] = os.environ.get(REAL_HOME) or os.environ.get("HOME", "/")
    for name, value in briefing.environment.items():
        os.environ.setdefault(name, value)
    if ip == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["OMP_NUM_THREADS"] = str(max(1, min(8, host.cores() // team.local_size)))
    with contextlib.suppress(OSError):
        os.chdir(briefing.directory)
    sys.path += [folder for folder in briefing.import_path if folder not in sys.path]
    for logger in map(logging.getLogger, ("robots", "trainers")):
        logger.handlers = [_ToDriver(briefing.mailbox, team.rank)]
        logger.setLevel(logging.DEBUG)
    threading.Thread(target=_listen, args=(briefing.mailbox,), daemon=True).start()


def _listen(mailbox: Any) -> None:
    """Listen during a command for two things: that the driver wants to stop, and that it has given up."""
    with contextlib.suppress(ray.exceptions.RayActorError):
        ray.get(mailbox.stopping.remote())
        signals.stopping.set()
        ray.get(mailbox.never.remote())
    time.sleep(10)
    os._exit(1)
