"""The distributions of wandb's sweep parameters."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from registry.schema import ConfigError
from registry.schema.fields import conforms
from robots.errors import did_you_mean

_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma")


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


# Each takes min and max, or mu and sigma. With the prefix `q_`, the draw is rounded to a multiple of q.
_CONTINUOUS: dict[str, Callable[[random.Random, float, float], float]] = {
    "uniform": random.Random.uniform,
    "log_uniform": lambda rng, low, high: math.exp(rng.uniform(low, high)),
    "log_uniform_values": _log_uniform,
    "inv_log_uniform": lambda rng, low, high: math.exp(-rng.uniform(low, high)),
    "inv_log_uniform_values": _log_uniform,  # the inverse of a log-uniform number is log-uniform
    "normal": lambda rng, mean, deviation: rng.normalvariate(mean, deviation),
    "log_normal": random.Random.lognormvariate,
}
_NAMES = ("constant", "categorical", "int_uniform", *_CONTINUOUS, *(f"q_{name}" for name in _CONTINUOUS))


@attrs.frozen
class Distribution:
    """The distribution of one swept parameter.

    `choices` lists its values for a grid, or is None if they cannot be listed. `doubt` says why it may not be what
    was meant. `description` is what the file says.
    """

    draw: Callable[[random.Random], Any]
    choices: Sequence[Any] | None = None
    doubt: str | None = None
    description: Any = None

    def at(self, point: float) -> Any:
        """The value that has the share `point` of all draws on one side of it. A list's values have equal shares."""
        values = self.description.get("values")
        return values[int(point * len(values))] if values else self.draw(_Quantile(point))

    @property
    def listed_points(self) -> list[float]:
        """A point for each value, where the file lists them. Those have no order."""
        count = len(self.description.get("values", ()))
        return [(index + 0.5) / count for index in range(count)]


class _Quantile(random.Random):
    """Gives the same quantile of whatever is drawn from it."""

    def __init__(self, point: float) -> None:
        super().__init__()
        self._point = min(max(point, 1e-9), 1 - 1e-9)

    def random(self) -> float:
        return self._point

    def randint(self, a: int, b: int) -> int:
        return a + int(self._point * (b - a + 1))

    def normalvariate(self, mu: float = 0, sigma: float = 1) -> float:
        return mu + sigma * statistics.NormalDist().inv_cdf(self._point)


def read_distribution(path: str, description: Any) -> Distribution:
    try:
        distribution = _read(description)
        distribution.draw(random.Random(0))
    except KeyError as error:
        raise ConfigError(f"The parameter {path} needs {error}.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"The parameter {path} is not valid: {error}") from None
    return attrs.evolve(distribution, description=description)


def _read(given: Any) -> Distribution:
    if not isinstance(given, dict):
        raise TypeError("it must have `value`, `values`, or `min` and `max`.")
    if unknown := sorted(map(str, given.keys() - _KEYS)):
        raise ValueError(f"it has the unknown key {unknown[0]}.{did_you_mean(unknown[0], _KEYS)}")
    if "value" in given or "values" in given:
        values = [given["value"]] if "value" in given else given["values"]
        if not isinstance(values, list) or not values:
            raise ValueError("values must be a list with at least one item.")
        return Distribution(lambda rng: rng.choices(values, given.get("probabilities"))[0], values)

    whole = all(type(given.get(key)) is int for key in ("min", "max"))
    name = given.get("distribution", "int_uniform" if whole else "uniform")
    if name not in _NAMES:
        raise ValueError(f"it has the unknown distribution {name}.{did_you_mean(str(name), _NAMES)}")
    if name in ("constant", "categorical"):
        raise KeyError("value" if name == "constant" else "values")
    first, second = _bounds(name, given)
    if name == "int_uniform":
        if not (whole and second - first < 2**62):
            raise ValueError("min and max must be whole numbers, less than 2^62 apart.")
        return Distribution(lambda rng: rng.randint(first, second), range(first, second + 1))

    draw, q = _CONTINUOUS[name.removeprefix("q_")], given.get("q", 1)
    doubt = None
    if name.endswith("log_uniform") and first > 0:
        low, high = sorted(draw(random.Random(0), limit, limit) for limit in (first, second))
        doubt = (
            f"{name} takes its limits as exponents of e, so it draws from {low:.4g} to {high:.4g}. To draw from "
            f"{first:g} to {second:g}, write {name}_values."
        )
    if not name.startswith("q_"):
        return Distribution(lambda rng: draw(rng, first, second), doubt=doubt)
    if not conforms(q, float) or q <= 0:
        raise ValueError("q must be a number above 0.")

    def multiple(count: int) -> float:
        return count * int(q) if q == int(q) else float(f"{count * q:.12g}")

    counts = range(math.ceil(first / q - 1e-9), math.floor(second / q + 1e-9) + 1)
    listable = name == "q_uniform" and 0 < len(counts) <= 10_000
    choices = list(map(multiple, counts)) if listable else None
    return Distribution(lambda rng: multiple(round(draw(rng, first, second) / q)), choices, doubt)


def _bounds(name: str, given: Mapping[str, Any]) -> tuple[Any, Any]:
    normal = name.endswith("normal")
    first, second = (given.get("mu", 0), given.get("sigma", 1)) if normal else (given["min"], given["max"])
    if not (conforms(first, float) and conforms(second, float)):
        raise ValueError(f"{first!r} and {second!r} must be finite numbers.")
    if not normal and (first > second or (name.endswith("_values") and first <= 0)):
        raise ValueError("min must not exceed max, and must be above 0 for a logarithmic distribution.")
    return first, second
