"""A user's Torch module with all that makes a module hard to save, resume and shard."""

import torch
from torch import nn

import registry


class Stateful(nn.Module):
    def __init__(self, config, data):
        super().__init__()
        self.chunk, width = (config.action_horizon, data.action_width), config.width
        self.first = nn.Linear(3 * len(data.cameras) + data.state_width, width)
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(config.dropout)
        self.once, self.again = nn.Linear(width, width), nn.Linear(width, width)
        self.again.weight = self.once.weight
        self.head = nn.Linear(width, config.action_horizon * data.action_width)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.fixed = nn.Parameter(torch.randn(width) / 10, requires_grad=False)
        self.register_buffer("passes", torch.zeros((), dtype=torch.int32))
        self.register_buffer("signs", torch.ones(width), persistent=False)

    def predict(self, batch):
        colours = [(picture / 255).mean(dim=(1, 2)) for picture in batch["image"].values()]
        hidden = self.dropout(self.norm(self.first(torch.cat([*colours, batch["state"]], dim=1))))
        hidden = hidden + self.again(self.once(hidden).tanh()) + self.fixed * self.signs
        return (self.gain * self.head(hidden)).unflatten(1, self.chunk)

    def loss(self, batch):
        if self.training:
            self.passes = self.passes + 1
        return (self.predict(batch) - batch["actions"]).square()


@registry.kind("my_lab.stateful")
class StatefulConfig(registry.ModuleConfig):
    on_torch = Stateful
    width: int = 16
    dropout: float = 0.1


cups = registry.LeRobotData(repo_id="./recordings/stack_cups")
model = StatefulConfig(action_horizon=20)
registry.register(registry.TrainConfig(name="stateful", backend="torch", model=model, data=cups))
