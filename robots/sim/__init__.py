"""Simulators, behind one small interface. `robots.suites` lists them by name."""

from robots.sim.gymnasium import GymnasiumSimulator
from robots.sim.interface import Outcome, Rules, Simulator, Transition

__all__ = ["GymnasiumSimulator", "Outcome", "Rules", "Simulator", "Transition"]
