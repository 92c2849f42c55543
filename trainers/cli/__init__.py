"""The commands. Each imports only what it needs, so that a mistyped line is answered at once."""

from trainers.cli.dispatch import compute_norm_stats_main, main, train_main

__all__ = ["compute_norm_stats_main", "main", "train_main"]
