"""What a supervised run needs, and the reasons why it could not start."""

from pathlib import Path

import attrs

from registry.schema import Pi0FASTConfig, SupervisedConfig, for_imitation
from registry.schema.model import FITTED
from robots.datasets import Mixture
from robots.fast_codec import FastCodec
from robots.norm_stats import compute
from robots.tokenizers import Tokenizer
from trainers.algorithms import checks
from trainers.algorithms.ingredients import Search
from trainers.algorithms.robot_ingredients import RobotIngredients
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.state import saved_state
from trainers.data import statistics
from trainers.data.batches import batch_shape
from trainers.data.chain import check_transforms, open_tokenizer
from trainers.data.sources.lerobot import open_data, with_layout
from trainers.data.statistics import Statistics
from trainers.inference.simulation.setup import setup_of
from trainers.models import memory, starting_weights
from trainers.models.families import leaves_of
from trainers.models.pi0 import action_tokenizer
from trainers.runs import resuming


@attrs.frozen(kw_only=True)
class SupervisedIngredients(RobotIngredients):
    config: SupervisedConfig
    data: Mixture

    @property
    def datasets(self) -> list[Path]:
        return [dataset.metadata.root for dataset in self.data.datasets]


def data_fingerprint(data: Mixture) -> str:
    """Covers the episodes, their numbers and their tasks. Pictures are too many to read.

    Checkpoints store it, so the way in which it is computed is part of their format.
    """
    return compute.fingerprint(data, sorted(data.tasks))


def gather(search: Search, config: SupervisedConfig, resumed: Checkpoint | None) -> SupervisedIngredients | None:
    findings, fetch = search.findings, search.fetch
    with findings.check():
        check_transforms(config.data)
    validates = bool(config.data.val_fraction or config.algorithm.simulator)
    findings.problems += checks.room(config, memory.checkpoint_bytes(config), validates=validates)
    with findings.check():
        saved_state(resumed, leaves_of(config.model), with_ema=False) if resumed else None

    search.data = data = search.data or search.find(
        "the dataset", lambda: open_data(config, findings, fetch=fetch), config.data.repo_id
    )
    config = for_imitation(with_layout(config, data)) if data else config
    tokenizer = (
        resumed.tokenizer
        if resumed
        else search.find("the tokenizer", lambda: open_tokenizer(config.model, fetch=fetch), config.model.tokenizer)
    )
    findings.problems += checks.robot_and_model(config)
    with findings.check():
        findings.problems += checks.episodes_and_prompts(config, data, tokenizer) if data else ()
    changes, fingerprint = [], data_fingerprint(data) if data else ""
    if resumed and data:
        with findings.check():
            changes = resuming.check_changes(resumed, config, fingerprint)
    findings.problems += checks.host_memory(config, data)
    stats = search.find("the statistics", lambda: _statistics(search, config, resumed), config.data.assets.assets_dir)
    if isinstance(config.model, Pi0FASTConfig):
        tokenizer = _with_action_tokens(search, config, tokenizer, stats, resumed.action_codec if resumed else None)
    setup = setup_of(config)
    can_evaluate = not setup or bool(search.find("the simulator", lambda: setup.instructions(start=fetch)))
    if fetch:
        findings.raise_if_any()  # before the largest download
    weights = None
    if not resumed:
        source = config.weight_loader.params_path
        weights = search.find("the weights", lambda: starting_weights.find(config, fetch=fetch), source)
    if not (data and tokenizer and stats and can_evaluate and (resumed or weights)):
        return None
    shape = batch_shape(config, data, tokenizer)
    recorded = (resumed and resumed.origin and resumed.origin["batch_shape"]["prompt_length"]) or 0
    return SupervisedIngredients(
        config=config,
        resumed=resumed,
        changes=changes,
        data=data,
        tokenizer=tokenizer,
        statistics=stats,
        weights=weights,
        shape=attrs.evolve(shape, prompt_length=max(shape.prompt_length, recorded)),
        fingerprint=fingerprint,
    )


def _with_action_tokens(
    search: Search, config: SupervisedConfig, text: Tokenizer | None, stats: Statistics | None, codec: FastCodec | None
) -> Tokenizer | None:
    """`codec` is that of the run that is resumed."""
    model = config.model
    assert isinstance(model, Pi0FASTConfig)
    if codec is None and model.action_tokenizer != FITTED:
        codec = search.find(
            "the action tokenizer",
            lambda: action_tokenizer.open_codec(model, fetch=search.fetch),
            model.action_tokenizer,
        )
    if not (text and stats and search.data) or search.findings.problems:
        return None
    if codec is None and model.action_tokenizer == FITTED and search.fetch:
        codec = action_tokenizer.fit_codec(config, search.data, stats.values)
    with search.findings.check():
        if codec:
            tokenizer = action_tokenizer.with_codec(text, codec, model)
            action_tokenizer.compare_with_data(tokenizer, config, search.data, stats.values)
            return tokenizer
    return None


def _statistics(search: Search, config: SupervisedConfig, resumed: Checkpoint | None) -> Statistics | None:
    usable = search.data if not search.findings.problems else None
    if resumed:
        return statistics.read_fitting(resumed.stats_file(), config)
    if not statistics.is_borrowed(config.data):
        return statistics.own(config, usable, compute_missing=search.fetch) if usable else None
    if (file := statistics.borrowed_file(config, fetch=search.fetch)) is None:
        return None
    found = statistics.read_fitting(file, config)
    if usable:
        statistics.compare_with_data(found, config, usable)
    return found
