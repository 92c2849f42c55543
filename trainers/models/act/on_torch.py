"""ACT on Torch. Autocast chooses the types."""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.core.batch import Batch
from trainers.models.act.network import EPSILON, Architecture, Network


class Module(nn.Module):
    """Holds a parameter under the dotted name of each leaf."""

    replayable = ("loss",)

    def __init__(self, blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        self._architecture = blueprint.architecture
        for leaf in blueprint.leaves:
            *path, last = leaf.name.split(".")
            owner: nn.Module = self
            for name in path:
                if not hasattr(owner, name):
                    owner.add_module(name, nn.Module())
                owner = owner.get_submodule(name)
            owner.register_parameter(last, nn.Parameter(torch.empty(0)))  # the backend puts the weight here
        for name, array in blueprint.architecture.constants().items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        return self._network().loss(batch)

    def predict(self, batch: Batch) -> Tensor:
        return self._network().predict(batch)

    def _network(self) -> Network:
        arrays = dict([*self.named_parameters(), *self.named_buffers()])
        return _OnTorch(self._architecture, arrays, self._architecture.model.dropout * self.training)


class _OnTorch(Network):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, exact: bool) -> Tensor:
        with torch.autocast(x.device.type, enabled=False) if exact else contextlib.nullcontext():
            return F.linear(x, weight, bias)

    def convolution(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        kernel = kernel.contiguous(memory_format=torch.channels_last)
        return F.conv2d(x.movedim(3, 1), kernel, bias, stride, kernel.shape[2] // 2).movedim(1, 3)

    def max_pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x.movedim(3, 1), 3, 2, 1).movedim(1, 3)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, seen, self.dropout)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x.float(), weight.shape, weight, bias, EPSILON)

    def dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def full(self, shape: tuple[int, ...], value: float) -> Tensor:
        return torch.full(shape, value, device=self.arrays["pixel_mean"].device)
