"""Answers one message of a robot. The server runs the same stages for several at once."""

import time
from typing import Any

import numpy as np

from robots import wire
from robots.errors import DataError
from robots.transforms import Sample
from trainers.inference.policy import Policy, Prepared


def answer(policy: Policy, message: bytes | str, noise: np.ndarray | None = None) -> dict[str, Any]:
    """Unpack a message, run the policy and return the reply.

    Raises `UserError` if the message or the output is wrong.
    """
    start, request = time.perf_counter(), read(policy, message)
    (output,) = policy.outputs_for([request], noise=None if noise is None else noise[None])
    return reply(policy, request, output, milliseconds_since(start))


def read(policy: Policy, message: bytes | str) -> Prepared:
    if isinstance(message, str):
        raise DataError("The message is a text frame. Send a binary one, packed as openpi-client does.")
    observation = wire.unpack(message)
    if not isinstance(observation, dict):
        raise DataError(f"An observation is a map from names to values, not a {type(observation).__name__}.")
    with np.errstate(all="ignore"):  # an absurd state ends as actions that are not finite, which are refused
        return policy.prepare(observation)


def reply(policy: Policy, request: Prepared, output: Sample, infer_ms: float) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        fields = {"actions": policy.actions_from(output), "policy_timing": {"infer_ms": infer_ms}}
    return fields | ({"warning": warning} if (warning := policy.warning_for(request)) else {})


def milliseconds_since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
