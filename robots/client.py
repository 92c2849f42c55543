"""A robot's client of `trainbook serve`. It needs only NumPy, msgpack and websockets."""

import collections
import contextlib
import copy
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from robots import wire
from robots.ensemble import Ensemble
from robots.errors import DataError, UserError
from robots.resampling import resampled

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1


class Client:
    """Hands out one action at each tick of a robot, while the next chunk is computed.

    Args:
        url: The server, such as "ws://localhost:8000".
        ask_after: How many actions of a chunk are used before the next is asked for. None is half, or 1 in an ensemble.
        ensemble: The decay with which chunks are averaged. ACT has 0.01. None switches to each new chunk.
        timeout: The seconds to wait for the server to start, and for an answer.

    Attributes:
        metadata: What the server says of its policy.
        delays: The ticks that each of the last ten answers took.
        dry_ticks: The number of ticks so far for which there was no action.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        ask_after: int | None = None,
        ensemble: float | None = None,
        timeout: float = 10.0,
    ) -> None:
        self._line, self._thread = _Line(url, api_key, timeout), ThreadPoolExecutor(1, "trainbook client")
        self.metadata = self._line.open_patiently()
        self._ask_after, self._decay = ask_after if ensemble is None else ask_after or 1, ensemble
        self.delays, self.dry_ticks = collections.deque[int](maxlen=10), 0
        self.reset()

    def reset(self) -> None:
        """Forget the episode, and any answer that is under way. The next `act` waits for its chunk."""
        self._plan, self._horizon, self._is_dry = Ensemble(self._decay), 0, False
        self._answer: Future[np.ndarray] | None = None
        self._used = self._waited = 0  # the actions and the ticks since the last request

    def act(self, observation: Mapping[str, Any]) -> np.ndarray | None:
        """The action for this tick, or None if the actions have run out and the robot should hold still.

        Raises:
            UserError: The server has refused the request, or an episode's first one has had no answer.
        """
        if not self._horizon:
            self._begin(observation)
        elif self._answer and self._answer.done():
            self._adopt(self._answer)
        due = min(self._ask_after or (self._horizon + 1) // 2, self._horizon)
        if not self._answer and self._horizon - len(self._plan) >= due:
            self._ask(observation)
        self._waited += 1
        was_dry, self._is_dry = self._is_dry, not self._plan
        if self._is_dry:
            if not was_dry:
                log.warning("The actions have run out, %d ticks after the next were asked for.", self._waited)
            self.dry_ticks += 1
            return None
        self._used += 1
        return self._plan.take()[0]

    def close(self) -> None:
        """End the connection."""
        self._thread.shutdown(cancel_futures=True)
        self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, observation: Mapping[str, Any]) -> None:
        deadline = time.monotonic() + self._line.timeout
        while not self._horizon:
            try:
                self._plan.add(self._thread.submit(self._line.ask, observation).result())
                self._horizon = len(self._plan)
            except ConnectionError as error:
                if time.monotonic() > deadline:
                    raise UserError(str(error)) from error

    def _ask(self, observation: Mapping[str, Any]) -> None:
        request = copy.deepcopy(dict(observation))  # a camera may fill the same array again
        if self.metadata.get("real_time") and self._decay is None and (left := len(self._plan)):
            guess = max(self.delays, default=left // 2)
            delay = min(guess, left, self.metadata.get("max_delay") or left)
            request |= {wire.REMAINING: self._plan.peek(left), wire.DELAY: delay}
        self._answer, self._used, self._waited = self._thread.submit(self._line.ask, request), 0, 0

    def _adopt(self, answer: Future[np.ndarray]) -> None:
        """Take up a chunk, without the actions whose turn has passed. A tick without an action has used none."""
        self._answer = None
        with contextlib.suppress(ConnectionError):  # then it is asked for again, with a new observation
            self._plan.add(answer.result()[self._used :])
            self.delays.append(self._waited)


class _Line:
    """The connection to a server, which is opened again after a failure."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self.timeout, self._headers = url, timeout, {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        self._held, self._metadata, self._said = contextlib.ExitStack(), dict[str, Any](), ""
        self._socket: Any = None

    def open_patiently(self) -> dict[str, Any]:
        deadline = time.monotonic() + self.timeout
        while not self._socket:
            try:
                self._open()
            except (OSError, WebSocketException) as error:
                if time.monotonic() > deadline:
                    raise UserError(f"{self.url} does not answer: {error}. Start `trainbook serve` there.") from error
                time.sleep(_RETRY_SECONDS)
        return self._metadata

    def ask(self, request: Mapping[str, Any]) -> np.ndarray:
        """The server's chunk. It raises `ConnectionError` where asking again may help."""
        try:
            if not self._socket:
                self._open()
            self._socket.send(wire.pack(_shrunk(request, self._metadata.get("cameras") or {})))
            if (reply := self._socket.recv(self.timeout)) == wire.BUSY:
                raise ConnectionError(reply)
        except (OSError, WebSocketException) as error:
            self.close()  # or a late answer would be taken for the next request's
            self._warn(problem := f"{self.url} has given no answer: {error or 'it took too long'}")
            time.sleep(_RETRY_SECONDS)
            raise ConnectionError(problem) from error
        if isinstance(reply, str):
            raise DataError(f"{self.url} has refused the request: {reply}")
        fields = wire.unpack(reply)
        self._warn(fields.get("warning", ""))
        return fields["actions"]

    def close(self) -> None:
        self._socket = None
        self._held.close()

    def _open(self) -> None:
        options: Any = {"compression": None, "max_size": None, "open_timeout": self.timeout, "close_timeout": 0.1}
        try:
            socket = self._held.enter_context(connect(self.url, additional_headers=self._headers, **options))
        except InvalidStatus as error:
            if error.response.status_code == 401:
                raise UserError(f"{self.url} wants another API key. Pass it as api_key.") from error
            raise
        now, before = wire.unpack(socket.recv(self.timeout)), self._metadata
        if before and any(now.get(key) != before.get(key) for key in ("fingerprint", "step", "joints")):
            raise UserError(f"{self.url} now serves another policy. Make a new client if the robot should follow it.")
        self._socket, self._metadata = socket, now

    def _warn(self, text: str) -> None:
        """Log a problem, unless it is like the last one."""
        if (kind := text.partition(":")[0]) and kind != self._said:
            log.warning("%s", text)
        self._said = kind


def _shrunk(request: Mapping[str, Any], sizes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The request with each large uint8 picture at the size to which the server would bring it."""
    result = dict(request)
    for key, value in request.items():
        if isinstance(value, Mapping):
            result[key] = _shrunk(value, sizes, f"{prefix}{key}/")
        elif (size := sizes.get(f"{prefix}{key}")) and _is_picture(value):
            result[key] = shrink(np.moveaxis(value, 0, -1) if len(value) == 3 else value, *size)
    return result


def _is_picture(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (np.uint8, 3) and 3 in value.shape[::2]


def shrink(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """Fit a larger uint8 picture into the size, as Pillow does in training."""
    if (ratio := max(picture.shape[0] / height, picture.shape[1] / width)) <= 1:
        return picture
    rows, columns = (max(1, int(side / ratio)) for side in picture.shape[:2])
    borders = ((spare // 2, spare - spare // 2) for spare in (height - rows, width - columns))
    return np.pad(resampled(picture, rows, columns), [*borders, (0, 0)])
