"""The options with which `serve` and `eval` open a checkpoint."""

import functools
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import attrs
import tyro

import registry
from registry.schema import RobotConfig, for_robots
from registry.schema.models.interface import PrecisionOrFp8
from robots.errors import UserError, printable
from trainers.cli.parameters import EntryName

if TYPE_CHECKING:
    from trainers.checkpoint.folder import Checkpoint
    from trainers.inference.policy import Policy


@attrs.frozen(slots=False)
class PolicyOptions:
    """Which policy is loaded, and how.

    Attributes:
        source: A checkpoint or run in any layout: a path, CONFIG/EXP_NAME, RUN/best, gs:// URL or Hub id.
        config: The entry, for a checkpoint that trainbook did not train.
        backend: The framework that runs the policy. Without it, the first that is installed does.
        dtype: The type in which the policy computes. Without it, the entry decides. float8 is for the pi0 family.
        norm_stats: A file of statistics to use in place of the checkpoint's.
        default_prompt: The prompt for requests that have none.
        guidance_mask: For real-time chunking, how the pull of the remaining actions fades after the delay.
        guidance_gain: The limit of that pull. Without it, the number of Euler steps.
        guidance_without_jacobian: Pull without a backward pass through the model, as LeRobot does.
    """

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="CKPT")]
    config: EntryName | None = None
    backend: Literal["jax", "torch"] | None = None
    dtype: PrecisionOrFp8 | None = None
    norm_stats: Path | None = None
    default_prompt: str | None = None
    guidance_mask: Literal["exp", "linear", "zeros", "ones"] = "exp"
    guidance_gain: float | None = None
    guidance_without_jacobian: bool = False

    @functools.cached_property
    def found(self) -> tuple["Checkpoint", registry.TrainConfig | None]:
        """The checkpoint, downloaded if need be, and the entry that --config names or else its own."""
        from trainers.checkpoint import names
        from trainers.checkpoint.folder import Checkpoint

        named = registry.load(self.config) if self.config else None  # before a download
        checkpoint = Checkpoint(names.fetched(self.source))
        return checkpoint, named or checkpoint.config

    def find(self, values: Mapping[str, Any]) -> tuple["Checkpoint", RobotConfig]:
        """Download the checkpoint if need be, and return it with its config, to which `values` are applied."""
        from trainers.inference.policy import entry_for

        if self.guidance_gain is not None and not 0 < self.guidance_gain < math.inf:
            raise UserError(f"--guidance-gain must be above 0, not {self.guidance_gain}.")
        checkpoint, named = self.found
        if self.default_prompt is not None:
            values = {**values, "data.default_prompt": self.default_prompt}
        if self.dtype:
            values = {**values, "model.dtype": self.dtype}
        return checkpoint, for_robots(registry.with_values(entry_for(checkpoint, named), values))

    def load(self, checkpoint: "Checkpoint", config: RobotConfig) -> "Policy":
        from trainers.core.guidance import Guidance
        from trainers.inference.policy import load_policy

        stats = self.norm_stats and self.norm_stats.expanduser()
        policy = load_policy(checkpoint.params_folder, self.backend, self.dtype, config=config, norm_stats=stats)
        policy.guidance = Guidance(
            mask=self.guidance_mask, max_gain=self.guidance_gain, jacobian=not self.guidance_without_jacobian
        )
        return policy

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
