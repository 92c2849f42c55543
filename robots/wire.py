"""Packs and unpacks openpi's messages: msgpack, in which NumPy's arrays and scalars are maps with binary keys.

openpi-client has this codec too, but it requires NumPy 1 and sets no limits on what a client sends.
"""

import math
import re
from typing import Any

import msgpack
import numpy as np

from robots.errors import DataError

REMAINING, DELAY = "remaining_actions", "delay_steps"
"""The keys under which a request holds the robot's unused actions, and how many of them will pass before the answer."""

BUSY = "The server has too many requests waiting. Ask again, or raise its --max-queue."

_PLAIN_TYPE = re.compile(r"[<>|=]?[biufSU]\d{1,7}")
_MOST_ENTRIES, _MOST_ITEMS, _MOST_CONTAINERS = 1_000, 100_000, 1_000_000


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_as_map)


def unpack(data: bytes) -> Any:
    containers = 0

    def counted(container: Any) -> Any:
        """Limit the number of lists and maps, since an empty list is one byte on the wire and 60 in memory."""
        nonlocal containers
        if (containers := containers + 1) > _MOST_CONTAINERS:
            raise DataError(f"The message has over {_MOST_CONTAINERS:,} lists and maps. Send pictures as NumPy arrays.")
        return _from_map(container) if isinstance(container, dict) else container

    try:
        return msgpack.unpackb(
            data, object_hook=counted, list_hook=counted, max_map_len=_MOST_ENTRIES, max_array_len=_MOST_ITEMS
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or "it is malformed, or nested too deeply"
        raise DataError(
            f"The message is not an observation in msgpack: {cause}. Pack it as openpi-client does."
        ) from None


def _as_map(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise TypeError(f"cannot send a {type(value).__name__}")


def _from_map(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
        return fields
    name, data, shape = fields.get(b"dtype"), fields.get(b"data"), fields.get(b"shape")
    if not isinstance(name, str) or not _PLAIN_TYPE.fullmatch(name):
        raise DataError(f"An array's dtype must be of numbers or text, such as '<f4' or '|u1', not {name!r:.40}.")
    dtype = np.dtype(name)
    if b"__npgeneric__" in fields:
        try:
            if isinstance(data, str | bytes) == (dtype.kind in "SU") and np.isscalar(data):
                return dtype.type(data)
        except (OverflowError, UnicodeError):
            pass
        raise DataError(f"{data!r:.40} is not a scalar of dtype {name}.")
    if not isinstance(shape, list) or len(shape) > 8 or not all(type(size) is int and size >= 0 for size in shape):
        raise DataError(f"An array's shape must be a few whole numbers, not {shape!r:.40}.")
    needed = math.prod(shape) * dtype.itemsize
    if not isinstance(data, bytes) or len(data) != needed or not dtype.itemsize:
        raise DataError(f"An array of shape {shape} and dtype {name} needs {needed} bytes of binary data.")
    return np.frombuffer(data, dtype).reshape(shape)
