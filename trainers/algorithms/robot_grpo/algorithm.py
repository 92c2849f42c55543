"""GRPO on a robot policy: what its run needs, and the reasons why it could not start."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from registry.overrides import as_flags
from registry.schema import RobotGRPOConfig, TrainConfig, WeightLoader
from registry.schema.weights import WEAK_START
from robots.errors import Findings, UserError
from robots.spec import in_slot_order
from robots.suites import SUITES
from trainers.algorithms import checks, conventions
from trainers.algorithms.evaluation import evaluation_metrics
from trainers.algorithms.interface import Algorithm, Description
from trainers.algorithms.robot_grpo import sizes, weak_start
from trainers.algorithms.robot_grpo.ingredients import RobotGRPOIngredients
from trainers.algorithms.robot_grpo.training import RobotGRPOTraining
from trainers.algorithms.training import LEARNER_METRICS
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.core import cluster
from trainers.core.search import Search
from trainers.data.chain import rewritten, seen_robot
from trainers.data.interface import DataSpec
from trainers.inference.simulation.setup import Setup, setup_of
from trainers.models.interface import ExploringSpec, PolicySpec, family_of
from trainers.runs import resuming

log = logging.getLogger(__name__)

_METRICS = (
    *LEARNER_METRICS,
    *("reward", "rollout_success_rate", "episode_steps", "flat_group_share", "lost_episodes", "simulator_restarts"),
    *("unusable_rollout_answers", "trained_chunks", "approx_kl", "clip_fraction", "ratio", "*_seconds"),
)


class SimulatedGRPO(Algorithm):
    """Trains a robot policy towards the better episodes of each group that it plays."""

    def prepare(
        self, search: Search, config: RobotGRPOConfig, resumed: Checkpoint | None
    ) -> RobotGRPOIngredients | None:
        findings, settings = search.findings, config.algorithm
        findings.problems += _settings(config)
        setup = setup_of(config, settle_steps=settings.settle_steps, settle_gripper=settings.settle_gripper)
        config = attrs.evolve(config, data=attrs.evolve(config.data, robot=config.data.robot or setup.suite.robot))
        if any(suite.stand_in == setup.suite.name for suite in SUITES.values()):
            log.info(
                "A light simulator stands in for the entry's own. Pass --algorithm.simulator to play a real suite."
            )
        findings.problems += checks.simulator_fits(setup, config.data.robot)
        instructions = search.find("the simulator", lambda: setup.instructions(start=search.fetch))

        def host_memory(model: PolicySpec) -> Iterable[str]:
            return () if cluster.spans_machines(config) else sizes.host_memory(config, model, setup)

        if (with_weights := config if resumed else _with_weak_start(search, config)) is None:
            return None
        seen = _seen_in(setup, config, instructions or ())
        model: ExploringSpec | None = checks.prepare_model(
            search, with_weights, seen, resumed, validates=settings.eval_episodes > 0, check=host_memory
        )
        if model is None:
            return None
        if model.start and model.start.checkpoint:
            findings.problems += _as_it_was_trained(model.start.checkpoint, config)
        stats = search.find(
            "the statistics",
            lambda: model.statistics_in(resumed) if resumed else model.starting_statistics(fetch=search.fetch),
        )
        if not (instructions and stats):
            return None
        fingerprint = hashlib.sha256(json.dumps(list(instructions)).encode()).hexdigest()[:32]
        if not weak_start.is_wanted(config):  # the run reads no recording, so its config names none
            config = attrs.evolve(config, data=attrs.evolve(config.data, repo_id=None, extra_repo_ids=()))
        return RobotGRPOIngredients(
            config=config,
            model=model,
            resumed=resumed,
            fingerprint=fingerprint,
            changes=resuming.check_changes(resumed, config, fingerprint) if resumed else [],
            statistics=stats,
            setup=setup,
        )

    def start(self, ingredients: RobotGRPOIngredients, placement: Placement) -> RobotGRPOTraining:
        return RobotGRPOTraining(ingredients, placement)

    def misfits(self, config: RobotGRPOConfig, devices: int) -> Iterator[str]:
        if (slots := config.algorithm.parallel_episodes) < devices:
            yield f"There are {slots} simulators for {devices} workers. Raise --algorithm.parallel-episodes."

    def prerequisites(self, config: RobotGRPOConfig) -> list[TrainConfig]:
        is_missing = weak_start.is_wanted(config) and not weak_start.find(config)
        return [weak_start.imitation_for(config)] if is_missing else []

    def metrics(self, config: RobotGRPOConfig) -> list[str]:
        return [*_METRICS, *(evaluation_metrics(config.algorithm.simulator) if config.algorithm.eval_episodes else ())]

    def describe(self, config: RobotGRPOConfig) -> Description:
        values, lines = sizes.sizes(config), {"a step": sizes.describe(config)}
        if outline := family_of(config.model).outline(config):
            values["rollout_bytes"] = most = sizes.rollout_bytes(config, outline)
            lines["a rollout"] = f"at most {most / 1e9:.3g} GB of host memory"
        return Description(values, lines)

    def fetch(self, config: RobotGRPOConfig, findings: Findings) -> None:
        checks.fetch_for_policy(config, findings)


def _settings(config: RobotGRPOConfig) -> Iterator[str]:
    yield from checks.no_moving_average(config)
    if (count := config.algorithm.actions_per_call) > (horizon := config.model.action_horizon):
        yield f"The model predicts {horizon} actions, not {count}. Pass --algorithm.actions-per-call {horizon}."
    if config.data.statistics == "fresh" and not weak_start.is_wanted(config):
        yield "GRPO reads no dataset, and keeps the statistics of its starting weights. Pass --data.statistics auto."


def _with_weak_start(search: Search, config: RobotGRPOConfig) -> RobotGRPOConfig | None:
    """The config with the path of its weak start, if it wants one. None while that has yet to be trained."""
    if not weak_start.is_wanted(config):
        return config
    if folder := weak_start.find(config):
        return attrs.evolve(config, weight_loader=WeightLoader(params_path=str(folder)))
    if cluster.spans_machines(config):
        raise UserError(f"{WEAK_START} is trained on one machine. Run {config.name} there first, with this seed.")
    search.pending.append("the weights")
    return None


def _seen_in(setup: Setup, config: RobotGRPOConfig, instructions: Sequence[str]) -> DataSpec:
    robot, known = setup.suite.robot, config.model.camera_slots
    slots = in_slot_order(
        camera.slot for camera in robot.cameras if camera.slot and (known is None or camera.slot in known)
    )
    prompts = frozenset(rewritten(config.data, instructions, np.zeros(len(robot.state))))
    return DataSpec(
        robot=seen_robot(config.data), cameras=dict.fromkeys(slots, (0, 0)), prompts=prompts, is_recorded=False
    )


def _as_it_was_trained(checkpoint: Checkpoint, config: RobotGRPOConfig) -> Iterator[str]:
    found = [change for change in conventions.differences(checkpoint, config) if change.path != "data.robot"]
    if values := {change.path: change.old for change in found if not conventions.is_code(change)}:
        yield f"{checkpoint.folder} was trained to see the robot in another way. Pass {as_flags(values)}."
    if (edited := [change.path for change in found if conventions.is_code(change)]) and not config.allow_changed_code:
        yield (
            f"Your code has changed since {checkpoint.folder} was trained: {', '.join(edited)}. Restore it, or pass "
            "--allow-changed-code."
        )
