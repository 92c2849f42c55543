"""Runs a function as a CUDA graph: one launch in place of thousands, for which the card would wait."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trainers.backends.on_torch.device import pinned, to_device
from trainers.core.batch import Arrays, map_arrays

_MOST_GRAPHS = 8


class _Recording(NamedTuple):
    """A recorded CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Arrays

    def replay(self) -> Arrays:
        self.graph.replay()
        return map_arrays(Tensor.clone, self.output)


class Replayed:
    """Calls a function of tensors with NumPy arrays, and as a CUDA graph if it `records`.

    A recorded function must not read results or copy to the device.
    """

    def __init__(self, function: Callable[..., Arrays], *, records: bool) -> None:
        self._function, self._records = function, records
        self._recordings: dict[Any, _Recording] = {}
        self._compiled: set[Any] = set()  # the shapes that have run once, which compiles what recording could not
        self._graph_bytes = 0

    @property
    def has_recorded(self) -> bool:
        return bool(self._recordings)

    def __call__(self, *arrays: Arrays) -> Arrays:
        return next(self.repeated(1, *arrays))

    def repeated(self, times: int, *arrays: Arrays) -> Iterator[Arrays]:
        """Up to so many calls, made as their results are taken. Each finds the arguments as the last has left them."""
        flat: list[np.ndarray] = pytree.tree_leaves(arrays) if self._records else []
        shapes = tuple((array.shape, array.dtype) for array in flat)
        if recording := self._recordings.get(shapes):
            for tensor, array in zip(recording.inputs, flat, strict=True):
                tensor.copy_(pinned(array), non_blocking=True)
            return (recording.replay() for _ in range(times))

        inputs, results = to_device(arrays), []
        if not self._records or len(self._recordings) == _MOST_GRAPHS:
            return (self._function(*inputs) for _ in range(times))
        # A first run cannot use the graphs' memory, and a larger shape's graph does not fit into its pieces.
        is_new = shapes not in self._compiled
        if is_new or all(_bytes(earlier.inputs) < _bytes(flat) for earlier in self._recordings.values()):
            self.make_room()
        if is_new:
            self._compiled.add(shapes)
            with _on_recording_stream():
                results.append(self._function(*inputs))
        recording = self._recordings[shapes] = self._record(inputs)
        return itertools.chain(results, (recording.replay() for _ in range(times - len(results))))

    def make_room(self) -> None:
        """Drop the graphs if the card lacks as much memory again as they keep to themselves. Calls record them anew."""
        if self.has_recorded and torch.cuda.mem_get_info()[0] + _cached_bytes() < 2 * self._graph_bytes:
            self._recordings, self._graph_bytes = {}, 0
            torch.cuda.empty_cache()

    def _record(self, inputs: Arrays) -> _Recording:
        # A graph cannot use the memory that earlier runs have left in Torch's cache. Returning that is slow.
        if torch.cuda.mem_get_info()[0] < 2 * _cached_bytes():
            torch.cuda.empty_cache()
        # The graphs take turns, and each result is copied at once, so they can share their memory.
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        with _on_recording_stream():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = self._function(*inputs)
            finally:
                graph.capture_end()
        self._graph_bytes += torch.cuda.memory_reserved() - before
        return _Recording(graph, pytree.tree_leaves(inputs), output)


def _bytes(arrays: Iterable[Any]) -> int:
    return sum(array.nbytes for array in arrays)


def _cached_bytes() -> int:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


@contextlib.contextmanager
def _on_recording_stream() -> Iterator[None]:
    (stream := _recording_stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@functools.cache
def _recording_stream() -> torch.cuda.Stream:
    """The stream on which graphs are recorded. It is always the same, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
