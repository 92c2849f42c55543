"""The lab's policy. It is plain Torch, and knows nothing of trainbook."""

import torch
from torch import nn


class KeypointPolicy(nn.Module):
    def __init__(self, config, data):
        super().__init__()
        self.chunk = (config.action_horizon, data.action_width)
        self.eyes = nn.ModuleDict({slot: Keypoints(config.keypoints) for slot in data.cameras})
        self.head = nn.Sequential(
            nn.Linear(2 * config.keypoints * len(data.cameras) + data.state_width, config.width),
            nn.GELU(),
            nn.Linear(config.width, config.action_horizon * data.action_width),
        )

    def predict(self, batch):
        points = [eye(batch["image"][slot]) for slot, eye in self.eyes.items()]
        return self.head(torch.cat([*points, batch["state"]], dim=1)).unflatten(1, self.chunk)

    def loss(self, batch):
        return (self.predict(batch) - batch["actions"]).square() * batch["action_mask"]


class Keypoints(nn.Module):
    """A spatial softmax: for each channel of a convolution, where in the picture it is strongest."""

    def __init__(self, count):
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(3, count, 4, stride=2), nn.BatchNorm2d(count))

    def forward(self, pictures):
        maps = self.maps(pictures.permute(0, 3, 1, 2) / 255)
        places = torch.cartesian_prod(*(torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:]))
        return (maps.flatten(2).softmax(dim=2) @ places).flatten(1)
