"""Every key of a checkpoint's `manifest.json`. Released checkpoints have these, so none may be renamed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

FORMAT = "trainbook"
FORMAT_VERSION = 1


class StoredShape(TypedDict):
    """The `BatchShape` that a policy was trained in."""

    cameras: list[str]
    prompt_length: int
    action_horizon: int
    action_tokens: int


class StoredPlan(TypedDict):
    """How a language model shared the device's memory."""

    micro_batch_tokens: int
    recompute: bool
    cache_tokens: int


class StoredTally(TypedDict):
    """What the loop had counted since its last row of metrics."""

    sums: dict[str, tuple[float, int]]
    skipped: int
    skipped_in_a_row: int
    owes_row: bool


class Link(TypedDict, total=False):
    """One stage in the history of some weights: a `run` up to a `step`, or the `source` of another tool's weights.

    Attributes:
        datasets: The files, folders or simulators that the run learned from.
        sha256: The digest of the weights that the next stage started from.
    """

    run: str
    step: int
    source: str
    datasets: list[str]
    data_fingerprint: str
    commit: str | None
    has_uncommitted_changes: bool
    sha256: str


class Facts(TypedDict, total=False):
    """What a resume or a server needs to know of the run.

    Attributes:
        data_fingerprint: A hash of the content of the data, or of a simulator's tasks.
        asset_id: The name of a policy's statistics.
        reference_sha256: A hash of the weights that a language model started from.
        prompt_rules: The version of the rules by which a language model's prompts are read. Left out, it is 1.
        progress: What the algorithm knows beyond the step number. Left out if there is nothing.
        lineage: The stages that have led to these weights, oldest first. The last is this run's, and has no step.
        code: The digests of the user's code, by path. Left out if there is none.
        transform_probes: A few inputs of the user's transforms, with their outputs.
    """

    data_fingerprint: str
    asset_id: str
    batch_shape: StoredShape
    micro_batch_size: int
    reference_sha256: str
    prompt_rules: int
    plan: StoredPlan
    tally: StoredTally
    progress: Mapping[str, Any]
    lineage: list[Link]
    code: dict[str, str]
    transform_probes: list[dict[str, Any]]


class Manifest(Facts):
    """The whole of `manifest.json`.

    Attributes:
        files: The `file_record` of every file that is no array, by path.
        arrays: The shape, the type and the slices' checksums of each array, by tree and path.
        sha256: The `checksum` of all the rest.
    """

    format: str
    format_version: int
    step: int
    files: dict[str, dict[str, Any]]
    arrays: dict[str, dict[str, dict[str, Any]]]
    sha256: str


def stored(keys: type, value: object) -> Any:
    """The attributes of `value` that the `TypedDict` `keys` lists. A renamed attribute then fails loudly."""
    return {key: getattr(value, key) for key in keys.__annotations__}


def checksum(manifest: Mapping[str, Any]) -> str:
    content = {name: value for name, value in manifest.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_record(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
