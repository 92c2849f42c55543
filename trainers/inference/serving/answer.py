"""Answers one message of a robot."""

import time
from typing import Any

import numpy as np

from robots.errors import DataError
from trainers.inference.policy import Policy
from trainers.inference.serving import wire


def answer(policy: Policy, message: bytes | str, noise: np.ndarray | None = None) -> dict[str, Any]:
    """Unpack a message, run the policy and return the reply.

    Raises `UserError` if the message or the output is wrong.
    """
    if isinstance(message, str):
        raise DataError("The message is a text frame. Send a binary one, packed as openpi-client does.")
    observation = wire.unpack(message)
    if not isinstance(observation, dict):
        raise DataError(f"An observation is a map from names to values, not a {type(observation).__name__}.")
    start = time.perf_counter()
    with np.errstate(all="ignore"):  # an absurd state ends as actions that are not finite, which are refused
        reply = policy.infer(observation, noise=noise)
    return reply | {"policy_timing": {"infer_ms": milliseconds_since(start)}}


def milliseconds_since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
