"""What the loop counts between steps. Checkpoints hold it, so that a stop leaves no mark on the metrics."""

from collections.abc import Mapping

import attrs

from trainers.checkpoint.manifest import StoredTally, stored
from trainers.core.batch import Metrics


@attrs.define
class Tally:
    """The loop's counts since its last row of metrics.

    `sums` has each metric's sum and count. `owes_row` is set if an evaluation was given up.
    """

    sums: dict[str, tuple[float, int]] = attrs.Factory(dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    owes_row: bool = False

    def add(self, metrics: Mapping[str, float]) -> None:
        self.skipped_in_a_row = 0
        for name, value in metrics.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = total + value, count + 1

    def skip(self) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1

    def take_row(self) -> Metrics:
        means = {name: total / count for name, (total, count) in self.sums.items()}
        self.sums.clear()
        return means | ({"skipped_steps": self.skipped} if self.skipped else {})

    def to_json(self) -> StoredTally:
        """The tally as a checkpoint stores it: without the timings, so that equal runs write equal checkpoints."""
        sums = {name: pair for name, pair in self.sums.items() if not name.endswith(("_seconds", "_per_second"))}
        return stored(StoredTally, attrs.evolve(self, sums=sums))
