"""The buffers of a module in training, such as BatchNorm's running statistics."""

from collections.abc import Mapping

from torch import nn

from trainers.backends.on_torch import plain
from trainers.backends.on_torch.holding import Holding, Tensors


class Buffers:
    """Tracks a module's buffers in training. The module works on copies, which count only once a step is applied.

    Args:
        kept: The buffers as of the last applied step. Checkpoints and the served network read these.
    """

    def __init__(self, module: nn.Module, kept: Tensors, holding: Holding) -> None:
        self.kept, self._module, self._holding = kept, module, holding
        self._names: Mapping[str, list[str]] = plain.aliases(module) if kept else {}
        self._copies = {name: tensor.clone() for (name, _), tensor in kept.items()}
        self.restore()

    def commit(self) -> None:
        """Keep the team's mean of what the modules have made of their buffers, in place or by assigning new ones."""
        for (name, _), tensor in self.kept.items():
            tensor.copy_(self._module.get_buffer(name).detach())
        self._holding.average(self.kept.values())
        self.restore()

    def restore(self) -> None:
        """Give the module the kept buffers again. They stay at their addresses, which a CUDA graph needs."""
        for (name, _), tensor in self.kept.items():
            copy = self._copies[name].detach_().copy_(tensor)
            for alias in self._names[name]:
                plain.assign(self._module, alias, copy)
