"""Where a run's metrics go: `metrics.jsonl`, the log, TensorBoard and wandb."""

from trainers.runs.tracking.tracker import Tracker

__all__ = ["Tracker"]
