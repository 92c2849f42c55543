"""The options with which `serve` and `eval` open a checkpoint."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import attrs
import tyro

import registry
from registry.schema import RobotConfig, for_robots
from robots.errors import printable
from trainers.cli.parameters import EntryName, Precision

if TYPE_CHECKING:
    from trainers.checkpoint.folder import Checkpoint
    from trainers.inference.policy import Policy


@attrs.frozen
class PolicyOptions:
    """Which policy is loaded, and how.

    Attributes:
        source: A checkpoint or run in any layout: a path, CONFIG/EXP_NAME, RUN/best, gs:// URL or Hub id.
        config: The entry, for a checkpoint that trainbook did not train.
        backend: The framework that runs the policy. Without it, the first that is installed does.
        dtype: The type in which the policy computes. Without it, the entry decides.
        norm_stats: A file of statistics to use in place of the checkpoint's.
        default_prompt: The prompt for requests that have none.
    """

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="CKPT")]
    config: EntryName | None = None
    backend: Literal["jax", "torch"] | None = None
    dtype: Precision | None = None
    norm_stats: Path | None = None
    default_prompt: str | None = None

    def find(self, values: Mapping[str, Any]) -> tuple["Checkpoint", RobotConfig]:
        """Download the checkpoint if need be, and return it with its config, to which `values` are applied."""
        from trainers.checkpoint import names
        from trainers.checkpoint.folder import Checkpoint
        from trainers.inference.policy import entry_for

        named = registry.load(self.config) if self.config else None  # before a download
        checkpoint = Checkpoint(names.fetched(self.source))
        if self.default_prompt is not None:
            values = {**values, "data.default_prompt": self.default_prompt}
        return checkpoint, for_robots(registry.with_values(entry_for(checkpoint, named), values))

    def load(self, checkpoint: "Checkpoint", config: RobotConfig) -> "Policy":
        from trainers.inference.policy import load_policy

        stats = self.norm_stats and self.norm_stats.expanduser()
        return load_policy(checkpoint.params_folder, self.backend, self.dtype, config=config, norm_stats=stats)

    def store(
        self,
        checkpoint: "Checkpoint",
        config: RobotConfig,
        kind: str,
        record: dict[str, Any],
        files: Mapping[str, Path],
    ) -> None:
        """Keep an evaluation's record with the run, with how the policy differs from the one that it trained."""
        from trainers.data import probes
        from trainers.runs import evaluations

        trained = registry.flatten(checkpoint.config) if checkpoint.config else {}
        values = {path: own for path, own in registry.flatten(config).items() if trained.get(path) != own}
        values |= {"norm_stats": str(self.norm_stats)} if self.norm_stats else {}
        edits = [change.path for change in probes.changes(checkpoint.origin, config)]
        if folder := evaluations.store(checkpoint, kind, record | {"overrides": values, "changed_code": edits}, files):
            print(printable(f"Kept with the run: {folder}"), file=sys.stderr)
