"""Runs the model on all requests that wait, together. A request never waits for others to come."""

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from robots.transforms import Sample
from trainers.inference.policy import Policy, Prepared
from trainers.inference.serving.answer import milliseconds_since
from trainers.inference.serving.metrics import Metrics

Result = tuple[Sample, float]
"""The model's output, and the milliseconds that its batch took."""

_Waiting = tuple[Prepared, Future[Result]]


class Batcher:
    """Owns the model's thread. A batch's size is a power of two or `max_batch`, which are compiled first.

    Requests past the largest size that they fill go first in the next batch. A filler would cost as much as they do.

    Attributes:
        ready: Is done when the model has been warmed up.
    """

    def __init__(self, policy: Policy, metrics: Metrics, *, max_batch: int, guided: bool) -> None:
        self._policy, self._metrics, self._guided = policy, metrics, guided
        self._sizes = sorted({max_batch, *(2**power for power in range(max_batch.bit_length()))})
        self._arrivals: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self.ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def submit(self, request: Prepared) -> Future[Result]:
        self._arrivals.put((request, future := Future[Result]()))
        return future

    def close(self) -> None:
        """Stop after the present batch. Requests that still wait get no answer."""
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:  # on this thread, as some libraries set up for each
            self._policy.warm_up(self._sizes, guided=self._guided)
            self.ready.set_result(None)
        except BaseException as error:
            return self.ready.set_exception(error)
        waiting: list[_Waiting] = []
        while True:
            while not (waiting and self._arrivals.empty()):
                if (own := self._arrivals.get()) is None:
                    return None
                if own[1].set_running_or_notify_cancel():
                    waiting.append(own)
            usual = [own for own in waiting if self._policy.spec.has_usual_shape(own[0].sample)]
            if usual and usual[0] is waiting[0]:
                self._compute(usual[: max(size for size in self._sizes if size <= len(usual))])
            else:
                self._compute(waiting[:1])
            waiting = [own for own in waiting if not own[1].done()]

    def _compute(self, batch: Sequence[_Waiting]) -> None:
        start = time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                outputs = self._policy.outputs_for([request for request, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                return batch[0][1].set_exception(error)
            for own in batch:  # so that only the one which has caused it fails
                self._compute([own])
            return None
        took = milliseconds_since(start)
        self._metrics.batch_size.observe(len(batch))
        self._metrics.model_seconds.observe(took / 1000)
        for (_, future), output in zip(batch, outputs, strict=True):
            future.set_result((output, took))
        return None
