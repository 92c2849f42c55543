"""What every run of a robot policy starts from, and what it leaves in its checkpoints."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from registry.schema import RobotConfig
from robots import norm_stats
from robots.tokenizers import Tokenizer
from robots.transforms.fast import FastTokenizer
from trainers.algorithms.ingredients import Ingredients
from trainers.backends.interface import Group
from trainers.checkpoint.folder import ACTION_TOKENIZER, TOKENIZER
from trainers.checkpoint.state import Attachments, saved_state
from trainers.core.leaves import Leaf, Source
from trainers.data import statistics
from trainers.data.statistics import Statistics
from trainers.models.pi0.inputs import BatchShape
from trainers.models.starting_weights import StartingWeights
from trainers.system import watchdog
from trainers.system.assets import digests, pins
from trainers.system.redaction import redact

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class RobotIngredients(Ingredients):
    """`weights` is None for a run that is resumed. `fingerprint` stands for the data, or the simulator's tasks."""

    config: RobotConfig
    tokenizer: Tokenizer
    statistics: Statistics
    weights: StartingWeights | None
    shape: BatchShape
    fingerprint: str

    @property
    def datasets(self) -> list[Path]:
        return []

    @property
    def folders(self) -> list[Path]:
        loaded = self.weights and self.weights.checkpoint
        return [*super().folders, *self.datasets, *([loaded.params_folder.absolute()] if loaded else [])]

    @property
    def described_files(self) -> dict[str, bytes]:
        """The statistics, by their path in a checkpoint, with whatever else describes the model."""
        return {f"assets/{statistics.asset_id(self.config.data)}/{norm_stats.FILE_NAME}": self.statistics.content}

    def identify(self) -> dict[str, Any]:
        weights: dict[str, Any] = {"seed": self.config.seed} if self.weights else {}
        if self.weights and self.weights.checkpoint:
            folder = self.weights.checkpoint.params_folder.absolute()
            weights = {
                "source": redact(self.config.weight_loader.params_path or ""),
                "path": str(folder),
                "revision": pins.revision_of(folder.parent),
                "sha256": digests.of_folder(folder),
            }
        return {
            "weights": weights,
            "datasets": list(map(str, self.datasets)),
            "data": {"fingerprint": self.fingerprint, "revisions": list(map(pins.revision_of, self.datasets))},
        }

    def earlier(self, fact: str) -> Any:
        """What the run that is resumed has recorded."""
        return (self.resumed.manifest or {}).get(fact) if self.resumed else None

    def starting_state(self, leaves: Sequence[Leaf]) -> Mapping[Group, Source]:
        if self.resumed:
            log.info("Resuming from %s.", self.resumed.folder)
            state = saved_state(self.resumed, leaves, with_ema=self.config.ema_decay is not None)
        else:
            assert self.weights is not None
            self.weights.report()
            state = {"params": self.weights.source}
        return {group: watchdog.paced_source(source) for group, source in state.items()}

    def attachments(self, micro_batch_size: int) -> Attachments:
        files = self.described_files
        if self.tokenizer.model is not None:
            files[TOKENIZER] = self.tokenizer.model
        if isinstance(self.tokenizer, FastTokenizer):
            files |= {f"{ACTION_TOKENIZER}/{name}": content for name, content in self.tokenizer.codec.files.items()}
        facts = {
            "asset_id": statistics.asset_id(self.config.data),
            "data_fingerprint": self.fingerprint,
            "batch_shape": attrs.asdict(self.shape),
            "micro_batch_size": micro_batch_size,
        }
        return Attachments(files=files, facts=facts)
