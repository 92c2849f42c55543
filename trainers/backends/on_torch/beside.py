"""Runs a chain of small kernels beside the large ones that feed it, where alone it would leave most of a card idle."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainers.backends.on_torch.device import torch_device

Item = TypeVar("Item", bound=tuple[Tensor, ...])


def beside(consumer: Callable[[Iterator[Item]], Tensor], items: Iterator[Item]) -> Tensor:
    """`consumer(items)` on a second stream, while the items are computed on the present one.

    The consumer's kernels wait only for the items that it has taken so far, and the backward passes overlap likewise.
    Nothing before or after the call overlaps with them. The two sides must share no weight, and any other tensor that
    the consumer reads must be held until the backward pass has ended.
    """
    device = torch.get_device_module(torch_device())
    first, second = device.current_stream(), _second_stream(device)

    def take() -> Item | None:
        with device.stream(first):
            item = next(items, None)
        second.wait_stream(first)
        for tensor in (own for own in item or () if own.is_cuda):
            tensor.record_stream(second)  # or the first stream could reuse its memory while the second reads it
        return item

    # Autograd does not see the additions to a weight's `total`. It goes back in reverse order, and so ends with this.
    zero = torch.zeros((), device=torch_device(), requires_grad=True).clone()
    if zero.requires_grad:
        zero.register_hook(lambda _: first.wait_stream(second))
    second.wait_stream(first)
    with device.stream(second):
        result = consumer(iter(take, None))
    first.wait_stream(second)
    return result + zero


@functools.cache
def _second_stream(device: Any) -> Any:
    return device.Stream(priority=-1)
