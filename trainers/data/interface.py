"""The interface that a source of data implements, and what a model is told about its data."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from registry.schema import TrainConfig
from robots.datasets import Episodes, Mixture
from robots.errors import Findings
from robots.spec import Robot
from trainers.core.pointers import instance_of
from trainers.core.search import Search

Prompt = str | Sequence[Mapping[str, str]]
"""Text that is templated already, or the turns of a chat."""


@attrs.frozen(kw_only=True)
class Example:
    """One prompt with its answers, as a reward function gets it.

    Attributes:
        answers: The right answers. Any of them counts. Empty if the row's answer is neither text nor a number.
        reward: The built-in reward that suits the row. Empty if none does.
        reward_is_guess: Whether nothing in the row tells the form of its answer.
        row: All fields of the row, as they are in the file.
        place: The row's file and line.
    """

    prompt: Prompt
    answers: tuple[str, ...]
    reward: str
    reward_is_guess: bool = False
    row: Mapping[str, Any]
    place: str


@attrs.frozen
class Examples:
    """The prompts of a run, and the files that they were read from.

    `are_graded` is set by preflight, if the run's reward gives them grades and takes no gold answer for right.
    """

    training: Sequence[Example]
    validation: Sequence[Example]
    files: Sequence[Path]
    are_graded: bool = False

    @property
    def all(self) -> list[Example]:
        """The training examples, and then those for validation."""
        return [*self.training, *self.validation]


class DataSource(abc.ABC):
    """Reads one format of data. The `implementation` of a `data` section points to one, or to its class.

    Attributes:
        chooses_episodes: Whether `open` applies `episodes` and `exclude_episodes` itself, as it must if it is to skip
            broken files. Otherwise they are applied to what it returns.
    """

    chooses_episodes = False

    @abc.abstractmethod
    def open(self, search: Search, config: Any) -> Episodes | Examples | None:
        """Open and check the data of a `TrainConfig`. For a mixture, `config.data` names one recording at a time.

        Problems are raised as a `UserError`, or added to `search.findings` so that more checks can follow. None means
        that the data has yet to be downloaded or made, and that `search.fetch` is off.
        """

    def written_out(self, settings: Any, data: Mixture) -> Any:
        """The `data` section with what was read from the recordings filled in, so that a checkpoint stands alone."""
        return attrs.evolve(settings, robot=data.robot)

    def fetch(self, config: Any, findings: Findings) -> None:  # noqa: B027
        """Download what `open` would download, for `trainbook fetch`."""


def source_of(config: TrainConfig) -> DataSource:
    """The source that the config's `data` section points to."""
    return instance_of(config.data.implementation, DataSource)


Drawn = tuple[list[str], dict[str, np.ndarray]]
"""The prompts of some frames, and their normalised `state` and `actions`."""


@attrs.frozen(kw_only=True)
class DataSpec:
    """What a model is told about the episodes that it will see.

    Attributes:
        robot: The robot, with the names, units and kinds of its joints as the user's transforms give them.
        cameras: The height and width of each camera's pictures, by slot and in the order of a batch's `image`.
            Where no picture has been seen, both are 0.
        prompts: Every prompt that the model will be given in training.
        is_recorded: False if the policy plays its own episodes. It then keeps the inputs of its starting weights.
        draw: Gives about `count` frames, the same each time. None without a recording and its statistics.
    """

    robot: Robot
    cameras: Mapping[str, tuple[int, int]] = attrs.field(hash=False)
    prompts: frozenset[str] = attrs.field(default=frozenset(), repr=False)
    is_recorded: bool = True
    draw: Callable[[int], Drawn] | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def state_width(self) -> int:
        """The number of values in the robot's state."""
        return len(self.robot.state)

    @property
    def action_width(self) -> int:
        """The number of values in one of the robot's actions."""
        return len(self.robot.actions)
