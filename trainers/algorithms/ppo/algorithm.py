"""PPO on a robot policy: its checks, and its step."""

from typing import Any, cast

import attrs
import numpy as np

from registry.schema import PPO
from trainers.algorithms.ppo.critic import METRICS, Critic
from trainers.algorithms.robot_grpo.algorithm import SimulatedGRPO
from trainers.algorithms.robot_grpo.ingredients import RobotGRPOIngredients
from trainers.algorithms.robot_grpo.training import RobotGRPOTraining
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import Metrics
from trainers.core.search import Search
from trainers.system import watchdog


class SimulatedPPO(SimulatedGRPO):
    """Trains a robot policy towards the chunks that did better than its value head expected."""

    def prepare(self, search: Search, config: Any, resumed: Checkpoint | None) -> RobotGRPOIngredients | None:
        ingredients = super().prepare(search, config, resumed)
        if ingredients and ingredients.model.feature_width is None:
            search.findings.add(
                f"{config.model.title} gives no features to a critic. Pass --algorithm.type robot_grpo."
            )
        return ingredients

    def start(self, ingredients: RobotGRPOIngredients, placement: Placement) -> "PPOTraining":
        return PPOTraining(ingredients, placement)

    def metrics(self, config: Any) -> list[str]:
        return [*(name for name in super().metrics(config) if name != "flat_group_share"), *METRICS]


class PPOTraining(RobotGRPOTraining):
    """PPO on a robot policy in progress. The value head is a second learner."""

    def __init__(self, ingredients: RobotGRPOIngredients, placement: Placement) -> None:
        settings = cast(PPO, ingredients.config.algorithm)
        super().__init__(ingredients, placement, idle_steps=settings.critic_warmup_steps)
        self._collector = attrs.evolve(self._collector, credit=lambda returns, _: 1.0 * np.isfinite(returns))
        self._critic = Critic(self, ingredients.model.feature_width or 0)

    def step(self, step: int) -> Metrics:
        with watchdog.phase("playing the episodes"):
            rollout = self._critic.judge(self._collector.collect(step))
        metrics = {name: value for name, value in rollout.metrics.items() if name != "flat_group_share"}
        metrics |= self._critic.learn(rollout, self._updater.shares(rollout, step), step)
        return (
            metrics if step < self.config.algorithm.critic_warmup_steps else metrics | self._updater.run(rollout, step)
        )
