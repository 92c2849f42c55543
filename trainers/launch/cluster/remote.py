"""A training that runs on Ray Train's workers, as the driver's loop sees it."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from registry.schema import TrainConfig
from robots.files import nearest_existing
from trainers.checkpoint.store import Written
from trainers.core.batch import Metrics
from trainers.core.sharding import Team
from trainers.errors import (
    NoBatchError,
    RunFailedError,
    SkippedUpdate,
    StepAbandoned,
    TeamWithoutBatchError,
    WorkersLostError,
)
from trainers.launch.cluster.connection import Capacity
from trainers.launch.cluster.mailbox import Mail, Mailbox
from trainers.launch.cluster.worker import Briefing, serve
from trainers.runs.interface import Saving, Training
from trainers.runs.run import Run
from trainers.system import host, signals, watchdog
from trainers.system.threads import in_background
from trainers.system.workers import pickled

log = logging.getLogger(__name__)

_TUNING_VARIABLES = ("CUBLAS_", "GLOO_", "JAX_", "NCCL_", "PYTORCH_", "TORCH", "TRITON_", "XLA_", "XDG_CACHE_HOME")


class WorkerGroup:
    """A group of workers. It is a `Training` once it has been given one to `start`.

    Args:
        inputs: The folders that the workers will read.
    """

    def __init__(self, config: TrainConfig, capacity: Capacity, inputs: Sequence[Path]) -> None:
        self._config, self._capacity, self._count = config, capacity, capacity.workers
        self._generation = self._sent = 0
        self._kills = host.memory_kills()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 4 * self._count + 16, "scheduling_strategy": here}
        self._mailbox: Any = ray.remote(**options)(Mailbox).remote(self._count)

        run = Run.of(config).path
        if "runtime_resources" in run.parts:
            log.warning("Ray deletes %s some time after the job. Pass --checkpoint-base-dir on lasting storage.", run)
        self._probe = tempfile.NamedTemporaryFile(dir=nearest_existing(run), prefix=".shared-")  # noqa: SIM115
        shared = {self._probe.name: f"{run}. Pass --checkpoint-base-dir or --run-dir on storage that all nodes share."}
        shared |= {str(path): f"{path}. Put it on storage that all nodes share, under one path." for path in inputs}
        self._scratch = tempfile.TemporaryDirectory(prefix="ray-train-", ignore_cleanup_errors=True)
        briefing = Briefing(
            mailbox=self._mailbox,
            backend=config.backend,
            directory=str(Path.cwd()),
            scratch=self._scratch.name,
            import_path=[str(Path(folder).absolute()) for folder in sys.path],
            environment={name: value for name, value in os.environ.items() if name.startswith(_TUNING_VARIABLES)},
            shared=shared,
            stall_seconds=config.stall_seconds,
        )
        trainer = DataParallelTrainer(
            functools.partial(serve, briefing),
            scaling_config=ray.train.ScalingConfig(num_workers=self._count, use_gpu=capacity.use_gpu),
            run_config=ray.train.RunConfig(
                name="trainbook",
                storage_path=self._scratch.name,
                failure_config=ray.train.FailureConfig(max_failures=config.cluster.max_restarts),
            ),
        )
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        self._fit = in_background(trainer.fit)

    def start(self, factory: Callable[[Team], Training]) -> None:
        """Have each worker build its part of the algorithm. It takes the place of any earlier one."""
        while True:
            with watchdog.phase("waiting for Ray to start the workers"):
                generation = next(mail.generation for mail in self._mail(0, None) if mail.generation)
            if generation != self._generation:
                self._generation, self._sent = generation, 0
            with contextlib.suppress(WorkersLostError):
                if not self._probe.closed:
                    self._call("check")
                    self._probe.close()
                parts = self._call("start", pickled(factory))
                break
        self.devices = [device for devices, _ in parts for device in devices]
        self.attachments, self._kills = parts[0][1], host.memory_kills()

    def step(self, step: int) -> Metrics:
        try:
            results = self._call("step", step)
        except NoBatchError as error:
            if self._count == 1 or isinstance(error, TeamWithoutBatchError):
                raise
            raise RunFailedError(str(error)) from error  # the others are within the step, so nothing can be saved
        if isinstance(results[0], SkippedUpdate | StepAbandoned):
            raise results[0]
        return _merged(results)

    def inspect(self, step: int) -> Metrics:
        return self._call("inspect", step)[0]

    def evaluate(self) -> Metrics:
        if isinstance(result := self._call("evaluate")[0], StepAbandoned):
            raise result
        return result

    def take_samples(self) -> list[dict[str, Any]]:
        return self._call("take_samples")[0]

    def save(self, folder: Path) -> Saving:
        progress = self._call("save", folder)[0]
        generation, key = self._generation, (self._sent, "done")

        def collect_written() -> list[Written]:
            return list(itertools.chain(*self._collect(generation, key)))

        return Saving(in_background(collect_written), progress)

    def finish(self, run: Run) -> None:
        self._call("finish", run)

    def close(self) -> None:
        """Ends the workers and Ray Train's actors, and nothing else of the cluster."""
        self._probe.close()
        with self._scratch, contextlib.suppress(ray.exceptions.RayError):
            ray.kill(self._mailbox)
            # Also where the cluster ends anyway: `ray.shutdown` can crash a process that has a thread inside Ray.
            concurrent.futures.wait([self._fit], timeout=20 if self._capacity.is_ours else 60)

    def _call(self, name: str, *args: Any) -> list[Any]:
        self._sent += 1
        self._mailbox.send.remote(self._generation, self._sent, (name, args))
        return self._collect(self._generation, self._sent)

    def _collect(self, generation: int, key: object) -> list[Any]:
        # Any wait counts as progress here: the workers have watchdogs of their own, which know more.
        mails = watchdog.paced(self._mail(generation, key))
        mail = next(mail for mail in mails if mail.replies or mail.generation != generation)
        if not mail.replies:
            raise WorkersLostError(self._cause_of_death())
        if error := next((reply.error for reply in mail.replies if reply.error), None):
            raise error
        return [reply.value for reply in mail.replies]

    def _mail(self, generation: int, key: object) -> Iterator[Mail]:
        while not self._fit.done():
            if signals.stopping.is_set():
                self._mailbox.stop.remote()
            try:
                mail = ray.get(self._mailbox.collect.remote(generation, key))
            except ray.exceptions.RayError as error:
                raise RunFailedError(f"The connection to Ray was lost: {error}") from error
            for level, message in mail.log:
                log.log(level, "%s", message)
            yield mail
        log.error("%s", self._fit.exception())
        by_ray = "running low on memory" in str(self._fit.exception())  # the words of its own monitor
        raise RunFailedError(
            f"The workers have died {self._config.cluster.max_restarts + 1} time(s), so they are not restarted again. "
            f"{'Ray killed one, as its node lacked memory.' if by_ray else self._cause_of_death()} "
            "train.log has what Ray knows."
        )

    def _cause_of_death(self) -> str:
        """The message for a worker's death. The kernel's kills for memory are seen only on this node."""
        return f"A worker {host.killed_for_memory(since=self._kills) or 'has died.'}"


def _merged(metrics: list[Mapping[str, float]]) -> Metrics:
    """Merge the workers' metrics. They agree on all but their timings, of which the longest is what a step costs."""
    return {name: max(own[name] for own in metrics) for name in metrics[0]}
