"""The websocket server. One thread runs the model, and another the transforms before and after it."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as serve_websockets
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from robots import wire
from robots.errors import UserError
from trainers.inference.policy import Policy, Prepared
from trainers.inference.serving.answer import milliseconds_since, read, reply
from trainers.inference.serving.batcher import Batcher, Result
from trainers.inference.serving.metrics import Metrics

log = logging.getLogger(__name__)

_LONGEST_COMPLAINT = 2_000
_COMPLAINTS_SHOWN = 3  # for each client; it hears all of them itself

_library_log = logging.getLogger("trainbook.websockets")  # a traceback for every port scan
_library_log.addHandler(logging.NullHandler())
_library_log.propagate = False


def reserve(host: str, port: int) -> socket.socket:
    """Bind the address without listening yet.

    Until the server listens, clients are refused, and openpi's tries again.
    """
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with contextlib.ExitStack() as on_error:
            reserved = on_error.enter_context(socket.socket(family, kind, protocol))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(address)
            on_error.pop_all()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}. Pass another --host or --port.") from error
    return reserved


class Server:
    """Serves a policy over openpi's websocket protocol.

    Args:
        max_batch: The most requests that are answered together.
        max_queue: The most requests that may wait for an answer.
        real_time: Whether requests may hold remaining actions. A model with a `max_delay` always takes them.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        api_key: str | None,
        max_message_bytes: int,
        max_batch: int = 8,
        max_queue: int = 64,
        real_time: bool = False,
    ) -> None:
        if real_time and not policy.spec.follows_guides:
            raise UserError(f"{policy.config.model.title} has no real-time chunking. Leave out --real-time.")
        self._policy, self._api_key, self._max_message_bytes = policy, api_key, max_message_bytes
        self._max_batch, self._room, self._real_time = max_batch, max_queue, real_time or bool(policy.spec.max_delay)
        chunking = {"real_time": self._real_time, "max_delay": policy.spec.max_delay}
        self._greeting = wire.pack(policy.describe() | chunking | policy.metadata)
        self._transforms, self._metrics = ThreadPoolExecutor(1, "transforms"), Metrics()

    def run(self, reserved: socket.socket) -> None:
        """Warm up, and answer until SIGINT or SIGTERM."""
        start = time.perf_counter()
        self._batcher = Batcher(self._policy, self._metrics, max_batch=self._max_batch, guided=self._real_time)
        with self._transforms, contextlib.closing(self._batcher):
            self._batcher.ready.result()
            log.info("Warmed up in %.1f s.", time.perf_counter() - start)
            asyncio.run(self._listen(reserved))

    async def _listen(self, reserved: socket.socket) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        host, port = reserved.getsockname()[:2]
        if self._api_key is None and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who can reach %s can use this policy. Set TRAINBOOK_API_KEY to require a key.", host)
        async with serve_websockets(
            self._converse,
            sock=reserved,
            process_request=self._admit,
            compression=None,
            max_size=self._max_message_bytes,
            max_queue=2,
            ping_timeout=None,  # a robot's client may be busy for long, and not answer pings meanwhile
            close_timeout=2,
            logger=_library_log,
        ):
            address = f"[{host}]" if ":" in host else host
            log.info(
                "Serving %s for %s at ws://%s:%d", self._policy.config.name, self._policy.robot.name, address, port
            )
            await stop.wait()
        log.info("Stopped.")

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._api_key is not None and not hmac.compare_digest(given, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Api-Key KEY`.\n")
        return connection.respond(HTTPStatus.OK, self._metrics.text()) if request.path == "/metrics" else None

    async def _converse(self, connection: ServerConnection) -> None:
        """Answer one client's requests.

        A request that fails gets a text frame, which openpi's client raises, and the connection stays open.
        """
        client, timing, complaints = connection.remote_address[0], dict[str, float](), 0
        log.info("%s connected.", client)
        self._metrics.clients.inc()
        try:
            await connection.send(self._greeting)
            async for message in connection:
                start = time.perf_counter()
                said = await self._reply(message)
                complaint = said if isinstance(said, str) else said.get("warning")
                if complaint and (complaints := complaints + 1) <= _COMPLAINTS_SHOWN:
                    log.warning("To %s: %r", client, complaint)
                if isinstance(said, str):
                    await connection.send(said)
                    continue
                timing["infer_ms"] = milliseconds_since(start)
                await connection.send(wire.pack(said | {"server_timing": timing}))
                timing["prev_total_ms"] = milliseconds_since(start)
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == 1009:
                log.warning(
                    "%s sent more than %d bytes at once. See --max-message-mb.", client, self._max_message_bytes
                )
        finally:
            self._metrics.clients.dec()

    async def _reply(self, message: bytes | str) -> dict[str, Any] | str:
        metrics, outcome = self._metrics, "busy"
        try:
            if not self._room:
                return wire.BUSY
            with metrics.waiting.track_inprogress(), metrics.request_seconds.time():
                fields, outcome = await self._answer(message), "answered"
            metrics.strays.inc("warning" in fields)
            return fields
        except UserError as error:
            outcome = "refused"
            return str(error)[:_LONGEST_COMPLAINT].encode(errors="backslashreplace").decode()
        except Exception as error:  # the other robots must go on
            outcome = "failed"
            log.warning("A request failed with %r.", error)
            return f"The server failed on this request with {type(error).__name__}. Its log has the cause."
        finally:
            metrics.requests.labels(outcome).inc()

    async def _answer(self, message: bytes | str) -> dict[str, Any]:
        self._room -= 1
        try:
            request, result = await asyncio.wrap_future(self._transforms.submit(self._hand_over, message))
            output, took = await asyncio.wrap_future(result)
            return await asyncio.wrap_future(self._transforms.submit(reply, self._policy, request, output, took))
        finally:
            self._room += 1

    def _hand_over(self, message: bytes | str) -> tuple[Prepared, Future[Result]]:
        request = read(self._policy, message)
        if request.guide and not self._real_time:
            raise UserError(f"This server takes no {wire.REMAINING}. Start it with --real-time.")
        return request, self._batcher.submit(request)
