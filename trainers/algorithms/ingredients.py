"""What preflight hands to a run, and the search for it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from registry.diff import Change
from registry.schema import TrainConfig
from robots.errors import Findings
from trainers.algorithms.checks import PLACEHOLDER
from trainers.checkpoint.folder import Checkpoint

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Ingredients:
    """All that a run starts from. Each algorithm adds its own.

    Attributes:
        config: With what was read from the data filled in.
        changes: From the run that is resumed.
        damaged: The run's checkpoints after `resumed`.
    """

    config: TrainConfig
    resumed: Checkpoint | None
    changes: Sequence[Change]
    damaged: Sequence[Path] = ()

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0

    @property
    def folders(self) -> list[Path]:
        """Those that are read while the run loads and trains."""
        return [self.resumed.folder] if self.resumed else []

    def identify(self) -> dict[str, Any]:
        """The `weights`, `datasets` and `data` of `provenance.json`."""
        raise NotImplementedError


@attrs.define(kw_only=True)
class Search:
    """One pass of the checks.

    Attributes:
        fetch: Whether it may download, compute, and import what is slow.
        data: The config's data, once this pass or an earlier one has opened and checked it.
        pending: What it could not check, for want of that.
    """

    fetch: bool
    data: Any = None
    findings: Findings = attrs.Factory(Findings)
    pending: list[str] = attrs.Factory(list)

    def find(self, what: str, find: Callable[[], T | None], *sources: str | None) -> T | None:
        if any(PLACEHOLDER.search(source or "") for source in sources):  # reported already
            return None
        with self.findings.check():
            problems = len(self.findings.problems)
            if (found := find()) is None and len(self.findings.problems) == problems:
                self.pending.append(what)
            return found
        return None
