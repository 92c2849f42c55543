"""The command line. Each command is the function `main` of a module here, and imports heavy libraries late."""

from trainers.cli.dispatch import compute_norm_stats_main, main, train_main

__all__ = ["compute_norm_stats_main", "main", "train_main"]
