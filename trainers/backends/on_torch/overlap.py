"""Lets a team exchange a layer's gradient while the backward pass goes on through the layers before it."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Parameters
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.stack import Stage
from trainers.core.leaves import SliceKey


class Overlap:
    """Has a backward pass leave a mark on the device whenever it is done with one of a layer's weights.

    A mark stands for its latest recording, also by a CUDA graph. So no pass needs to know that it is a step's last.
    """

    def __init__(self, runner: Runner, parameters: Parameters) -> None:
        self._device = torch.get_device_module(torch_device())
        self._stream, self._begun = self._device.Stream(priority=-1), new_mark()
        runner.register_forward_pre_hook(lambda *_: self._begun.record())
        keys = {id(parameter): key for key, parameter in parameters.items() if parameter.requires_grad}
        stages = (module for module in runner.modules() if isinstance(module, Stage))
        layers = ([keys[id(own)] for own in stage.parameters() if own.requires_grad] for stage in stages)
        self._layers = [layer for layer in layers if layer][::-1]
        self._marks: dict[SliceKey, Any] = {}
        for key in (key for layer in self._layers for key in layer):
            parameters[key].register_post_accumulate_grad_hook(functools.partial(self._mark, key))

    def when_summed(self, keys: Collection[SliceKey], exchange: Callable[[SliceKey], None]) -> None:
        """Queue `exchange` for each slice, to run as soon as the queued passes have all added to its gradient."""
        passes, waiting = self._device.current_stream(), dict.fromkeys(keys)
        (ended := new_mark()).record()
        with self._device.stream(self._stream):
            self._begun.wait()  # a layer that the last pass skips has older marks
            for layer in self._layers:
                for mark in [self._marks[key] for key in layer if key in self._marks] or [ended]:
                    mark.wait()
                for key in layer:
                    exchange(key)
                    del waiting[key]
            ended.wait()
            for key in waiting:
                exchange(key)
        passes.wait_stream(self._stream)

    def _mark(self, key: SliceKey, _: torch.Tensor) -> None:
        """Autograd calls this for a halved weight too, although that has added to its `total` by itself."""
        self._marks.setdefault(key, new_mark()).record()


def new_mark() -> Any:
    return torch.cuda.Event(external=True) if torch.cuda.is_available() else torch.cpu.Event()
