"""Runs a function as a CUDA graph: one launch in place of thousands, for which the card would wait."""

import functools
from collections.abc import Callable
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

    @property
    def has_recorded(self) -> bool:
        return bool(self._recordings)

    def __call__(self, *arrays: Arrays) -> Arrays:
        return self.repeated(1, *arrays)[0]

    def repeated(self, times: int, *arrays: Arrays) -> list[Arrays]:
        """The results of so many calls. Each finds the arguments as the one before has left them."""
        flat: list[np.ndarray] = pytree.tree_leaves(arrays) if self._records else []
        shapes = tuple((array.shape, array.dtype) for array in flat)
        if recording := self._recordings.get(shapes):
            for tensor, array in zip(recording.inputs, flat, strict=True):
                tensor.copy_(pinned(array), non_blocking=True)
            return [recording.replay() for _ in range(times)]

        inputs = to_device(arrays)
        if not self._records or len(self._recordings) == _MOST_GRAPHS:
            return [self._function(*inputs) for _ in range(times)]
        # The graphs take turns, and each result is copied at once, so they can share their memory.
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        result, graph, output = _run_and_record(lambda: self._function(*inputs), pool)
        recording = self._recordings[shapes] = _Recording(graph, pytree.tree_leaves(inputs), output)
        return [result, *(recording.replay() for _ in range(times - 1))]


def _run_and_record(function: Callable[[], Any], pool: Any) -> tuple[Any, torch.cuda.CUDAGraph, Any]:
    """Run a function once, which compiles what recording could not, and then record it as a CUDA graph.

    Returns that run's result, the graph, and the tensors in which the graph leaves its result.
    """
    graph, stream = torch.cuda.CUDAGraph(), _recording_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = function()
    torch.cuda.current_stream().wait_stream(stream)
    # A graph cannot use the memory that this run has left in Torch's cache. Returning that is slow.
    if torch.cuda.mem_get_info()[0] < 2 * (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()):
        torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = function()
        finally:
            graph.capture_end()
    return result, graph, output


@functools.cache
def _recording_stream() -> torch.cuda.Stream:
    """The stream on which graphs are recorded. It is always the same, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
