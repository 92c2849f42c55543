"""GRPO on a robot policy: a step plays groups of episodes, and updates towards the better ones of each."""

import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from registry.schema import OpenVLAOFTConfig
from robots.errors import UserError
from trainers.algorithms.robot_grpo import backend as backends
from trainers.algorithms.robot_grpo import sizes
from trainers.algorithms.robot_grpo.explorers import Explorer, FlowExplorer, TokenExplorer
from trainers.algorithms.robot_grpo.preflight import RobotGRPOIngredients
from trainers.algorithms.robot_grpo.rollout import Collector
from trainers.algorithms.robot_grpo.updates import Updater
from trainers.backends.interface import Blueprint
from trainers.backends.placement import Placement
from trainers.checkpoint.state import write_arrays
from trainers.checkpoint.store import Written
from trainers.core.leaves import count
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.evaluation import RunEvaluation
from trainers.models import memory
from trainers.models.openvla.architecture import OpenVLABlueprint
from trainers.models.openvla.model import OpenVLAModel
from trainers.models.pi0.model import Model
from trainers.runs.run import Run
from trainers.runs.tally import Metrics
from trainers.system import watchdog

log = logging.getLogger(__name__)

_PADDED_MICRO_BATCH = 32  # an update's last one is filled up, so larger ones would mostly compute padding


class RobotGRPOTraining:
    def __init__(self, ingredients: RobotGRPOIngredients, placement: Placement) -> None:
        config, shape, team = ingredients.config, ingredients.shape, placement.team
        self._config, self._team, self.devices = config, team, [placement.device]
        if team.size > 1 and (problems := list(sizes.host_memory(config, shape, team.local_size / team.size))):
            raise UserError(*problems)

        usual = _PADDED_MICRO_BATCH if placement.device.is_accelerator else None
        earlier = ingredients.earlier("micro_batch_size")
        fit = memory.fit(config, shape, placement.device, devices=team.size, at_most=usual, earlier=earlier)
        blueprint = _blueprint(ingredients, placement, recompute=fit.recompute)
        self._leaves, self.attachments = blueprint.leaves, ingredients.attachments(fit.micro_batch_size)
        trained = [leaf for leaf in self._leaves if leaf.trained]
        log.info("A step: %s, in %s.", sizes.describe(config), config.algorithm.simulator)
        log.info(
            "%s on %s in %s; %d chunks a micro-batch; activations %s. Training %s.",
            *(config.model.title, placement.describe(), config.model.dtype, fit.micro_batch_size),
            *("recomputed" if fit.recompute else "kept", count(trained)),
        )
        if config.algorithm.reward_noise:
            log.info("Seeded noise of deviation %g is added to the returns.", config.algorithm.reward_noise)

        updates = ingredients.first_step * sizes.sizes(config)["updates_per_step"]
        with watchdog.phase("loading the weights"):
            self.learner = backends.load().learner(
                blueprint, config.optimizer, None, ingredients.starting_state(self._leaves), updates
            )
        log.debug("Holding %d bytes of weights.", self.learner.weight_bytes())

        model, explorer = self._model_and_explorer(ingredients, blueprint)
        policy = Policy(
            model, config, ingredients.statistics.values, ingredients.tokenizer, shape.cameras, shape.prompt_length
        )
        self._arena = Arena(ingredients.setup, team, placement.total)
        self._collector = Collector(
            config=config, arena=self._arena, policy=policy, explorer=explorer, total=placement.total
        )
        self._evaluation = RunEvaluation(self._arena, config, lambda: policy, placement.total)
        self._updater = Updater(
            learner=self.learner,
            trained=trained,
            config=config,
            micro_batch_size=fit.micro_batch_size,
            placement=placement,
        )

    def step(self, step: int) -> Metrics:
        with watchdog.phase("playing the episodes"):
            rollout = self._collector.collect(step)
        return rollout.metrics | self._updater.run(rollout, step)

    def inspect(self, step: int) -> Metrics:
        return {
            "learning_rate": self._config.lr_schedule.learning_rate(step - 1),
            "param_norm": self.learner.norm("params", [leaf for leaf in self._leaves if len(leaf.slice_shape) > 1]),
        }

    def evaluate(self) -> Metrics:
        return self._evaluation.metrics() if self._config.algorithm.eval_episodes else {}

    def take_samples(self) -> list[dict[str, Any]]:
        return []

    def save(self, folder: Path) -> Future[list[Written]]:
        return write_arrays(folder, self.learner, self._leaves, self._config, self._team)

    def finish(self, run: Run) -> None:
        memory.report_peak(self.learner)
        if self._config.algorithm.eval_episodes:
            curves = ("rollout_success_rate", "success_rate", "episode_steps")
            self._evaluation.write_report(run, curves, "success.png", writes=self._team.rank == 0)

    def close(self) -> None:
        self._arena.close()

    def _model_and_explorer(
        self, ingredients: RobotGRPOIngredients, blueprint: Blueprint | OpenVLABlueprint
    ) -> tuple[Model | OpenVLAModel, Explorer]:
        network, shape, settings = self.learner.served, ingredients.shape, self._config.algorithm
        if isinstance(blueprint, OpenVLABlueprint):
            return (model := OpenVLAModel(network, blueprint)), TokenExplorer(model, shape, settings)
        architecture, width = blueprint.architecture, len(ingredients.setup.suite.robot.actions)
        explorer = FlowExplorer(network, architecture, shape, settings, width)
        return Model(network, architecture, shape.action_horizon), explorer


def _blueprint(
    ingredients: RobotGRPOIngredients, placement: Placement, *, recompute: bool
) -> Blueprint | OpenVLABlueprint:
    config = ingredients.config
    if not isinstance(config.model, OpenVLAOFTConfig):
        return Blueprint.from_config(config, recompute=recompute, mesh=placement.mesh)
    return OpenVLABlueprint(
        model=config.model,
        constants=ingredients.constants,
        recompute=recompute,
        deterministic=config.deterministic,
        mesh=placement.mesh,
    )
