"""GRPO on a robot policy: a step plays groups of episodes, and updates towards the better ones of each."""

import contextlib
import functools
import logging

from robots.errors import UserError
from trainers.algorithms.evaluation import RunEvaluation
from trainers.algorithms.robot_grpo import sizes
from trainers.algorithms.robot_grpo.ingredients import RobotGRPOIngredients
from trainers.algorithms.robot_grpo.rollout import Collector
from trainers.algorithms.robot_grpo.updates import Updater
from trainers.algorithms.training import LearnerTraining
from trainers.backends.placement import Placement
from trainers.core.batch import Metrics
from trainers.core.leaves import count
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.models import memory
from trainers.runs.run import Run
from trainers.system import watchdog

log = logging.getLogger(__name__)

_PADDED_MICRO_BATCH = 32  # an update's last one is filled up, so larger ones would mostly compute padding


class RobotGRPOTraining(LearnerTraining):
    """GRPO on a robot policy in progress. Rollouts and evaluations share its simulators."""

    def __init__(self, ingredients: RobotGRPOIngredients, placement: Placement, idle_steps: int = 0) -> None:
        config, model, setup, team = ingredients.config, ingredients.model, ingredients.setup, placement.team
        settings = config.algorithm
        if team.size > 1 and (problems := list(sizes.host_memory(config, model, setup, team.local_size / team.size))):
            raise UserError(*problems)
        usual = _PADDED_MICRO_BATCH if placement.device.is_accelerator else None
        earlier = ingredients.earlier.get("micro_batch_size")
        fit = memory.fit(model, placement.device, devices=team.size, at_most=usual, earlier=earlier)
        super().__init__(ingredients, placement, {"micro_batch_size": fit.micro_batch_size})
        log.info("A step: %s, in %s.", sizes.describe(config), settings.simulator)
        log.info(
            "%s on %s in %s; %d chunks a micro-batch; activations %s. Training %s.",
            *(config.model.title, placement.describe(), config.model.dtype, fit.micro_batch_size),
            *("recomputed" if fit.recompute else "kept", count([leaf for leaf in model.leaves if leaf.trained])),
        )
        if settings.reward_noise:
            log.info("Seeded noise of deviation %g is added to the returns.", settings.reward_noise)

        updates = sizes.sizes(config)["updates_per_step"]
        self.load(recompute=fit.recompute, mirrored=fit.mirrored, updates_per_step=updates, idle_steps=idle_steps)
        network = self.learner.served  # without a moving average it has the live weights, and so stays valid
        policy = Policy.of(model, network, ingredients.statistics.values)
        explorer = functools.partial(model.explore, network, settings=settings)
        arena = self.resources.enter_context(contextlib.closing(Arena(setup, team, placement.total)))
        self._collector = Collector(config=config, arena=arena, policy=policy, explorer=explorer, total=placement.total)
        self._evaluation = RunEvaluation(arena, config, lambda: policy, placement.total, settings.actions_per_call)
        self._updater = Updater(training=self, micro_batch_size=fit.micro_batch_size)

    def step(self, step: int) -> Metrics:
        with watchdog.phase("playing the episodes"):
            rollout = self._collector.collect(step)
        return rollout.metrics | self._updater.run(rollout, step)

    def evaluate(self) -> Metrics:
        return self._evaluation.metrics() if self.config.algorithm.eval_episodes else {}

    def finish(self, run: Run) -> None:
        super().finish(run)
        if self.config.algorithm.eval_episodes:
            curves = ("rollout_success_rate", "success_rate", "episode_steps")
            self._evaluation.write_report(run, curves, "success.png", writes=self.placement.team.rank == 0)
