"""Downloading all that a config needs, for a job that will run without a network."""

import logging

from registry.schema import (
    LanguageConfig,
    Pi0FASTConfig,
    RobotConfig,
    Supervised,
    TrainConfig,
    for_language,
    for_robots,
)
from registry.schema.data import BUILTIN
from robots.errors import Findings
from trainers.data import chain, statistics
from trainers.data.sources.prompts import files as examples
from trainers.inference.simulation.setup import setup_of
from trainers.models import starting_weights
from trainers.models.causal_lm import weights
from trainers.models.pi0 import action_tokenizer
from trainers.system import assets, console

log = logging.getLogger(__name__)


def fetch(config: TrainConfig) -> None:
    """One failure does not keep the rest from being fetched."""
    findings = Findings()
    with console.transcript():
        _for_language(for_language(config), findings) if config.trains_language else _for_robots(
            for_robots(config), findings
        )
    findings.raise_if_any()


def _for_language(config: LanguageConfig, findings: Findings) -> None:
    for source in (*config.data.train_files, *config.data.val_files):
        with findings.check():
            log.info(
                "Prompts: %s",
                source if source.startswith(BUILTIN) else examples.locate(source, config.data, fetch=True),
            )
    if config.model.tokenizer_path:
        with findings.check():
            log.info("Tokenizer: %s", assets.resolve(config.model.tokenizer_path, fetch=True, only=weights.SMALL_FILES))
    if config.weight_loader.params_path:
        with findings.check():
            log.info("Weights: %s", weights.locate(config.weight_loader, fetch=True))


def _for_robots(config: RobotConfig, findings: Findings) -> None:
    repo_id = config.data.repo_id
    with findings.check():
        if config.model.tokenizer:
            chain.open_tokenizer(config.model, fetch=True)
            log.info("Tokenizer: %s is here.", config.model.tokenizer)
    if isinstance(config.model, Pi0FASTConfig) and not config.model.action_tokenizer.startswith(BUILTIN):
        with findings.check():
            action_tokenizer.open_codec(config.model, fetch=True)
            log.info("Action tokenizer: %s is here.", config.model.action_tokenizer)
    if statistics.is_borrowed(config.data):
        with findings.check():
            log.info("Statistics: %s", statistics.borrowed_file(config, fetch=True))
    if repo_id is None and isinstance(config.algorithm, Supervised):
        log.info("Dataset: none is named. Pass --data.repo-id to fetch one too.")
    for name, revision in ((repo_id, config.data.revision), *((name, None) for name in config.data.extra_repo_ids)):
        if name and not name.startswith(BUILTIN):
            with findings.check():
                log.info("Dataset: %s", assets.resolve_dataset(name, revision, fetch=True))
    if config.weight_loader.params_path and not config.weight_loader.params_path.startswith(BUILTIN):
        with findings.check():
            log.info("Weights: %s", starting_weights.locate(config.weight_loader, fetch=True))
    if setup := setup_of(config):
        with findings.check():
            setup.instructions(start=True)  # LIBERO fetches its assets as it starts
            log.info("Simulator: %s works.", setup.suite.name)
