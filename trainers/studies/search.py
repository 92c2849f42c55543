"""Bayesian search: Optuna's TPE chooses each trial from the results so far.

Each parameter is searched as a number from 0 to 1, which its distribution turns into a value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from registry.distributions import Distribution
from trainers.system import extras

RANDOM_TRIALS = 5
"""So many trials are drawn at random before results count."""

Point = dict[str, float]


def suggest(parameters: Mapping[str, Distribution], earlier: Sequence[tuple[Point, float | None]], seed: int) -> Point:
    """The next point to try.

    Args:
        earlier: Each earlier point with its result, where less is better. None is still running, and infinity failed.
    """
    optuna = extras.load("optuna", "studies")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {
        path: optuna.distributions.CategoricalDistribution(own.listed_points)
        if own.listed_points
        else optuna.distributions.FloatDistribution(0, 1)
        for path, own in parameters.items()
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=(seed * 10_007 + len(earlier)) % 2**32)
    study = optuna.create_study(sampler=sampler)
    results = [result for _, result in earlier if result is not None]
    for point, result in earlier if results else ():
        # A running trial counts as the worst so far, so that trials side by side try different things.
        value = max(results) if result is None else math.inf if math.isnan(result) else result
        study.add_trial(optuna.trial.create_trial(params=point, distributions=space, value=value))
    return study.ask(space).params


def values_at(parameters: Mapping[str, Distribution], point: Point) -> dict[str, Any]:
    return {path: parameter.at(point[path]) for path, parameter in parameters.items()}
