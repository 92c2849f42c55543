"""What a run is made of besides its config: the user's code, and the weights that it starts from.

Preflight holds a resumed or repeated run to both, and each checkpoint records them.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from registry import code
from registry.diff import Change
from registry.schema import TrainConfig, for_robots
from robots.datasets import Mixture
from robots.errors import UserError
from trainers.algorithms import conventions
from trainers.algorithms.interface import Ingredients, PolicyIngredients
from trainers.checkpoint import lineage
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.manifest import Facts, Link
from trainers.data import probes
from trainers.runs import resuming
from trainers.runs.run import Run
from trainers.system.redaction import redact

log = logging.getLogger(__name__)


def with_pin_of(resumed: Checkpoint | None, config: TrainConfig) -> TrainConfig:
    """The config of a resumed run, with the starting weights that the run has found. A KL term needs them again."""
    earlier, loader = resumed and resumed.config and resumed.config.weight_loader, config.weight_loader
    if not earlier or not earlier.pinned or loader.pinned:
        return config
    return attrs.evolve(config, weight_loader=attrs.evolve(loader, pinned=earlier.pinned))


def changed_code(checkpoint: Checkpoint, config: TrainConfig) -> list[Change]:
    """How the user's code that `config` runs differs from that of a checkpoint."""
    recorded = checkpoint.facts.get("code", {})
    found = [
        Change(path, recorded[path], now)
        for path, now in code.digests(config).items()
        if recorded.get(path, now) != now and not path.startswith(code.TRANSFORM)
    ]
    return found + (probes.changes(checkpoint.origin, for_robots(config)) if config.data.own_transforms else [])


def check_code(resumed: Checkpoint, config: TrainConfig) -> list[Change]:
    """The changes in the user's code since the checkpoint. Unless they are allowed, they are an error."""
    if (found := changed_code(resumed, config)) and not config.allow_changed_code:
        raise UserError(
            f"Your code has changed since the run was trained up to {resumed.folder}:"
            + "".join(f"\n      {resuming.describe(change)}" for change in found)
            + "\n    Restore it, or pass --allow-changed-code. provenance.json has the run's commit and diff."
        )
    return found


def check_pin(ingredients: Ingredients) -> None:
    """Refuse to repeat a run from other weights than it started from."""
    if ingredients.resumed or not (pin := ingredients.config.weight_loader.pin):
        return
    if (now := ingredients.identify()["weights"]).get("sha256") != pin["sha256"]:
        raise UserError(
            f"The run that this config is of started from {pin['path']}, whose weights are gone or have changed. "
            f"{pin['source']} now leads to others, in {now.get('path')}. Restore those, or pass --weight-loader.pinned "
            "None to start from these."
        )


def parent_of(ingredients: Ingredients) -> Path | None:
    """The folder of the weights that a new run starts from, or of another run's checkpoint that it continues."""
    if resumed := ingredients.resumed:
        return None if resumed.folder.parent == Run.of(ingredients.config).path.resolve() else resumed.folder
    if (start := ingredients.model.start) is None:
        return None
    return start.checkpoint.folder if start.checkpoint else start.path


def adopt_parent(ingredients: Ingredients) -> None:
    """Keep the checkpoint that the run starts from, before its own run can remove it, and say how the two differ."""
    if (parent := parent_of(ingredients)) and parent.name.isdecimal() and (run := Run(parent.parent)).exists:
        run.keep(parent.name, Run.of(ingredients.config))
    if isinstance(ingredients, PolicyIngredients):
        name_conventions(ingredients)


def name_conventions(ingredients: PolicyIngredients) -> None:
    """Warn of all that a fine-tune has to unlearn, because its starting weights were trained in other conventions."""
    start = ingredients.model.start
    if ingredients.resumed or not (start and (parent := start.checkpoint) and parent.origin):
        return
    found = [*map(resuming.describe, conventions.differences(parent, for_robots(ingredients.config)))]
    theirs = [file.read_bytes() for file in parent.stats_files().values()]
    if theirs and ingredients.statistics.content not in theirs:
        found.append("the statistics, which --data.statistics borrowed would keep")
    if found:
        log.warning("This run differs from %s, which it starts from, in %s.", parent.folder, "; ".join(found))


def pinned(ingredients: Ingredients, weights: Mapping[str, Any]) -> TrainConfig:
    """The config of a new run, with what its `params_path` has led to. `weights` are those of `identify`."""
    config, loader = ingredients.config, ingredients.config.weight_loader
    if ingredients.resumed or not loader.params_path or (parent := parent_of(ingredients)) is None:
        return config
    pin = {"source": loader.params_path, "revision": loader.revision, "path": str(parent)}
    pin |= {"step": weights.get("step"), "sha256": weights["sha256"]}
    return attrs.evolve(config, weight_loader=attrs.evolve(loader, pinned=pin))


def records(ingredients: Ingredients, launch: Mapping[str, Any]) -> Facts:
    """What each checkpoint of this launch records of its origins."""
    config, facts = ingredients.config, Facts(lineage=_lineage(ingredients, launch))
    if launch["code"]:
        facts["code"] = launch["code"]
    if config.data.own_transforms:
        data = getattr(ingredients, "data", None)
        facts["transform_probes"] = probes.take(for_robots(config), data if isinstance(data, Mixture) else None)
    return facts


def _lineage(ingredients: Ingredients, launch: Mapping[str, Any]) -> list[Link]:
    """A resume adds a link only if its data or its commit is another."""
    config, git, path = ingredients.config, launch["git"] or {}, Run.of(ingredients.config).path
    own = Link(
        run=f"{config.name}/{config.exp_name or path.name}",
        datasets=launch["datasets"] or list(config.algorithm.simulator_names),
        data_fingerprint=ingredients.fingerprint,
        commit=git.get("commit"),
        has_uncommitted_changes=bool(git.get("diff")),
    )
    if ingredients.resumed:
        *earlier, last = lineage.of(ingredients.resumed.folder)
        return [*earlier, own] if last == own | {"step": ingredients.first_step} else [*earlier, last, own]
    if (parent := parent_of(ingredients)) is None:
        return [own]
    *earlier, last = lineage.of(parent) or [Link(source=redact(config.weight_loader.params_path or ""))]
    return [*earlier, last | {"sha256": launch["weights"]["sha256"]}, own]
