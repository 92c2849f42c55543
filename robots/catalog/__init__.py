"""The robots that trainbook knows by name."""

from robots.catalog.aloha import ALOHA, ALOHA_MOBILE
from robots.catalog.arms import ARX, ARX_MOBILE, FIBOCOM_MOBILE, FRANKA, SO100, SO101, UR5E, UR5E_DUAL
from robots.catalog.droid import DROID
from robots.catalog.libero import LIBERO
from robots.catalog.pointer import POINTER
from robots.errors import UserError, did_you_mean
from robots.spec import Robot

__all__ = [
    "ALOHA",
    "ALOHA_MOBILE",
    "ARX",
    "ARX_MOBILE",
    "DROID",
    "FIBOCOM_MOBILE",
    "FRANKA",
    "LIBERO",
    "POINTER",
    "SO100",
    "SO101",
    "UR5E",
    "UR5E_DUAL",
    "get",
    "names",
    "register",
]

_PRE_TRAINED = (ALOHA, ALOHA_MOBILE, ARX, ARX_MOBILE, DROID, FIBOCOM_MOBILE, FRANKA, UR5E, UR5E_DUAL)
_ROBOTS = {robot.name: robot for robot in (*_PRE_TRAINED, LIBERO, POINTER, SO100, SO101)}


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
