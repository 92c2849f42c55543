"""The transforms that only OpenVLA-OFT has."""

import attrs
import numpy as np
from PIL import Image

from robots.spec import SLOTS, Robot
from robots.transforms.chain import Sample, Transform
from robots.transforms.prompt import TokenizePrompt


@attrs.frozen
class OnlyBaseCamera(Transform):
    """Keeps only the base camera, and stretches its picture to a square where pi0's are padded."""

    size: int

    def forward(self, sample: Sample) -> Sample:
        picture = Image.fromarray(sample["image"][SLOTS[0]]).resize((self.size, self.size), Image.Resampling.BICUBIC)
        return {**sample, "image": {SLOTS[0]: np.asarray(picture)}, "image_mask": {SLOTS[0]: np.True_}}


@attrs.frozen
class TokenizeQuestion(TokenizePrompt):
    """Tokenises the prompt as the question that OpenVLA-OFT was trained on."""

    with_state: bool = False

    def encode(self, prompt: str, state: np.ndarray) -> list[int]:
        return self.tokenizer.encode(f"In: What action should the robot take to {prompt.lower()}?\nOut: ", bos=True)


@attrs.frozen
class SwitchGrippers(Transform):
    """Converts gripper commands.

    The model's gripper runs from 0 (closed) to 1 (open). The simulator's closes at 1 and opens at -1.
    """

    robot: Robot

    def inverse(self, sample: Sample) -> Sample:
        actions, grippers = sample["actions"], [joint.kind == "gripper" for joint in self.robot.actions]
        return {**sample, "actions": np.where(grippers, -np.sign(2 * actions - 1), actions)}
