"""A pool of worker processes, each of which calls the same function for the trainer.

These are plain subprocesses and not `multiprocessing`: forking a process that runs JAX or CUDA is unsafe, and spawning
would run the user's script again. A worker ends when its input does, so it cannot outlive a trainer that is killed.
"""

import contextlib
import functools
import io
import marshal
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import cloudpickle
import psutil

from registry.user_code import config_modules
from robots.errors import UserError
from trainers.errors import RunFailedError
from trainers.system import host
from trainers.system.threads import in_background

Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Waits for the trainer to end, and then ends the process group $0.
_GUARD = "trap '' INT TERM HUP USR1; read _; kill -s KILL -- -$0"


class WorkerError(RunFailedError):
    """A worker died, or its function raised."""

    status: int | None = None  # of one that died


class OverdueError(WorkerError):
    """A call took too long, and its worker was ended."""


class Workers(Generic[Result]):
    """Runs `function`, which must be picklable, in `count` processes.

    Args:
        role: The word for these workers in error messages, as in "Data worker 123 ended".
        replace_dead: Whether to start a new worker in place of one that dies. If not, later calls to that one fail too.
        seconds: The time limit of a call. It is kept here, where nothing that the function does can cancel it.
        set_up: Is called once in each worker, before the clock starts.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        count: int,
        *,
        role: str = "Data",
        replace_dead: bool = False,
        seconds: float | None = None,
        set_up: Callable[[], object] | None = None,
    ) -> None:
        self._new, self._replaces = functools.partial(_Worker, pickled((function, set_up)), role, seconds), replace_dead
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
            worker.kill()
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
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Keeps the name of the file that code is from, which cloudpickle drops and a traceback needs."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Worker:
    def __init__(self, pickled_functions: bytes, role: str, seconds: float | None) -> None:
        self._unsent, self._role, self._seconds, self._kills = pickled_functions, role, seconds, host.memory_kills()
        self._pipes = contextlib.ExitStack()
        self.process = self._start(
            [sys.executable, "-P", "-c", f"import {__name__} as workers; workers.serve()"],
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
        )
        if seconds:  # a call that hangs would never see its input end
            self._pipes.callback(self._start(["/bin/sh", "-c", _GUARD, str(self.process.pid)]).kill)

    def kill(self) -> None:
        """End the worker and all that it has started: its descendants, and the orphans in its process group."""
        if self.process.returncode is not None:
            return
        descendants = []
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(self.process.pid).children(recursive=True)
        self._kill_group()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self._pipes.close()  # also waits

    def call(self, args: tuple) -> Any:
        if self._unsent:
            self._ask(self._unsent)
            self._unsent = b""
        with self._time_limit():
            return self._ask(pickle.dumps(args))

    def _start(self, command: list[str], **options: Any) -> subprocess.Popen:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)
        return self._pipes.enter_context(process)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        if (seconds := self._seconds) is None:
            yield
            return
        answered = threading.Event()

        def watch() -> bool:
            # In ticks, so that the time for which a job was suspended does not count.
            if overdue := not any(answered.wait(min(seconds / 10, threading.TIMEOUT_MAX)) for _ in range(10)):
                self.kill()
            return overdue

        watched = in_background(watch)
        try:
            yield
        finally:
            answered.set()
            if watched.result():
                self.process.wait()
                raise OverdueError(f"it took over {seconds:g} s")

    def _ask(self, request: bytes) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None
        assert replies is not None
        try:
            requests.write(request)
            requests.flush()
            result, error = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            was_running, status = self.process.returncode is None, self.process.wait()
            if was_running:
                self._kill_group()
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
    requests, replies = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # Whatever the function or its children read and print must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError), requests, replies:

        def reply(outcome: object) -> None:
            cloudpickle.dump(outcome, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()

        function, set_up = pickle.load(requests)
        _, failure = _outcome(set_up, ()) if set_up else (None, None)
        reply((None, None))
        while True:
            args = pickle.load(requests)
            reply((None, failure) if failure else _outcome(function, args))


def _outcome(function: Callable[..., Any], args: tuple) -> tuple[Any, UserError | str | None]:
    try:
        return function(*args), None
    except UserError as error:
        return None, error
    except Exception:
        return None, traceback.format_exc()
