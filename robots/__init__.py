"""What a robot is, and its recorded data. Nothing here imports JAX or Torch."""

from robots.errors import DataError, UserError
from robots.spec import SLOTS, Camera, Joint, Robot

__all__ = ["SLOTS", "Camera", "DataError", "Joint", "Robot", "UserError"]
