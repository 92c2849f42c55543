"""The actor through which the driver and the workers talk. Ray Train gives the driver no handle on a worker."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

_POLL_SECONDS = 0.5


class Reply(NamedTuple):
    """A worker's answer to a command: a value or an error."""

    value: Any = None
    error: BaseException | None = None


class Mail(NamedTuple):
    """What the driver collects from the mailbox.

    `replies` are by rank, and None until all are in or one is an error.
    """

    generation: int
    replies: list[Reply] | None
    log: list[tuple[int, str]]


class Mailbox:
    """Passes commands to the workers and their replies to the driver.

    Each start of the workers is a generation, and what belongs to an earlier one is dropped.
    """

    def __init__(self, workers: int) -> None:
        self._workers, self._generation = workers, 0
        self._commands: dict[int, Any] = {}
        self._replies: dict[object, dict[int, Reply]] = collections.defaultdict(dict)
        self._log: list[tuple[int, str]] = []
        self._changed = asyncio.Condition()
        self._stopping = asyncio.Event()

    async def new_generation(self) -> int:
        self._generation += 1
        self._commands.clear()
        self._replies.clear()
        await self._notify()
        return self._generation

    async def send(self, generation: int, number: int, command: Any) -> None:
        """Post a command for all workers. The driver does so only when all have answered the one before."""
        if generation == self._generation:
            self._commands = {number: command}
            await self._notify()

    async def receive(self, generation: int, number: int) -> Any:
        async with self._changed:
            await self._changed.wait_for(lambda: generation != self._generation or number in self._commands)
        return self._commands[number] if generation == self._generation else None

    async def reply(self, generation: int, key: object, rank: int, reply: Reply) -> None:
        if generation == self._generation:
            self._replies[key][rank] = reply
            await self._notify()

    async def stop(self) -> None:
        self._stopping.set()

    async def stopping(self) -> None:
        await self._stopping.wait()

    async def never(self) -> None:
        """A call that fails when the mailbox is gone, and does not end before."""
        await asyncio.Event().wait()

    async def log(self, level: int, message: str) -> None:
        self._log.append((level, message))

    async def collect(self, generation: int, key: object) -> Mail:
        """Wait for the replies under `key`, but only briefly, so that the driver can watch for signals and failures."""

        def is_in() -> bool:
            replies = self._replies.get(key, {})
            return len(replies) == self._workers or any(reply.error for reply in replies.values())

        await self._wait_briefly(lambda: generation != self._generation or is_in())
        complete = generation == self._generation and is_in()
        replies = [reply for _, reply in sorted(self._replies.pop(key).items())] if complete else None
        lines, self._log = self._log, []
        return Mail(self._generation, replies, lines)

    async def _wait_briefly(self, condition: Callable[[], bool]) -> None:
        async with self._changed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait_for(condition)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
