"""Turns the paths, URLs and Hub ids in a config into local paths.

Each function returns None for something that would have to be downloaded, unless it is told to `fetch` it.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from registry import places
from robots.datasets.metadata import INFO
from trainers.system.assets import gcs, hub
from trainers.system.assets.sources import AssetError, is_hub_id, is_offline, not_here

_HUB_URL = re.compile(r"hf://(?P<repo>(datasets/)?[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<path>.*))?")


def resolve(source: str, *, fetch: bool, inside: str = "", only: Sequence[str] = ()) -> Path | None:
    """Find a file or folder.

    Args:
        source: A path, `gs://bucket/path`, a Hub id, or `hf://[datasets/]owner/name[@revision][/path]`.
        inside: A path within `source`. Only that part is found or downloaded.
        only: Name patterns. From a folder on the Hub, only matching files directly in it are downloaded.
    """
    source = places.located(source)
    url = source.replace("s3://openpi-assets/", "gs://openpi-assets/", 1)
    if url.startswith("gs://"):
        return gcs.resolve(f"{url.rstrip('/')}/{inside}".rstrip("/"), fetch=fetch)
    if match := _HUB_URL.fullmatch(f"hf://{source}" if is_hub_id(source) else source):
        path = "/".join(filter(None, [*(match["path"] or "").split("/"), inside]))
        return hub.resolve_model_files(
            match["repo"], match["revision"] and unquote(match["revision"]), path, only, fetch=fetch
        )
    if "://" in source:
        raise AssetError(f"{source} is not a path, a gs:// URL or a Hub id. Download it, and give its path.")
    local = Path(source).expanduser() / inside
    if not local.exists():
        raise AssetError(f"{local.absolute()} does not exist. Give an existing path, a gs:// URL or a Hub id.")
    return local


def at_revision(source: str, revision: str | None) -> str:
    """Return a source on the Hub as an `hf://` URL that names `revision`, and any other source unchanged."""
    match = _HUB_URL.fullmatch(f"hf://{source}" if is_hub_id(source) else source)
    if not (match and revision):
        return source
    if match["revision"] not in (None, revision):
        raise AssetError(f"{source} names another revision than {revision}. Give the revision once.")
    return f"hf://{match['repo']}@{quote(revision, safe='')}/{match['path'] or ''}".rstrip("/")


def resolve_dataset(repo_id: str, revision: str | None, *, fetch: bool) -> Path | None:
    """Find a dataset at a path, where lerobot keeps it, or on the Hub."""
    given, home = Path(places.located(repo_id)).expanduser(), lerobot_home()
    # A pinned revision gets a folder of its own: the plain one holds whichever was downloaded first.
    kept = home / (f"{repo_id}@{revision.replace('/', '--')}" if revision else repo_id)
    candidates = [given] if given.is_absolute() or repo_id.startswith(".") else [given, kept]
    if is_hub_id(repo_id):
        candidates += hub.cached_datasets(home / "hub", repo_id, revision)
    if found := next((folder for folder in candidates if (folder / INFO).is_file()), None):
        return found

    if not is_hub_id(repo_id) or kept.exists():
        tried = " or ".join(str(folder.absolute()) for folder in candidates)
        raise AssetError(f"There is no {INFO} in {tried}. Give --data.repo-id the folder that holds meta/ and data/.")
    if is_offline():
        raise not_here(f"The dataset {repo_id}", kept)
    return hub.download_dataset(repo_id, revision, kept) if fetch else None


def lerobot_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    default = Path(os.environ.get("HF_HOME") or cache / "huggingface") / "lerobot"
    return Path(os.environ.get("HF_LEROBOT_HOME") or default).expanduser()
