"""Takes one config through preflight to a finished run, in this process or on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainers.launch.stages import dry_run, train

__all__ = ["dry_run", "train"]


def __getattr__(name: str) -> Any:
    """Import `train` and `dry_run` on first use, so that `trainbook show` need not wait for all that they import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.stages"), name)
