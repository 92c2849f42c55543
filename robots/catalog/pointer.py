"""The robot of the built-in simulator: a pointer that moves over a table, seen from above."""

from robots.spec import Camera, Joint, Robot

_AXES = (Joint("x", unit="m"), Joint("y", unit="m"))

POINTER = Robot(name="pointer", state=_AXES, actions=_AXES, cameras=(Camera("image", "base_0_rgb"),), control_hz=10.0)
