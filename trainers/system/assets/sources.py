"""Tells a path from a Hub id, and says whether the network may be used."""

import os
import re
from pathlib import Path

from robots.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class AssetError(UserError):
    """A file or folder that a config names is missing, cannot be downloaded, or fails its checksums."""


def looks_like_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


def is_hub_id(text: str) -> bool:
    """Whether `text` is a Hub id. `owner/name` is a path if a folder `owner` exists, so typos in paths stay local."""
    return looks_like_hub_id(text) and not Path(text).parent.exists()


def is_offline() -> bool:
    """Whether `HF_HUB_OFFLINE` is set. It is read here because the Hub's client is slow to import."""
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "TRUE", "YES")


def not_here(source: str, expected: object) -> AssetError:
    return AssetError(
        f"{source} is not at {expected}, and HF_HUB_OFFLINE forbids downloading it. Run `trainbook fetch` on a machine "
        f"with a network and copy it there, or give a local path."
    )
