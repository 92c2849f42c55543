"""The command `trainbook serve`."""

import os
from typing import Annotated

from robots.errors import UserError
from trainers.cli.parameters import Overrides, Positive, whole_number
from trainers.cli.policy_options import PolicyOptions

_KEY_VARIABLE = "TRAINBOOK_API_KEY"


def main(
    *,
    policy: PolicyOptions,
    host: str = "127.0.0.1",
    port: Annotated[int, whole_number(0, 65535)] = 8000,
    api_key: str | None = None,
    max_message_mb: Positive = 64,
    max_batch: Annotated[int, whole_number(1, 128)] = 8,
    max_queue: Positive = 64,
    real_time: bool = False,
    overrides: Overrides,
) -> None:
    """Answer robots that run openpi-client with a checkpoint's actions.

    After CKPT, overrides of the entry work as in `train`, such as --model.tokenizer FILE or --data.robot aloha.

    Args:
        host: The address to listen on. 127.0.0.1 is this machine only, and 0.0.0.0 is every network.
        port: The port to listen on. 0 takes a free one.
        api_key: Require this key of clients. Setting TRAINBOOK_API_KEY instead keeps it out of `ps`.
        max_message_mb: The size of the largest request that is accepted.
        max_batch: The most waiting requests that are answered together.
        max_queue: The most requests that may wait. Further ones are refused at once.
        real_time: Make each chunk agree with the actions that its robot has left, for pi0 and pi0.5.
    """
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise UserError(f"The API key must be printable ASCII, and not empty. Mend --api-key or {_KEY_VARIABLE}.")
    from trainers.inference.serving.server import Server, reserve
    from trainers.system import console

    with console.transcript(keep=False), reserve(host, port) as address:
        loaded = policy.load(*policy.find(overrides))
        limits = {"max_message_bytes": max_message_mb * 2**20, "max_batch": max_batch, "max_queue": max_queue}
        Server(loaded, api_key=key, real_time=real_time, **limits).run(address)
