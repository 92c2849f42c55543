"""The robots that trainbook knows by name."""

from robots.catalog.aloha import ALOHA
from robots.catalog.droid import DROID
from robots.catalog.libero import LIBERO
from robots.catalog.pointer import POINTER
from robots.errors import UserError, did_you_mean
from robots.spec import Robot

__all__ = ["ALOHA", "DROID", "LIBERO", "POINTER", "get", "names", "register"]

_ROBOTS = {robot.name: robot for robot in (ALOHA, DROID, LIBERO, POINTER)}


def names() -> list[str]:
    return sorted(_ROBOTS)


def register(robot: Robot) -> Robot:
    """Add a robot, so that `--data.robot` can name it, and return it."""
    if robot.name in _ROBOTS:
        raise UserError(f"A robot named {robot.name!r} exists already. Give this one another name.")
    _ROBOTS[robot.name] = robot
    return robot


def get(name: str) -> Robot:
    if name not in _ROBOTS:
        raise UserError(f"No robot is named {name!r}.{did_you_mean(name, _ROBOTS)} Known: {', '.join(names())}.")
    return _ROBOTS[name]
