"""A LeRobot dataset's `meta` folder, in one form for v2.0, v2.1 and v3.0."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from robots.datasets import parquet
from robots.datasets.episodes import chosen_indices
from robots.errors import DataError, Findings
from robots.files import read_json, read_json_lines

INFO = "meta/info.json"


@attrs.frozen
class Feature:
    """A column, or a camera's video. `names` has one name for each value, or is None."""

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@attrs.frozen
class Clip:
    """Where an episode lies in a video file."""

    file: str
    start_seconds: float
    end_seconds: float | None


@attrs.frozen
class Episode:
    """One episode in a dataset's metadata. `task` is empty unless the episode has exactly one task."""

    index: int
    length: int
    task: str
    data_file: str
    clips: Mapping[str, Clip]


@attrs.frozen
class Metadata:
    """What a LeRobot dataset's `meta` folder says: its features, episodes and tasks."""

    root: Path
    fps: float
    robot_type: str | None
    features: Mapping[str, Feature]
    episodes: Sequence[Episode]
    tasks: Mapping[int, str]

    def choose(self, included: Collection[int], excluded: Collection[int]) -> "Metadata":
        """The metadata with only the included episodes, or all if none is, less the excluded ones.

        Both are by `episode_index`.
        """
        kept = chosen_indices(self.root, {episode.index for episode in self.episodes}, included, excluded)
        return attrs.evolve(self, episodes=[episode for episode in self.episodes if episode.index in kept])


def read_metadata(root: Path, findings: Findings | None = None) -> Metadata:
    """Read a dataset's `meta` folder.

    Counts and splits in `info.json` are often wrong, so they are not read: the episode table decides.

    Args:
        findings: Takes the lack of episodes as a problem, so that the features can still be checked.
    """
    info = read_json(root / INFO)
    try:
        version = str(info["codebase_version"])
        if not version.lstrip("v").startswith(("2.", "3.")):
            raise DataError(f"{root} has LeRobot format {version}. Convert it to v2.0, v2.1 or v3.0 with lerobot.")
        features = {key: _feature(description) for key, description in info["features"].items()}
        videos = [key for key, feature in features.items() if feature.dtype == "video"]
        v3 = version.lstrip("v").startswith("3.")
        rows = _table(root, "episodes", "episodes/*/*.parquet", prefer_parquet=v3)
        episodes = sorted(
            (_episode(row, info, videos) for row in rows if int(row["length"])), key=lambda item: item.index
        )
        tasks = dict(map(_task, _table(root, "tasks", "tasks.parquet", prefer_parquet=v3)))
        fps = float(info["fps"])
    except KeyError as error:
        raise DataError(f"The metadata in {root / 'meta'} lacks {error}. Export the dataset again.") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"The metadata in {root / 'meta'} is not LeRobot's: {error}. Export the dataset again."
        ) from error
    if not episodes:
        problem = (
            f"{root} has no episodes in meta/episodes.jsonl or under meta/episodes/, and its info.json counts "
            f"{info.get('total_episodes', 'none')}. Copy the whole dataset, or record some."
        )
        if findings is None:
            raise DataError(problem)
        findings.add(problem)
    return Metadata(root, fps, info.get("robot_type"), features, episodes, tasks)


def _feature(description: Mapping[str, Any]) -> Feature:
    shape = tuple(map(int, description.get("shape") or ()))
    names = _flat_names(description.get("names"))
    usable = len(set(names)) == len(names) == math.prod(shape)
    return Feature(str(description["dtype"]), shape, tuple(names) if usable else None)


def _flat_names(names: Any) -> list[str]:
    """A feature's names as one list. They come as a list, a list in a list, lists in a dict, positions, or null."""
    if isinstance(names, dict):
        positions = all(isinstance(value, int) for value in names.values())
        return sorted(names, key=names.__getitem__) if positions else _flat_names(list(names.values()))
    if isinstance(names, list):
        return [name for item in names for name in _flat_names(item)]
    return [] if names is None else [str(names)]


def _table(root: Path, name: str, pattern: str, *, prefer_parquet: bool) -> list[dict[str, Any]]:
    """Read a metadata table from where its version keeps it, or else from the other's place: exports mix the two."""
    lines, files = root / "meta" / f"{name}.jsonl", sorted((root / "meta").glob(pattern))
    if files and (prefer_parquet or not lines.exists()):
        wanted = [[column for column in parquet.columns(file) if not column.startswith("stats/")] for file in files]
        return [
            row for file, columns in zip(files, wanted, strict=True) for row in parquet.read(file, columns).to_pylist()
        ]
    return read_json_lines(lines) if lines.exists() else []


def _task(row: Mapping[str, Any]) -> tuple[int, str]:
    return int(row["task_index"]), str(
        row["__index_level_0__" if "__index_level_0__" in row and "task" not in row else "task"] or ""
    )


def _episode(row: Mapping[str, Any], info: Mapping[str, Any], videos: Sequence[str]) -> Episode:
    index = int(row["episode_index"])
    own_chunk, own_file = divmod(index, int(info.get("chunks_size") or 1000))

    def path(template: str, prefix: str, **extra: str) -> str:
        chunk, file = int(row.get(f"{prefix}/chunk_index", own_chunk)), int(row.get(f"{prefix}/file_index", own_file))
        return template.format(
            episode_index=index, chunk_index=chunk, episode_chunk=chunk, file_index=file, episode_file=file, **extra
        )

    clips = {
        key: Clip(
            path(info["video_path"], f"videos/{key}", video_key=key),
            float(row.get(f"videos/{key}/from_timestamp") or 0),
            row.get(f"videos/{key}/to_timestamp"),
        )
        for key in videos
        if info.get("video_path")
    }
    tasks = _flat_names(row.get("tasks"))
    return Episode(
        index, int(row["length"]), tasks[0] if len(tasks) == 1 else "", path(info["data_path"], "data"), clips
    )
