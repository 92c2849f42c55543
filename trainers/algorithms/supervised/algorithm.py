"""Imitation: what a supervised run needs, and the reasons why it could not start."""

import functools
from collections.abc import Iterator

import attrs

from registry.schema import Supervised, SupervisedConfig, for_robots
from robots.datasets import Mixture
from robots.errors import DataError, Findings
from trainers.algorithms import checks
from trainers.algorithms.evaluation import evaluation_metrics
from trainers.algorithms.interface import Algorithm
from trainers.algorithms.supervised.ingredients import SupervisedIngredients
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.algorithms.training import LEARNER_METRICS
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.core import cluster
from trainers.core.search import Search
from trainers.data import recordings, split, statistics
from trainers.data.batches import BLANK_SIDE
from trainers.data.statistics import Statistics
from trainers.inference.simulation.setup import Setup, setup_of
from trainers.models.interface import PolicySpec
from trainers.models.memory import GIB
from trainers.runs import resuming
from trainers.system import host

_WORKER_BYTES = 2**28  # an interpreter with its libraries and decoders


class Imitation(Algorithm):
    """Trains a policy on recorded actions, with the objective that the config's `algorithm` section points to."""

    def prepare(
        self, search: Search, config: SupervisedConfig, resumed: Checkpoint | None
    ) -> SupervisedIngredients | None:
        findings, settings = search.findings, config.algorithm
        if resumed and resumed.config:
            config, search.follows_run = recordings.as_begun(config, for_robots(resumed.config).data), True
        search.data = data = search.data or search.find(
            "the dataset", lambda: recordings.open_data(search, config), config.data.repo_id
        )
        if data:
            try:
                config = recordings.written_out(config, data, is_new=not resumed)
            except DataError as error:  # the other checks can go on without the deltas
                findings.problems += error.problems
                absolute = attrs.evolve(config.data, use_delta_joint_actions=False)
                config = recordings.written_out(attrs.evolve(config, data=absolute), data)
        if data:
            with findings.check():
                split.held_out_episodes(config, data)
        is_sound = not findings.problems
        changes, fingerprint = [], recordings.data_fingerprint(data) if data else ""
        if resumed and data:
            with findings.check():
                changes = resuming.check_changes(resumed, config, fingerprint)

        setup, can_evaluate = None, not settings.simulator
        with findings.check():
            if setup := setup_of(config) if settings.simulator else None:
                findings.problems += checks.simulator_fits(setup, config.data.robot)
                can_evaluate = bool(
                    search.find("the simulator", functools.partial(setup.instructions, start=search.fetch))
                )
        stats = search.find(
            "the statistics", lambda: _statistics(search, config, resumed), config.data.assets.assets_dir
        )
        described = None
        with findings.check():
            described = data and recordings.describe_to_model(
                config, data, stats.values if stats else None, is_sound=is_sound
            )
        validates = bool(config.data.holds_out or settings.simulator)
        model = checks.prepare_model(
            search, config, described, resumed, validates=validates, check=lambda own: _host_memory(own, data, setup)
        )
        if model and (settings.noise_draws or 1) > 1 and not model.shares_prefix:
            findings.add(
                f"{config.model.title} takes one draw of noise for each sample. Leave out --algorithm.noise-draws."
            )
        if not (data and stats and model and can_evaluate):
            return None
        return SupervisedIngredients(
            config=config,
            model=model,
            resumed=resumed,
            fingerprint=fingerprint,
            datasets=[dataset.root for dataset in data.datasets],
            changes=changes,
            statistics=stats,
            data=data,
            setup=setup,
        )

    def start(self, ingredients: SupervisedIngredients, placement: Placement) -> SupervisedTraining:
        return SupervisedTraining(ingredients, placement)

    def misfits(self, config: SupervisedConfig, devices: int) -> Iterator[str]:
        if config.batch_size % devices:
            nearest = max(1, round(config.batch_size / devices)) * devices
            yield f"batch_size={config.batch_size} does not split over {devices} devices. Pass --batch-size {nearest}."
        elif config.micro_batch_size and (share := config.batch_size // devices) % config.micro_batch_size:
            nearest = max(size for size in range(1, min(share, config.micro_batch_size) + 1) if share % size == 0)
            whole = f"batch_size={share}" if devices == 1 else f"each device's {share} samples"
            yield (
                f"micro_batch_size={config.micro_batch_size} does not divide {whole}. "
                f"Pass a divisor, such as --micro-batch-size {nearest}."
            )

    def metrics(self, config: SupervisedConfig) -> list[str] | None:
        if config.algorithm.code_on(config.backend) != Supervised.code_on(config.backend):
            return None  # the user's objective may log more
        names = [*LEARNER_METRICS, "data_wait_seconds"]
        names += ["val_loss", "val_action_error", "val_unusable_answers"] * config.data.holds_out
        return names + (evaluation_metrics(simulator) if (simulator := config.algorithm.simulator) else [])

    def fetch(self, config: SupervisedConfig, findings: Findings) -> None:
        checks.fetch_for_policy(config, findings)


def _statistics(search: Search, config: SupervisedConfig, resumed: Checkpoint | None) -> Statistics | None:
    usable = search.data if not search.findings.problems else None
    if resumed:
        return statistics.read_fitting(resumed.stats_file(), config, usable, was_trained_with=True)
    if not statistics.is_borrowed(config.data):
        return statistics.own(config, usable, compute_missing=search.fetch) if usable else None
    file = statistics.borrowed_file(config, fetch=search.fetch)
    return statistics.read_fitting(file, config, usable) if file else None


def _host_memory(model: PolicySpec, data: Mixture | None, setup: Setup | None) -> Iterator[str]:
    """Yield a problem if the host's memory is too small.

    Each worker holds the dataset's numbers; some batches are in flight; weights pass through a leaf at a time.
    """
    config, side = model.config, model.picture_size or BLANK_SIDE
    numbers = sum(dataset.state.nbytes + dataset.actions.nbytes for dataset in data.datasets) if data else 0
    batch = config.batch_size * (len(data.slots) if data else 3) * 3 * side**2
    weights = 2 * 4 * max(leaf.size for leaf in model.leaves)
    needed = config.num_workers * (_WORKER_BYTES + numbers) + 6 * batch + weights
    if setup and not cluster.spans_machines(config):
        needed += setup.memory_bytes
    if needed > (available := host.available_memory()):
        yield (
            f"The run needs about {needed / GIB:.1f} GiB of host memory, and this machine or its container has "
            f"{available / GIB:.1f} GiB. Raise that, or pass a smaller --num-workers or --batch-size"
            f"{', or fewer --algorithm.parallel-episodes' * bool(setup)}."
        )
