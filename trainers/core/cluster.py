"""Reads from a config and from the launcher's environment variables which cluster a run wants."""

import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from registry.schema import TrainConfig
from robots.errors import UserError


class Nodes(NamedTuple):
    """The number of nodes that run the same command, and this node's rank among them."""

    rank: int
    size: int


def address(config: TrainConfig) -> str | None:
    """The address of a Ray cluster that someone else runs, or None."""
    given = config.cluster.address or os.environ.get("RAY_ADDRESS")
    return None if given in ("", "local") else given


def nodes(config: TrainConfig) -> Nodes | None:
    """The nodes that `RANK` and `WORLD_SIZE` give.

    None on a running cluster, where a job only inherits its pod's values.
    """
    if address(config) or "RANK" not in os.environ or (count := number("WORLD_SIZE", 1)) == 1:
        return None
    if number("LOCAL_WORLD_SIZE", 1) > 1:
        raise UserError(
            "LOCAL_WORLD_SIZE says that each node runs several copies, as under torchrun. Start one a node."
        )
    if (rank := number("RANK", 0)) >= count:
        raise UserError(
            f"RANK={rank} is not below WORLD_SIZE={count}. They are this node's number and the count of nodes."
        )
    return Nodes(rank, count)


def is_wanted(config: TrainConfig) -> bool:
    return bool(config.cluster.workers or spans_machines(config))


def spans_machines(config: TrainConfig) -> bool:
    return bool(address(config) or nodes(config))


def join_seconds(config: TrainConfig) -> float:
    return config.cluster.join_seconds or number("RAY_WAIT_TIMEOUT", 1800)


def number(variable: str, default: int) -> int:
    if not (text := os.environ.get(variable, "").strip() or str(default)).isdecimal():
        raise UserError(f"{variable} must be a whole number, not {text!r}.")
    return int(text)


def problems(config: TrainConfig) -> Iterator[str]:
    if is_wanted(config) and not importlib.util.find_spec("ray"):
        yield "Training on workers needs Ray. Run `pip install '.[ray]'` in trainbook's clone."
    if (given := address(config) or "").startswith(("ray://", "http://", "https://")):
        yield (
            f"{given} is a cluster's client or job address. Send the command there with `ray job submit`, or on one of "
            "its nodes pass --cluster.address auto."
        )
