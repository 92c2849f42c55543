"""The kinds that the contracts run on: ours, the example lab's and the manual's."""

import tempfile

import pytest

import registry
from robots.suites import SUITES
from tests.extensions import lab

CONFIGS = ("experiments.py", "flax_twin.py", "docking.py", "rehearsal.py", "schedules.py")

with tempfile.TemporaryDirectory() as folder, lab.inside(lab.write(folder, *CONFIGS)):
    registry.names()
    MODELS, DATA, ALGORITHMS, SCHEDULES = (
        sorted(base.registered)
        for base in (registry.ModelConfig, registry.DataConfig, registry.AlgorithmConfig, registry.Schedule)
    )
    LIGHT_SIMULATORS = [name for name, suite in SUITES.items() if not suite.heavy]


def tiny_with(section, tag, *flags):
    """An entry that has the kind in that section, at its smallest. The lab's models come first, as the quickest."""
    entries = [config for config in map(registry.get, registry.names()) if getattr(config, section).type == tag]
    if not entries:
        pytest.fail(f"No entry has the {section} {tag!r}. Register one, and the contracts will run on it.")
    entry = min(
        entries, key=lambda own: (not own.model.type.startswith("my_lab."), "imitate" not in own.algorithm.needs)
    )
    quick = (f"--backend={entry.model.backends[-1]}", "--exp-name=x", "--no-wandb-enabled", "--num-workers=0")
    return registry.override(registry.tiny(entry), [*quick, *flags])
