"""The pi0 family in Torch."""

from torch import nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.holding import Parameters
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.on_torch.pi0 import Pi0
from trainers.models.pi0.on_torch.pi0_fast import Pi0Fast


def build(parameters: Parameters, blueprint: Blueprint[Architecture]) -> nn.Module:
    return (Pi0 if blueprint.architecture.expert else Pi0Fast)(parameters, blueprint)
