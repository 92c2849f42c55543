"""The family of users' own modules: examining one for a run, and finding it again in a checkpoint."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from registry.overrides import flag
from registry.schema import Supervised
from robots.errors import Findings, UserError
from trainers.backends import interface as backends
from trainers.backends.interface import Blueprint, RunOptions
from trainers.checkpoint.folder import Checkpoint
from trainers.core import cluster
from trainers.core.search import Search
from trainers.data.interface import DataSpec
from trainers.models import starting_weights
from trainers.models.interface import Family
from trainers.models.layouts import Export, Layout, Wishes
from trainers.models.module import contract, weights
from trainers.models.module.spec import ModuleSpec
from trainers.models.plain_weights import PlainWeights
from trainers.models.unprompted import sizes_for, stored_sizes
from trainers.system.assets import pins
from trainers.system.workers import call_apart


class AsStateDict(Layout):
    """The layout of one safetensors file with the module's own names, which the user's own code can load."""

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        spec = PlainModule().restore(checkpoint, checkpoint.config)
        files = spec.statistics_files(spec.statistics_in(checkpoint, wishes.stats_file))
        return Export(PlainWeights(checkpoint, spec.leaves, {}, wishes.dtype), files)


class PlainModule(Family):
    """The family of the modules behind all subclasses of `registry.ModuleConfig`."""

    title = "a module of your own"
    layouts = {"hf": AsStateDict()}  # noqa: RUF012

    def prepare(
        self, search: Search, config: Any, data: DataSpec | None, resumed: Checkpoint | None
    ) -> ModuleSpec | None:
        if resumed and resumed.config and (before := resumed.config.backend) != config.backend:
            raise UserError(
                f"A module's weights have the names of the framework that trained it. Pass --backend {before}."
            )
        if not (search.fetch and data and data.draw):  # building the module imports its framework
            search.pending.append("the module and its leaves")
            return None
        search.findings.raise_if_any()
        sizes = sizes_for(config, data)
        options = RunOptions(backend=config.backend, deterministic=config.deterministic)
        blueprint = contract.blueprint_of(contract.Arguments(config.model, sizes), options, config.seed)
        examine = functools.partial(_examine, config, blueprint, is_new=resumed is None)
        # Ray's workers need the whole device, so their driver leaves that to a process which ends.
        examined, start = call_apart(examine, role="Module") if cluster.is_wanted(config) else examine()
        search.findings.problems += _unhonoured(config, examined.loss)
        return ModuleSpec(config=config, data=sizes, backend=config.backend, table=examined.leaves, start=start)

    def restore(self, checkpoint: Checkpoint, config: Any) -> ModuleSpec:
        assert checkpoint.config is not None
        config, backend = config or checkpoint.config, checkpoint.config.backend
        backends.require(backend)
        if backend not in config.model.backends:
            raise UserError(
                f"{checkpoint.folder} was trained on {backend}. Give {config.model.type!r} its on_{backend} again."
            )
        sizes, options = stored_sizes(checkpoint, config), RunOptions(backend=backend)
        examined = contract.examine(
            contract.blueprint_of(contract.Arguments(config.model, sizes), options, config.seed)
        )
        spec = ModuleSpec(config=config, data=sizes, backend=backend, table=examined.leaves)
        spec.check_holds(checkpoint, "Use the code and the --model flags that it was trained with.")
        return spec

    def fetch(self, config: Any, findings: Findings) -> None:
        starting_weights.fetch(config, findings)


def _examine(
    config: Any, blueprint: Blueprint, *, is_new: bool
) -> tuple[contract.Examination, weights.ModuleStart | None]:
    """The part of preflight that needs the module's framework: its contract, and a new run's starting weights."""
    examined, loader, stored = contract.examine(blueprint), config.weight_loader, None
    if not is_new:
        return examined, None
    if loader.params_path and (path := starting_weights.locate(config, fetch=True)):
        stored = weights.open_weights(path, attrs.evolve(blueprint, leaves=examined.leaves), examined.aliases)
        if path.is_file():
            pins.check_files([path], loader.sha256, "--weight-loader")
        else:
            pins.check([path], loader.sha256, loader.revision, "--weight-loader")
    start = weights.ModuleStart(seed=config.seed, stored=stored, blueprint=blueprint)
    start.check_fit(config, examined.leaves)
    return examined, start


def _unhonoured(config: Any, loss: contract.Trial) -> Iterator[str]:
    """A problem for each setting that this module would silently get wrong."""
    devices = config.cluster.workers or config.fsdp_devices
    if loss.changes_buffers and (size := config.micro_batch_size) and size * devices < config.batch_size:
        yield (
            f"The module of {config.model.type!r} updates its buffers from each batch, as BatchNorm does, so smaller "
            "micro-batches would change its results. Pass --micro-batch-size None."
        )
    trains_on_loss = config.algorithm.code_on(config.backend) == Supervised.code_on(config.backend)
    if trains_on_loss and getattr(config.algorithm, "mask_padded_steps", False) and "action_mask" not in loss.keys_read:
        yield (
            f'The loss of {config.model.type!r} does not read batch["action_mask"]. Use that in the loss, or pass '
            f"{flag('algorithm.no_mask_padded_steps')}."
        )
