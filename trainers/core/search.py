"""The search for all that a run needs, which gathers every problem instead of stopping at the first."""

import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from robots.errors import Findings

log = logging.getLogger(__name__)

T = TypeVar("T")

PLACEHOLDER = re.compile(r"(^|/)path/to(/|$)|^your_hf_username/")
"""Matches the paths that an entry leaves for the user to fill in."""


@attrs.define(kw_only=True)
class Search:
    """One pass of preflight's checks, which gathers their problems.

    Attributes:
        fetch: Whether the pass may download, compute, and import what is slow.
        needs_pictures: Whether the data's pictures must be there too.
        data: The config's data, once this pass or an earlier one has opened and checked it.
        follows_run: Whether the data is opened for a run that has begun. It is then read as the run has recorded.
        findings: The problems so far.
        pending: What could not be checked, because `fetch` is off.
    """

    fetch: bool
    needs_pictures: bool = True
    data: Any = None
    follows_run: bool = False
    findings: Findings = attrs.Factory(Findings)
    pending: list[str] = attrs.Factory(list)

    def find(self, what: str, find: Callable[[], T | None], *sources: str | None) -> T | None:
        """Call `find`, and note `what` as pending if that gives None without a problem. `sources` are its paths."""
        if any(PLACEHOLDER.search(source or "") for source in sources):  # reported already
            return None
        with self.findings.check():
            problems = len(self.findings.problems)
            if (found := find()) is None and len(self.findings.problems) == problems:
                self.pending.append(what)
            return found
        return None

    def object_to(self, problem: str) -> None:
        """Refuse a new run for a flaw in its data. A run that has begun with the flaw is warned, and goes on."""
        log.warning("%s", problem) if self.follows_run else self.findings.add(problem)

    def before_large_download(self) -> None:
        """Raise the problems so far, if this pass would go on to download gigabytes for a run that is refused."""
        if self.fetch:
            self.findings.raise_if_any()
