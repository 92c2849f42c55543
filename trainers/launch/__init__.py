"""Takes one config through preflight to a finished run, in this process or on Ray."""

from trainers.launch.stages import dry_run, train

__all__ = ["dry_run", "train"]
