"""The weights that a new run starts from, loaded strictly."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from registry.schema import ConfigError, TrainConfig, WeightLoader
from registry.schema.data.interface import BUILTIN
from registry.schema.weights import WEAK_START
from robots.errors import Findings, abridged
from trainers.checkpoint import names
from trainers.checkpoint.folder import TENSORS, Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.core.leaves import Leaf, Source, count, fresh_weights, misfits
from trainers.system import assets
from trainers.system.assets import digests, pins
from trainers.system.redaction import redact

log = logging.getLogger(__name__)

_FULL_SIZE = 100_000_000  # parameters; nobody trains more than this from scratch on robot data by intent


class StoredWeights(Protocol):
    """Weights on disk, by leaf name. A `Checkpoint` is one."""

    @property
    def params_folder(self) -> Path: ...
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...
    def weights(self, leaf: Leaf) -> Iterable[np.ndarray]: ...


@attrs.frozen(kw_only=True)
class Start:
    """The weights that a new run starts from. A leaf that is not `stored` is fresh, and drawn from the seed."""

    seed: int
    stored: StoredWeights | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.stored if isinstance(self.stored, Checkpoint) else None

    @property
    def step(self) -> int | None:
        """The step of the checkpoint, if it is one of a run of ours."""
        return self.checkpoint.step if self.checkpoint and self.checkpoint.manifest else None

    @property
    def path(self) -> Path | None:
        """The file or folder that the weights are read from."""
        return self.stored.params_folder.absolute() if self.stored else None

    def source(self) -> Source:
        stored, fresh = self.stored, self.fresh()
        return lambda leaf: stored.weights(leaf) if stored and leaf.name in stored.shapes else fresh(leaf)

    def fresh(self) -> Source:
        return fresh_weights(self.seed)

    def unused(self, leaves: Sequence[Leaf]) -> list[str]:
        """The stored arrays that are none of `leaves`."""
        return sorted(self.stored.shapes.keys() - {leaf.name for leaf in leaves}) if self.stored else []

    def report(self, leaves: Sequence[Leaf]) -> None:
        if self.stored is None:
            log.info("Weights: all fresh, from seed %d (%s).", self.seed, count(leaves))
            return
        loaded, fresh = ([leaf for leaf in leaves if (leaf.name in self.stored.shapes) == has] for has in (True, False))
        adapters = f"the LoRA adapters ({count(fresh)})" if fresh else "none"
        log.info("Weights: loaded %s from %s; fresh: %s.", count(loaded), self.stored.params_folder, adapters)
        if unused := self.unused(leaves):
            log.warning("The model has no use for these tensors of the checkpoint: %s.", abridged(unused))

    def identify(self, loader: WeightLoader) -> dict[str, Any]:
        """The `weights` entry of `provenance.json`."""
        if (path := self.path) is None:
            return {"seed": self.seed}
        return {
            "source": redact(loader.params_path or ""),
            "path": str(path),
            "step": self.step,
            "revision": pins.revision_of(path.parent),
            "sha256": digests.of_file(path) if path.is_file() else digests.of_folder(path),
        }

    def check_fit(self, config: TrainConfig, leaves: Sequence[Leaf]) -> None:
        """Check that every leaf is stored in its shape. Adapters may be new, but only all of a part's together."""
        if self.stored is None:
            return
        adapted = {leaf.part for leaf in leaves if leaf.adapter and leaf.name in self.stored.shapes}
        if wrong := misfits((leaf for leaf in leaves if not leaf.adapter or leaf.part in adapted), self.stored.shapes):
            raise CheckpointError(
                f"The weights in {self.stored.params_folder} do not fit the model of {config.name}: {abridged(wrong)}. "
                "Pass --weight-loader.params-path with weights of this model, or --model flags that match these."
            )


def refuse_random(config: TrainConfig, leaves: Sequence[Leaf]) -> None:
    """Refuse to start a full-size model from random weights, for a family that is only ever fine-tuned."""
    loader = config.weight_loader
    if loader.params_path is None and not loader.allow_random and sum(leaf.size for leaf in leaves) > _FULL_SIZE:
        raise ConfigError(
            f"{config.name} would start from random weights ({count(leaves)}). Pass --weight-loader.params-path with a "
            "checkpoint, or --weight-loader.allow-random if you mean that."
        )


def locate(config: TrainConfig, *, fetch: bool) -> Path | None:
    """Where the weights are on this machine. None if they have yet to be downloaded and `fetch` is off.

    Of a checkpoint in a bucket only the weights are wanted, so its folder in the cache may hold only assets.
    """
    source = names.of_start(config)
    if source.startswith(BUILTIN):
        raise ConfigError(f"Only {WEAK_START} is built in, for GRPO on pi0. Pass another --weight-loader.params-path.")
    is_whole = source.startswith(("gs://", "s3://")) and not source.rstrip("/").endswith(("/params", ".safetensors"))
    if not is_whole:
        return assets.resolve(source, fetch=fetch)
    try:
        return assets.resolve(source, fetch=fetch, inside="params")
    except assets.AssetError:
        with contextlib.suppress(assets.AssetError):
            return assets.resolve(source, fetch=fetch, inside=TENSORS)
        raise


def fetch(config: TrainConfig, findings: Findings) -> None:
    """Download the weights, for `trainbook fetch`."""
    if (source := config.weight_loader.params_path) and not source.startswith(BUILTIN):
        with findings.check():
            log.info("Weights: %s", locate(config, fetch=True))
