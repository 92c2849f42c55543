"""Finds everything that a run needs, and every reason why it could not start, before anything is changed.

The checks run first on what is on this machine, without a framework. If something is not, and they found nothing
wrong, they run again and fetch it.
"""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from registry import code
from registry.schema import TrainConfig, WeightLoader, for_robots
from trainers.algorithms.interface import Ingredients, algorithm_of
from trainers.core.search import Search
from trainers.data.statistics import borrowed_from
from trainers.launch import checks, origins
from trainers.runs import resuming
from trainers.runs.run import Run, as_stored


class Preflight:
    """One pass of the checks. It raises all that it finds as one `UserError`.

    Args:
        data: The config's data, if an earlier pass has opened and checked it.
        damaged: Checkpoints of the run that have failed to load.

    Attributes:
        pending: What could not be checked, because it has yet to be downloaded or computed.
        ingredients: None while anything is pending.
    """

    def __init__(self, config: TrainConfig, *, fetch: bool, data: Any = None, damaged: Sequence[Path] = ()) -> None:
        search = Search(fetch=fetch, data=data)
        findings = search.findings
        code.digests(config)  # now, so that an edit during a long download is not taken for the code that runs
        if config.resume_or_start and (config.exp_name or config.run_dir):
            config = attrs.evolve(config, resume=Run.of(config).exists)
        for check in (checks.placeholders, checks.devices, checks.backend, checks.transforms):
            with findings.check():
                findings.problems += check(config)
        resumed = None
        with findings.check():
            run = Run.of(config)
            findings.problems += checks.writable(config, run)
            run.locked().check_free()
            run.check_may_start(config)
            resumed, damaged = resuming.find_checkpoint(run, config, damaged)

        found: Ingredients | None = None
        config, edits = origins.with_pin_of(resumed, config), []
        with findings.check():
            edits = origins.check_code(resumed, config) if resumed else []
        with findings.check():
            if found := algorithm_of(config).prepare(search, config, resumed):
                origins.check_pin(found)
        findings.raise_if_any()
        self.ingredients = found and attrs.evolve(found, damaged=damaged, changes=[*found.changes, *edits])
        self.data, self.pending = search.data, search.pending


def as_new(config: TrainConfig, *, needs_weights: bool = True) -> TrainConfig:
    """The config in a folder that does not exist, so that preflight takes it for a new run.

    Args:
        needs_weights: If not, the starting weights are neither looked for nor downloaded.
    """
    config = attrs.evolve(config, exp_name=config.exp_name or "unnamed", resume_from=None)
    if not needs_weights:
        data: Any = config.data
        if getattr(data, "statistics", None) == "borrowed" and not data.assets.assets_dir:  # they are the weights'
            source = config.weight_loader.params_path
            is_named = source and not config.weight_loader.entry
            assets = attrs.evolve(data.assets, assets_dir=borrowed_from(for_robots(config)) if is_named else None)
            data = attrs.evolve(data, statistics="auto", assets=assets)
        config = attrs.evolve(config, weight_loader=WeightLoader(allow_random=True), data=data)
    folder = str(Run.of(config).path.with_name(f".{uuid.uuid4().hex}"))
    return attrs.evolve(as_stored(config), run_dir=folder, save_interval=config.num_train_steps, keep_best=False)
