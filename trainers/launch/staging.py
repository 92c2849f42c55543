"""Downloading all that a config needs, for a job that will run without a network."""

from registry.schema import TrainConfig
from robots.errors import Findings
from trainers.algorithms.interface import algorithm_of
from trainers.data.interface import source_of
from trainers.models.interface import family_of
from trainers.system import console


def fetch(config: TrainConfig) -> None:
    """Download the config's data, model and whatever its algorithm needs. One failure does not stop the rest."""
    findings = Findings()
    with console.transcript():
        for part in (source_of(config), family_of(config.model), algorithm_of(config)):
            part.fetch(config, findings)
    findings.raise_if_any()
