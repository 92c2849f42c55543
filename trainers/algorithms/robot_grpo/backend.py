"""What a backend supplies for GRPO on a robot policy, and the arrays that it is given."""

import importlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from registry.schema import AdamW, RobotGRPO
from trainers.backends.interface import AnyBlueprint, Group, Network, Pending, State
from trainers.core.leaves import Source
from trainers.models.openvla.model import ActionLogits, Choices
from trainers.models.pi0.flow import NoisyStep, Steps
from trainers.models.pi0.inputs import Array, Observation

Decisions = NoisyStep | Choices
"""What the policy saw and did, for each of B chunks: all that is needed to score them again."""


class Targets(NamedTuple):
    """For chunks of C actions of D numbers. An action of weight 0 counts in nothing."""

    old_log_prob: Array  # float32 [B, C, D]
    advantage: Array  # float32 [B]
    weight: Array  # float32 [B, C]


SUMS = ("loss", "ratios", "clipped", "ratio", "numbers", "log_prob_drop")
"""What `reinforce` sums. `ratios` and `numbers` are counts, of which the sums that follow each give means."""


class ExploringNetwork(Network, ActionLogits, Protocol):
    def trace(
        self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray, steps: Steps
    ) -> np.ndarray:
        """Every point on the way from `noise` to the actions: float32 [N + 1, B, T, A]."""


class RobotLearner(State, Protocol):
    @property
    def served(self) -> ExploringNetwork: ...

    def reinforce(self, decisions: Decisions, targets: Targets, settings: RobotGRPO) -> Pending:
        """Add the gradient of the weighted loss to the sum over the team, and give `SUMS`."""


class RobotBackend(Protocol):
    def network(self, blueprint: AnyBlueprint, weights: Source) -> ExploringNetwork: ...

    def learner(
        self, blueprint: AnyBlueprint, optimizer: AdamW, ema_decay: None, state: Mapping[Group, Source], step: int
    ) -> RobotLearner: ...


def load() -> RobotBackend:
    return importlib.import_module("trainers.backends.on_torch")
