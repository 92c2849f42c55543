"""A model with its weights on the device, for evaluation and serving."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robots.transforms.images import Resampler
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch import plain
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.device import from_numpy, precision_for, to_device, to_numpy, torch_device
from trainers.backends.on_torch.fp8 import keep_rounded
from trainers.backends.on_torch.holding import Tensors, as_parameters
from trainers.backends.on_torch.replay import Replayed
from trainers.backends.on_torch.resampling import resample
from trainers.backends.on_torch.runner import Runner
from trainers.core.batch import Arrays, map_arrays
from trainers.core.leaves import Leaf, Source
from trainers.system import watchdog
from trainers.system.threads import map_ahead


def load_tensors(
    blueprint: Blueprint,
    leaves: Iterable[Leaf],
    source: Source,
    part: Callable[[Leaf, Tensor], Tensor] = lambda _, whole: whole,
) -> Tensors:
    """Load the leaves' slices onto the device. Only the `part` of each slice gets there."""
    leaves = list(leaves)
    stacked = any(leaf.num_layers for leaf in leaves)  # a source reads ahead within a leaf, but not across leaves
    slices = map(source, leaves) if stacked else map_ahead(lambda leaf: list(source(leaf)), leaves)
    return {
        (leaf.name, layer): part(leaf, from_numpy(piece))
        .contiguous()
        .to(torch_device(), getattr(torch, leaf.held_type(blueprint.dtype)), copy=True)
        for leaf, pieces in watchdog.paced(zip(leaves, slices, strict=True))
        for layer, piece in zip(leaf.layers, pieces, strict=True)
    }


class TorchNetwork:
    """Runs a module's methods without gradients.

    Args:
        ready: Gives a context in which the module has the weights to serve.
        records: Whether the methods that the module lists as `replayable` run as CUDA graphs.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        runner: Runner,
        ready: Callable[[], AbstractContextManager] = nullcontext,
        *,
        records: bool = False,
    ) -> None:
        self._blueprint, self._runner, self._ready = blueprint, runner, ready
        self._replayable = getattr(runner.module, "replayable", ()) if records else ()
        self._recorded: dict[Hashable, Replayed] = {}
        self.resampler: Resampler | None = resample if torch.cuda.is_available() else None

    def call(self, method: str, *rows: Arrays, seed: int = 0, **shared: Any) -> np.ndarray:
        arrays = {name: value for name, value in shared.items() if isinstance(value, np.ndarray)}
        blueprint, constants = self._blueprint, {name: value for name, value in shared.items() if name not in arrays}
        with (
            torch.no_grad(),
            precision_for(blueprint),
            self._ready(),
            plain.seeded(blueprint, seed),
            plain.mixed_precision(blueprint),
        ):
            run = functools.partial(_run, self._runner, method, constants)
            if method not in self._replayable:
                return map_arrays(to_numpy, run(*to_device((rows, arrays))))
            recorded = self._recorded.setdefault((method, *constants.items()), Replayed(run, records=True))
            return to_numpy(recorded(rows, arrays))


def _run(
    runner: Runner, method: str, constants: Mapping[str, Any], rows: Sequence[Arrays], arrays: Mapping[str, Tensor]
) -> Tensor:
    return runner(lambda module: getattr(module, method)(*rows, **arrays, **constants))


def frozen_network(blueprint: Blueprint, weights: Tensors, **options: Any) -> TorchNetwork:
    """A network that works on the given tensors, and does not copy them. The `options` are `TorchNetwork`'s."""
    runner = Runner(as_parameters(weights, blueprint, trained=False), blueprint)
    if blueprint.options.served:  # a learner's tensors change
        keep_rounded(runner, blueprint.compile_mode, backward=False)
    return TorchNetwork(blueprint, runner.eval(), **options)


def load_network(blueprint: Blueprint, weights: Source) -> TorchNetwork:
    tensors = load_tensors(blueprint, blueprint.leaves, weights)
    for leaf in blueprint.leaves:
        if axis := leaf.input_axis:  # a product wants that axis first in memory, and would copy the weight at each use
            for key in leaf.keys:
                tensors[key] = tensors[key].movedim(axis, 0).contiguous().movedim(0, axis)
    return frozen_network(blueprint, tensors, records=can_compile(blueprint.compile_mode))
