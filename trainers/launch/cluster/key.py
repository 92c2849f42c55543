"""The secret by which the nodes of a launch know each other. It lies on their shared storage, and is never sent."""

import contextlib
import hmac
import secrets
import time
from pathlib import Path

import attrs

from robots.errors import UserError
from robots.files import nearest_existing

_SHOWS_WITHIN_SECONDS = 10  # a network file system may take some to show a new file


@attrs.frozen
class Key:
    """A secret in a file that only the run's user can read."""

    file: Path
    _secret: str = attrs.field(repr=False)

    @classmethod
    def create(cls, run: Path) -> "Key":
        """Write a new key into the run's folder or, since preflight has yet to pass, the nearest that exists."""
        key = cls(nearest_existing(run) / f".{secrets.token_hex(8)}.key", secrets.token_hex(32))
        try:
            key.file.touch(0o600, exist_ok=False)
            key.file.write_text(key._secret)
        except OSError as error:
            raise UserError(
                f"Node 0 cannot write in {key.file.parent}: {error.strerror}. Pass another --checkpoint-base-dir or "
                "--run-dir."
            ) from error
        return key

    @classmethod
    def find(cls, run: Path, name: str) -> "Key":
        """Read the key that node 0 has written under `name`."""
        deadline = time.monotonic() + _SHOWS_WITHIN_SECONDS
        while time.monotonic() < deadline:
            # From the top, since NFS would remember for a while that the run's folder is missing.
            for file in (folder / f".{Path(name).name}.key" for folder in (*reversed(run.parents), run)):
                with contextlib.suppress(OSError):
                    return cls(file, file.read_text())
            time.sleep(0.2)
        raise UserError(
            f"This node cannot read the key that node 0 has written at {run} or above it. Pass --checkpoint-base-dir "
            "or --run-dir on storage that all nodes share, and run all as one user."
        )

    @property
    def name(self) -> str:
        return self.file.stem.removeprefix(".")

    @property
    def ray_token(self) -> str:
        return self._sign("Ray's token")

    def answer(self, challenge: str) -> str:
        """The proof of having read the key. It fits no other challenge."""
        return self._sign(f"The answer to {challenge}")

    def _sign(self, text: str) -> str:
        return hmac.new(self._secret.encode(), text.encode(), "sha256").hexdigest()
