"""Transforms from a dataset's row or a robot's request to the model's input, and back to the robot's actions."""

from robots.transforms.actions import DeltaActions, Pad, PiConvention, action_space
from robots.transforms.chain import Chain, Sample, Transform
from robots.transforms.custom import Custom, get, register
from robots.transforms.fast import EveryCamera, TokenizeActions, TokenizeFastPrompt
from robots.transforms.images import FitCameras, Resize
from robots.transforms.normalize import Normalize
from robots.transforms.openvla import OnlyBaseCamera, SwitchGrippers, TokenizeQuestion
from robots.transforms.poses import RelativePoses
from robots.transforms.prompt import DefaultPrompt, TokenizePrompt
from robots.transforms.request import ReadRequest

__all__ = [
    "Chain",
    "Custom",
    "DefaultPrompt",
    "DeltaActions",
    "EveryCamera",
    "FitCameras",
    "Normalize",
    "OnlyBaseCamera",
    "Pad",
    "PiConvention",
    "ReadRequest",
    "RelativePoses",
    "Resize",
    "Sample",
    "SwitchGrippers",
    "TokenizeActions",
    "TokenizeFastPrompt",
    "TokenizePrompt",
    "TokenizeQuestion",
    "Transform",
    "action_space",
    "get",
    "register",
]
