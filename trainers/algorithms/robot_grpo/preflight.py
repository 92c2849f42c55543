"""What GRPO on a robot needs, and the reasons why it could not start."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

import registry
from registry.overrides import flag
from registry.schema import OpenVLAOFTConfig, RobotGRPOConfig
from registry.schema.model import WEAK_START
from robots import SLOTS, UserError, norm_stats
from robots.suites import STAND_IN
from robots.tokenizers import Tokenizer
from trainers.algorithms import checks
from trainers.algorithms.ingredients import Search
from trainers.algorithms.robot_grpo import sizes, weak_start
from trainers.algorithms.robot_ingredients import RobotIngredients
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint
from trainers.checkpoint.state import saved_state
from trainers.core import cluster
from trainers.data import chain, statistics
from trainers.data.statistics import Statistics
from trainers.inference.policy import statistics_of
from trainers.inference.simulation.setup import Setup, setup_of
from trainers.models import memory, starting_weights
from trainers.models.families import leaves_of
from trainers.models.openvla import files as openvla_files
from trainers.models.openvla.architecture import Constants
from trainers.models.pi0.inputs import BatchShape, padded_length
from trainers.models.starting_weights import StartingWeights
from trainers.runs import resuming

log = logging.getLogger(__name__)

# A policy that is handed other inputs than it was trained on, or whose outputs are read otherwise, never succeeds.
_HOW_IT_SEES_THE_ROBOT = (
    "model.discrete_state_input",
    "model.action_horizon",
    "data.use_delta_joint_actions",
    "data.adapt_to_pi",
    "data.transforms",
)


@attrs.frozen(kw_only=True)
class RobotGRPOIngredients(RobotIngredients):
    """`constants` and `model_files` are OpenVLA-OFT's."""

    config: RobotGRPOConfig
    setup: Setup
    constants: Constants
    model_files: Mapping[str, bytes]

    @property
    def described_files(self) -> dict[str, bytes]:
        if not isinstance(self.config.model, OpenVLAOFTConfig):
            return super().described_files
        files = {**self.model_files, openvla_files.STATISTICS: self.statistics.content}
        return {f"{MODEL_FILES}/{name}": content for name, content in files.items()}


def gather(search: Search, config: RobotGRPOConfig, resumed: Checkpoint | None) -> RobotGRPOIngredients | None:
    findings, fetch, setup = search.findings, search.fetch, setup_of(config)
    assert setup is not None
    if config.data.robot is None:
        config = attrs.evolve(config, data=attrs.evolve(config.data, robot=setup.suite.robot))
    if setup.suite.name == STAND_IN:
        log.info("A built-in simulator stands in for LIBERO. Pass --algorithm.simulator to play a real suite.")
    findings.problems += [*_settings(config), *checks.robot_and_model(config)]
    with findings.check():
        chain.check_transforms(config.data)
    findings.problems += checks.room(
        config, memory.checkpoint_bytes(config), validates=config.algorithm.eval_episodes > 0
    )
    with findings.check():
        saved_state(resumed, leaves_of(config.model), with_ema=False) if resumed else None
    cameras = SLOTS[: 1 if isinstance(config.model, OpenVLAOFTConfig) else len(setup.suite.robot.cameras)]
    if not cluster.spans_machines(config):
        findings.problems += sizes.host_memory(config, BatchShape(cameras, 0, 0))
    instructions = search.find("the simulator", lambda: setup.instructions(start=fetch))
    if fetch:
        findings.raise_if_any()  # before the largest download

    weights = None
    if not resumed:
        weights = search.find("the weights", lambda: _weights(config, fetch), config.weight_loader.params_path)
        if weights is None:
            return None
    source = weights.checkpoint if weights else resumed
    if source and not resumed:
        findings.problems += _as_it_was_trained(source, config)
    tokenizer = search.find("the tokenizer", lambda: chain.tokenizer_for(source, config.model, fetch=fetch))
    stats = search.find("the statistics", lambda: _statistics(config, source, resumed is not None, fetch))
    if not (instructions and tokenizer and stats):
        return None

    prompts = chain.rewritten(config.data, instructions, np.zeros(len(setup.suite.robot.state)))
    findings.problems += checks.prompts_fit(config, prompts, tokenizer)
    described = source.model_files if source and isinstance(config.model, OpenVLAOFTConfig) else None
    fingerprint = hashlib.sha256(json.dumps(list(instructions)).encode()).hexdigest()[:32]
    return RobotGRPOIngredients(
        config=config,
        resumed=resumed,
        changes=resuming.check_changes(resumed, config, fingerprint) if resumed else [],
        tokenizer=tokenizer,
        statistics=stats,
        weights=weights,
        shape=_shape(config, cameras, source, sorted(prompts), tokenizer),
        fingerprint=fingerprint,
        setup=setup,
        constants=openvla_files.read_constants(described) if described else Constants(),
        model_files=openvla_files.small_files(described) if described else {},
    )


def _settings(config: RobotGRPOConfig) -> Iterator[str]:
    yield from checks.grpo_settings(config)
    model, count = config.model, config.algorithm.actions_per_call
    if count > (horizon := model.action_horizon):
        yield f"The model predicts {horizon} actions, not {count}. Pass --algorithm.actions-per-call {horizon}."
    if isinstance(model, OpenVLAOFTConfig) and not model.temperature:
        yield "At temperature 0 all episodes of a group are the same. Pass --model.temperature 1.6."
    if config.data.statistics == "fresh" and not weak_start.is_wanted(config):
        yield "GRPO reads no dataset, and keeps the statistics of its starting weights. Pass --data.statistics auto."


def _weights(config: RobotGRPOConfig, fetch: bool) -> StartingWeights | None:
    if not weak_start.is_wanted(config):
        return starting_weights.find(config, fetch=fetch)
    if folder := weak_start.find(config):
        return StartingWeights(config, Checkpoint(folder))
    if cluster.spans_machines(config):
        raise UserError(f"{WEAK_START} is trained on one machine. Run {config.name} there first, with this seed.")
    return None


def _as_it_was_trained(checkpoint: Checkpoint, config: RobotGRPOConfig) -> Iterator[str]:
    if checkpoint.origin is None:
        return
    before, now = registry.flatten(registry.from_dict(checkpoint.origin["config"])), registry.flatten(config)
    if before["data.robot"]["name"] != now["data.robot"]["name"]:
        log.warning("%s was trained for the robot %s.", checkpoint.folder, before["data.robot"]["name"])
    if changed := [path for path in _HOW_IT_SEES_THE_ROBOT if before.get(path) != now.get(path)]:
        flags = " ".join(f"{flag(path)}={json.dumps(before.get(path), separators=(',', ':'))}" for path in changed)
        yield f"{checkpoint.folder} was trained to see the robot in another way. Pass {flags}."


def _statistics(config: RobotGRPOConfig, source: Checkpoint | None, is_resumed: bool, fetch: bool) -> Statistics | None:
    """Those of the weights, unless others are named. Random weights have none, and need none."""
    robot, is_openvla = config.data.robot, isinstance(config.model, OpenVLAOFTConfig)
    assert robot is not None
    in_bucket = (config.weight_loader.params_path or "").startswith(("gs://", "s3://"))  # only they were fetched
    if not is_resumed and (config.data.assets.assets_dir or in_bucket) and not is_openvla:
        borrowing = attrs.evolve(config, data=attrs.evolve(config.data, statistics="borrowed"))
        file = statistics.borrowed_file(borrowing, fetch=fetch)
        return statistics.read_fitting(file, borrowing) if file else None
    if source:
        return statistics_of(source, config, fix="--data.assets.assets-dir with a folder of them")
    if is_openvla:
        return openvla_files.neutral_statistics(config.data.assets.asset_id, config.model.action_dim)
    values = {"state": norm_stats.neutral(len(robot.state)), "actions": norm_stats.neutral(len(robot.actions))}
    return Statistics(values, norm_stats.to_bytes(values), Path(norm_stats.FILE_NAME))


def _shape(
    config: RobotGRPOConfig,
    cameras: Sequence[str],
    source: Checkpoint | None,
    prompts: Sequence[str],
    tokenizer: Tokenizer,
) -> BatchShape:
    """Cameras that the starting weights were trained without stay unseen."""
    known = source.origin["batch_shape"]["cameras"] if source and source.origin else cameras
    length = chain.prompt_room(config, prompts, tokenizer)
    return BatchShape(
        tuple(slot for slot in cameras if slot in known), padded_length(length), config.model.action_horizon
    )
