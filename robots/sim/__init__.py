"""Simulators, behind one small interface. `robots.suites` describes them."""

from robots.errors import UserError
from robots.sim.interface import Demonstrator, Outcome, Rules, Simulator
from robots.sim.libero import Libero
from robots.sim.reach import ClumsyReach, Reach, ReachAsLibero
from robots.suites import suite

__all__ = ["Outcome", "Rules", "Simulator", "demonstrator", "make"]

_BUILT_IN = {"reach": Reach, "clumsy_reach": ClumsyReach, "reach_as_libero": ReachAsLibero}


def make(name: str, rules: Rules | None = None) -> Simulator:
    rules = rules or Rules()
    return _BUILT_IN[name](rules) if name in _BUILT_IN else Libero(suite(name), rules)


def demonstrator(name: str) -> Demonstrator:
    if not suite(name).is_built_in:
        raise UserError(f"{name} has no scripted expert to record. Pass --data.repo-id with a recording.")
    return _BUILT_IN[name]()
