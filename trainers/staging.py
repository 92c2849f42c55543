"""Downloading all that a config needs, for a job that will run without a network."""

import logging

from registry.schema import TrainConfig
from registry.schema.data import BUILTIN
from robots.errors import Findings
from trainers import assets, console, data, statistics

log = logging.getLogger(__name__)


def fetch(config: TrainConfig) -> None:
    """One failure does not keep the rest from being fetched."""
    findings, repo_id = Findings(), config.data.repo_id
    with console.transcript():
        with findings.check():
            data.open_tokenizer(config.model, fetch=True)
            log.info("Tokenizer: %s is here.", config.model.tokenizer)
        if config.data.assets.assets_dir:
            with findings.check():
                log.info("Statistics: %s", statistics.borrowed_file(config.data, fetch=True))
        if repo_id is None:
            log.info("Dataset: none is named. Pass --data.repo-id to fetch one too.")
        elif not repo_id.startswith(BUILTIN):
            with findings.check():
                log.info("Dataset: %s", assets.resolve_dataset(repo_id, config.data.revision, fetch=True))
        if config.weight_loader.params_path:
            with findings.check():
                log.info("Weights: %s", assets.resolve(config.weight_loader.params_path, fetch=True))
    findings.raise_if_any()
