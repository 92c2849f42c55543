"""A pool of worker processes, each of which calls the same function for the trainer.

These are plain subprocesses and not `multiprocessing`: forking a process that runs JAX or CUDA is unsafe, and spawning
would run the user's script again. A worker ends when its input does, so it cannot outlive a trainer that is killed.
"""

import contextlib
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import cloudpickle

from registry.user_code import config_modules
from robots.errors import UserError
from trainers.errors import RunFailedError
from trainers.system import host

Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerError(RunFailedError):
    """A worker died, or its function raised."""

    status: int | None = None  # of one that died


class Workers(Generic[Result]):
    """Runs `function`, which must be picklable, in `count` processes.

    Args:
        role: The word for these workers in error messages, as in "Data worker 123 ended".
        replace_dead: Whether to start a new worker in place of one that dies. If not, later calls to that one fail too.
    """

    def __init__(
        self, function: Callable[..., Result], count: int, *, role: str = "Data", replace_dead: bool = False
    ) -> None:
        self._new, self._replaces = functools.partial(_Worker, pickled(function), role), replace_dead
        self._workers = [self._new() for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def submit(self, *args: Any) -> Future[Result]:
        return self._threads.submit(self._call, args)

    def close(self) -> None:
        self._replaces = False
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _call(self, args: tuple) -> Result:
        worker = self._idle.get()
        try:
            return worker.call(args)
        finally:
            if self._replaces and worker.process.returncode is not None:
                worker.close()
                index = self._workers.index(worker)
                worker = self._workers[index] = self._new()
            self._idle.put(worker)


def call_apart(function: Callable[[], Result], *, role: str, seconds: float | None = None) -> Result:
    """The result of one call in a process of its own. After `seconds` it raises `TimeoutError`."""
    with contextlib.closing(Workers(function, 1, role=role)) as worker:
        return worker.submit().result(seconds)


def pickled(value: object) -> bytes:
    """Pickle `value` for a worker. Classes from the user's own files go by value, as a worker cannot import them."""
    for module in config_modules:
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(value)


class _Worker:
    def __init__(self, pickled_function: bytes, role: str) -> None:
        self._unsent, self._role, self._kills = pickled_function, role, host.memory_kills()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            start_new_session=True,
        )

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:  # closes the pipes, and waits
            pass

    def call(self, args: tuple) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None
        assert replies is not None
        try:
            requests.write(self._unsent + pickle.dumps(args))
            requests.flush()
            self._unsent = b""
            result, error = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            starved = status == -signal.SIGKILL and host.killed_for_memory(since=self._kills)
            died = WorkerError(f"{self._role} worker {self.process.pid} {starved or f'ended with status {status}.'}")
            died.status = status
            raise died from None
        if error is not None:
            raise WorkerError(f"A {self._role.lower()} worker failed:\n{error}") if isinstance(error, str) else error
        return result


def serve() -> None:
    """Run a worker: read the function from standard input, then answer calls to it until the input ends."""
    # Schedulers signal every process of a job. Stopping is for the trainer to do, after it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the function prints must not reach the pipe
    with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError), replies:
        function = pickle.load(requests)
        while True:
            cloudpickle.dump(_outcome(function, pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _outcome(function: Callable[..., Any], args: tuple) -> tuple[Any, UserError | str | None]:
    try:
        return function(*args), None
    except UserError as error:
        return None, error
    except Exception:
        return None, traceback.format_exc()
