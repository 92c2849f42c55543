"""Downloading all that a config needs, for a job that will run without a network."""

import logging

from registry.schema import TrainConfig
from registry.schema.data import BUILTIN
from robots.errors import Findings
from trainers import assets, chain, console, starting_weights, statistics

log = logging.getLogger(__name__)


def fetch(config: TrainConfig) -> None:
    """One failure does not keep the rest from being fetched."""
    findings, repo_id = Findings(), config.data.repo_id
    with console.transcript():
        with findings.check():
            chain.open_tokenizer(config.model, fetch=True)
            log.info("Tokenizer: %s is here.", config.model.tokenizer)
        if statistics.is_borrowed(config.data):
            with findings.check():
                log.info("Statistics: %s", statistics.borrowed_file(config, fetch=True))
        if repo_id is None:
            log.info("Dataset: none is named. Pass --data.repo-id to fetch one too.")
        for name, revision in ((repo_id, config.data.revision), *((name, None) for name in config.data.extra_repo_ids)):
            if name and not name.startswith(BUILTIN):
                with findings.check():
                    log.info("Dataset: %s", assets.resolve_dataset(name, revision, fetch=True))
        if config.weight_loader.params_path:
            with findings.check():
                log.info("Weights: %s", starting_weights.locate(config.weight_loader, fetch=True))
    findings.raise_if_any()
