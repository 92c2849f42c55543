"""The checks of preflight that several algorithms make."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from registry.schema import TrainConfig
from robots.errors import Findings
from robots.files import nearest_existing
from robots.spec import Robot
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.state import saved_state
from trainers.core.search import Search
from trainers.data import statistics
from trainers.data.interface import DataSpec
from trainers.inference.simulation.setup import Setup, setup_of
from trainers.models import memory
from trainers.models.interface import ModelSpec, family_of
from trainers.runs.run import Run, folder_flag

log = logging.getLogger(__name__)

_DOWNLOAD_SECONDS = 3600.0  # for a simulator's first start, in which it may fetch its assets


def prepare_model(
    search: Search,
    config: TrainConfig,
    data: DataSpec | None,
    resumed: Checkpoint | None,
    *,
    validates: bool,
    check: Callable[[Any], Iterable[str]] = lambda model: (),
) -> Any:
    """The spec of the config's model, or None while something is missing.

    As soon as its sizes are known, and so before its download if the config tells them, it is checked against the disk,
    against the checkpoint that is resumed, and by `check`.

    Args:
        validates: Whether the run has a validation metric, and so keeps its best checkpoint too.
    """

    def check_sizes(model: ModelSpec) -> None:
        search.findings.problems += [*room(config, memory.checkpoint_bytes(model), validates=validates), *check(model)]
        with search.findings.check():
            saved_state(resumed, model.leaves, with_ema=False) if resumed else None

    family = family_of(config.model)
    if outline := family.outline(config):
        check_sizes(outline)
    if (model := family.prepare(search, config, data, resumed)) and not outline:
        check_sizes(model)
    return model


def simulator_fits(setup: Setup, robot: Robot | None) -> Iterator[str]:
    if robot and (simulated := setup.suite.robot) != robot:
        yield (
            f"The simulator {setup.suite.name} has the robot {simulated.name}, not {robot.name}. "
            f"Pass --data.robot {simulated.name}, or another --algorithm.simulator."
        )


def fetch_for_policy(config: Any, findings: Findings) -> None:
    """Download the statistics that a policy's run borrows, and start its simulator, which may fetch assets."""
    if statistics.is_borrowed(config.data):
        with findings.check():
            log.info("Statistics: %s", statistics.borrowed_file(config, fetch=True))
    if config.algorithm.simulator:
        with findings.check():
            setup = attrs.evolve(setup_of(config), seconds=_DOWNLOAD_SECONDS)
            setup.instructions(start=True)
            folder = setup.kind.downloads()
            log.info("Simulator: %s works.%s", config.algorithm.simulator, f" Its assets: {folder}" * bool(folder))


def no_moving_average(config: TrainConfig) -> Iterator[str]:
    if config.ema_decay is not None:
        yield f"{config.algorithm.title} keeps no moving average of the weights. Pass --ema-decay None."


def room(config: TrainConfig, each: int, *, validates: bool) -> Iterator[str]:
    """Yield a problem if the run's disk cannot hold its checkpoints, of `each` bytes."""
    run = Run.of(attrs.evolve(config, exp_name=config.exp_name or "unnamed"))
    existing = nearest_existing(run.path)
    free = shutil.disk_usage(existing).free
    saves = range(config.save_interval, config.num_train_steps, config.save_interval)
    # The newest checkpoint goes only once the next is whole.
    evaluations = range(config.eval_interval, config.num_train_steps, config.eval_interval)
    at_once = 1 + min(config.keep_last, len(saves)) + bool(config.keep_best and validates and evaluations)
    room = free // each + len(run.steps)
    if room < at_once or (config.resume and free < each and config.num_train_steps not in run.steps):
        yield (
            f"A checkpoint takes {each / 1e9:.1f} GB, the run needs room for {at_once} at once, and {existing} has "
            f"{free / 1e9:.1f} GB free. Make room, or pass another {folder_flag(config)}."
        )
    elif config.keep_period and room < (kept := at_once + (saves.stop - 1) // math.lcm(config.keep_period, saves.step)):
        log.warning(
            "The run keeps up to %d checkpoints of %.1f GB, and %s has room for %d. Make room in time, or pass "
            "--keep-period None.",
            *(kept, each / 1e9, existing, room),
        )
