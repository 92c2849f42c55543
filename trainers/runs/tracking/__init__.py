"""Writes a run's metrics to `metrics.jsonl`, the log, TensorBoard and wandb."""

from trainers.runs.tracking.tracker import Tracker

__all__ = ["Tracker"]
