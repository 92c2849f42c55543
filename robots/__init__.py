"""Describes robots, reads their recordings and runs their simulators. Nothing here imports JAX or Torch."""

import importlib
from typing import TYPE_CHECKING, Any

from robots.errors import DataError, UserError

if TYPE_CHECKING:
    from robots.spec import SLOTS, Camera, Joint, Robot

__all__ = ["SLOTS", "Camera", "DataError", "Joint", "Robot", "UserError"]


def __getattr__(name: str) -> Any:
    """Import the spec late, so that `robots.client` works without attrs."""
    if name not in __all__:
        raise AttributeError(f"module 'robots' has no attribute {name!r}")
    return getattr(importlib.import_module("robots.spec"), name)
