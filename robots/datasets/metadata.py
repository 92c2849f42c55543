"""A LeRobot dataset's `meta` folder, in one form for v2.0, v2.1 and v3.0."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from robots.datasets import parquet, tables
from robots.datasets.episodes import chosen_indices
from robots.errors import DataError, Findings, abridged
from robots.files import read_json, read_json_lines

log = logging.getLogger(__name__)

INFO = "meta/info.json"


@attrs.frozen
class Feature:
    """A column, or a camera's video. For a column of numbers, the rows decide the type and the shape.

    Attributes:
        names: One name for each value, or None.
        declared_width: The number of values that `info.json` gives, if it gives one.
        is_depth: Whether `info.json` marks the camera as a depth map.
    """

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    declared_width: int | None = None
    is_depth: bool = False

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
    """What a LeRobot dataset's `meta` folder says: its features, episodes and tasks.

    Attributes:
        contradictions: Where it says two things, and the rows cannot tell which is right. Each has its fix.
    """

    root: Path
    fps: float
    robot_type: str | None
    features: Mapping[str, Feature]
    episodes: Sequence[Episode]
    tasks: Mapping[int, str]
    contradictions: Sequence[str] = ()

    def choose(self, included: Collection[int], excluded: Collection[int]) -> "Metadata":
        """The metadata with only the included episodes, or all if none is, less the excluded ones.

        Both are by `episode_index`.
        """
        kept = chosen_indices(self.root, {episode.index for episode in self.episodes}, included, excluded)
        return attrs.evolve(self, episodes=[episode for episode in self.episodes if episode.index in kept])


def read_metadata(root: Path, findings: Findings | None = None) -> Metadata:
    """Read a dataset's `meta` folder.

    The rows are the truth: they decide each column's type and width, and which file an episode is in. The episode table
    decides which episodes there are. Where the counts in `info.json` or the files disagree with it, that is a warning.

    Args:
        findings: Takes the lack of episodes as a problem, so that the features can still be checked.
    """
    if str(root) != str(root).encode(errors="replace").decode():
        raise DataError(f"The path {str(root)!a} is not UTF-8, which the parquet reader needs. Rename the folder.")
    info = read_json(root / INFO)
    try:
        version = str(info["codebase_version"])
        if not version.lstrip("v").startswith(("2.", "3.")):
            raise DataError(f"{root} has LeRobot format {version}. Convert it to v2.0, v2.1 or v3.0 with lerobot.")
        declared = {key: value for key, value in info["features"].items() if isinstance(value, dict)}
        videos = [key for key, description in declared.items() if description.get("dtype") == "video"]
        v3 = version.lstrip("v").startswith("3.")
        rows = _table(root, "episodes", "episodes/*/*.parquet", prefer_parquet=v3)
        listed = [_episode(row, info, videos) for row in rows if int(row["length"])]
        texts = list(dict.fromkeys(map(_task, _table(root, "tasks", "tasks.parquet", prefer_parquet=v3))))
        fps, shares_files = float(info["fps"]), "episode_index" not in info["data_path"]
    except KeyError as error:
        raise DataError(f"The metadata in {root / 'meta'} lacks {error}. Export the dataset again.") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"The metadata in {root / 'meta'} is not LeRobot's: {error}. Export the dataset again."
        ) from error
    episodes = _located(root, _without_repeats(root, listed), shares_files=shares_files)
    if not episodes:
        problem = (
            f"{root} has no episodes in meta/episodes.jsonl or under meta/episodes/, and its info.json counts "
            f"{info.get('total_episodes', 'none')}. Copy the whole dataset, or record some."
        )
        if findings is None:
            raise DataError(problem)
        findings.add(problem)
    elif (counted := info.get("total_episodes")) not in (None, len(episodes), len(rows)):
        log.warning("%s lists %d episodes, which are used, and its info.json counts %s.", root, len(episodes), counted)

    stored = tables.numeric_columns(root / episode.data_file for episode in episodes)
    features = {key: _feature(declared.get(key, {}), stored.get(key)) for key in {**declared, **stored}}
    contradictions = [
        f"The tasks under {root / 'meta'} have the index {index} for several texts: "
        f"{abridged([repr(text) for own, text in texts if own == index])}. Keep the one that its rows mean."
        for index, count in Counter(index for index, _ in texts).items()
        if count > 1
    ]
    return Metadata(root, fps, info.get("robot_type"), features, episodes, dict(texts), contradictions)


def _without_repeats(root: Path, listed: Sequence[Episode]) -> list[Episode]:
    """The episodes in the order of their indices. One that is listed twice alike counts once."""
    episodes: dict[int, Episode] = {}
    for episode in listed:
        if episodes.setdefault(episode.index, episode) != episode:
            raise DataError(
                f"{root / 'meta'} describes episode {episode.index} twice, in different ways. Remove the wrong one, or "
                "renumber the episodes."
            )
    if len(episodes) < len(listed):
        log.warning("%s lists %d episodes twice. Each is used once.", root / "meta", len(listed) - len(episodes))
    return [episodes[index] for index in sorted(episodes)]


def _located(root: Path, episodes: list[Episode], *, shares_files: bool) -> list[Episode]:
    """The episodes, each with the file that really holds its rows. Conversions and merges leave stale file indices."""
    files = {file.relative_to(root).as_posix() for file in root.glob("data/**/*.parquet")}
    # Where each episode has a file of its own, only the files that none claims need a look.
    lengths = tables.episode_lengths(root, files if shares_files else files - {own.data_file for own in episodes})
    located = []
    for episode in episodes:
        holders = [file for file, length in lengths.pop(episode.index, {}).items() if length == episode.length]
        is_stale = len(holders) == 1 and (shares_files or episode.data_file not in files)
        located.append(attrs.evolve(episode, data_file=holders[0]) if is_stale else episode)
    if moved := [str(old.index) for old, new in zip(episodes, located, strict=True) if old != new]:
        log.warning("%s names the wrong data file for episode %s. Going by the rows.", root / "meta", abridged(moved))
    if lengths and episodes:
        unlisted = abridged([str(index) for index in sorted(lengths)])
        log.warning(
            "%s has rows of episode %s, which its meta folder does not list. They are left out.", root, unlisted
        )
    return located


def _feature(description: Mapping[str, Any], stored_width: int | None) -> Feature:
    dtype, shape, width = str(description.get("dtype")), tuple[int, ...](), None
    with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):  # a varying length is declared as null
        shape = tuple(map(int, description["shape"]))
        width = math.prod(shape) if min(shape, default=1) > 0 else None
    if stored_width is not None and dtype not in ("image", "video"):
        dtype, shape = "float32", shape if width == stored_width else (stored_width,)
    names = _flat_names(description.get("names"))
    usable = len(set(names)) == len(names) == math.prod(shape)
    notes = description.get("info") or description.get("video_info")
    is_depth = isinstance(notes, dict) and any(value for key, value in notes.items() if key.endswith("is_depth_map"))
    return Feature(dtype, shape, tuple(names) if usable else None, width, is_depth)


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

    # What is null here is missed only if it is needed: the rows show their file, and a camera may be unused.
    clips, data_file = dict[str, Clip](), info["data_path"]
    with contextlib.suppress(TypeError, ValueError):
        data_file = path(data_file, "data")
    for key in videos if info.get("video_path") else ():
        with contextlib.suppress(TypeError, ValueError):
            start, end = (row.get(f"videos/{key}/{name}_timestamp") for name in ("from", "to"))
            file, is_known = path(info["video_path"], f"videos/{key}", video_key=key), math.isfinite(start or 0)
            clip = Clip(file, float(start or 0), end if end is None or math.isfinite(end) else None)
            clips |= {key: clip} if is_known else {}
    tasks = _flat_names(row.get("tasks"))
    return Episode(index, int(row["length"]), tasks[0] if len(tasks) == 1 else "", data_file, clips)
