"""Trying out a user's Torch module."""

import torch
from torch import Tensor, nn

from robots.errors import UserError, abridged
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch import plain
from trainers.backends.on_torch.device import precision_for, to_device, torch_device
from trainers.core.batch import Batch
from trainers.models.module.contract import Trial, WatchedBatch, check_buffers

MODULE, MODULE_NAME = nn.Module, "torch.nn.Module"

aliases = plain.aliases


def trial(module: nn.Module, blueprint: Blueprint, method: str, batch: Batch, *, training: bool) -> Trial:
    module.to(torch_device()).train(training)
    before, watched = {name: buffer.clone() for name, buffer in module.named_buffers()}, WatchedBatch(to_device(batch))
    with torch.set_grad_enabled(training), plain.seeded(blueprint), precision_for(blueprint):
        with plain.mixed_precision(blueprint):
            result = getattr(module, method)(watched)
        if training and isinstance(result, Tensor):
            if not result.requires_grad:
                raise UserError(
                    f"{type(module).__name__}.{method} has no gradient. Leave out torch.no_grad and detach."
                )
            result.sum().backward()  # some layers have no deterministic one, and changes in place can break it
    check_buffers(module, before, after := dict(module.named_buffers()))
    changed = {name for name, buffer in after.items() if not torch.equal(before[name], buffer)}
    if unsaved := sorted(changed - module.state_dict().keys()):
        raise UserError(
            f"{type(module).__name__}.{method} changes the buffer {abridged(unsaved)}, which checkpoints would not "
            "hold. Register it without persistent=False."
        )
    return Trial(tuple(result.shape) if isinstance(result, Tensor) else None, bool(changed), watched.keys_read)
