"""Describes robots, reads their recordings and runs their simulators. Nothing here imports JAX or Torch."""

from robots.errors import DataError, UserError
from robots.spec import SLOTS, Camera, Joint, Robot

__all__ = ["SLOTS", "Camera", "DataError", "Joint", "Robot", "UserError"]
