"""The robots that trainbook knows by name."""

from robots.catalog.aloha import ALOHA, ALOHA_MOBILE
from robots.catalog.arms import ARX, ARX_MOBILE, FIBOCOM_MOBILE, FRANKA, SO100, SO101, UR5E, UR5E_DUAL
from robots.catalog.droid import DROID
from robots.catalog.libero import LIBERO
from robots.catalog.pointer import POINTER
from robots.named import Named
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
_ROBOTS = Named("robot", {robot.name: robot for robot in (*_PRE_TRAINED, LIBERO, POINTER, SO100, SO101)})


def names() -> list[str]:
    """The names of all robots in the catalog, sorted."""
    return sorted(_ROBOTS)


def register(robot: Robot) -> Robot:
    """Add a robot, so that `--data.robot` can name it, and return it."""
    return _ROBOTS.add(robot.name, robot)


def get(name: str) -> Robot:
    """The robot called `name`."""
    return _ROBOTS.find(name)
