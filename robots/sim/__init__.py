"""Simulators, behind one small interface."""

from collections.abc import Callable

from robots.errors import UserError, did_you_mean
from robots.sim.interface import Outcome, Simulator
from robots.sim.reach import Reach

__all__ = ["Outcome", "Simulator", "make"]

_SIMULATORS: dict[str, Callable[[], Simulator]] = {"reach": Reach}


def make(name: str) -> Simulator:
    if name not in _SIMULATORS:
        raise UserError(
            f"No simulator is named {name!r}.{did_you_mean(name, _SIMULATORS)} Known: {', '.join(_SIMULATORS)}."
        )
    return _SIMULATORS[name]()
