"""Tells a failure of the storage from damage to a checkpoint. Only damage may send a run back to an older one."""

import errno
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from robots.errors import UserError

_PAUSES = (0.5, 2, 5)  # seconds before each further try
_OF_THE_CONTENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)

Result = TypeVar("Result")


def error_number(error: BaseException) -> int | None:
    """The system's error number of an `OSError`, of an error that wraps one, or of one of tensorstore's."""
    if isinstance(cause := error.__cause__ or error, OSError):
        return cause.errno
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return int(code[1]) if code else None


def patiently(read: Callable[[], Result], place: Path) -> Result:
    """Call `read`, and try again while the storage fails. If that lasts, raise an `OSError`.

    Errors that are about the content of `place` pass through.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return read()
        except (OSError, UserError, ValueError) as error:
            if (number := error_number(error)) is None or number in _OF_THE_CONTENT:
                raise
            if (pause := next(pauses, None)) is None:
                raise OSError(
                    f"Cannot read {place}: {os.strerror(number)}. That is a fault of the storage or its permissions, "
                    "and no damage. Mend it, and run the command again."
                ) from error
        time.sleep(pause)
