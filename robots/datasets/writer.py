"""Writes episodes as a LeRobot v3.0 dataset."""

import collections
import io
import itertools
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from robots.datasets.metadata import INFO
from robots.datasets.video import write_video
from robots.files import new_folder, write_bytes, write_json

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_PER_CHUNK = 1000
_ROWS_PER_GROUP = 64  # a picture is read along with the rest of its group
_TASK_COLUMN = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
_INDEXED_BY_TASK = {"pandas": json.dumps({"index_columns": ["task"], "columns": [_TASK_COLUMN]})}  # as LeRobot reads it


@attrs.frozen
class Clip:
    """An episode's pictures as a video file, which is small enough to send between processes, and a `few` of them."""

    content: bytes
    few: np.ndarray

    @classmethod
    def of(cls, frames: np.ndarray, fps: float) -> "Clip":
        with tempfile.TemporaryDirectory() as folder:
            write_video(file := Path(folder, "clip.mp4"), list(frames), fps)
            return cls(file.read_bytes(), _few(frames).copy())


@attrs.frozen
class Recording:
    """One episode: numbers [frames, width] and uint8 pictures [frames, height, width, 3], by column.

    Pictures may also be a `Clip`, in a dataset of videos with one episode in each file.
    """

    task: str
    numbers: Mapping[str, np.ndarray]
    pictures: Mapping[str, Any]

    def __len__(self) -> int:
        return len(next(iter(self.numbers.values())))


def write_dataset(
    root: Path,
    recordings: Iterable[Recording],
    *,
    fps: float,
    robot_type: str,
    names: Mapping[str, Sequence[str]],
    video: bool = False,
    episodes_per_file: int = 500,
) -> None:
    """Create `root`, whole or not at all. Pictures go into videos, or else into the parquet files as PNG."""
    episodes: list[dict[str, Any]] = []
    tasks: dict[str, int] = {}
    values: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    remaining = iter(recordings)
    with new_folder(root) as folder:
        for number in itertools.count():
            if not (group := list(itertools.islice(remaining, episodes_per_file))):
                break
            example = group[0]
            chunk, file = divmod(number, _FILES_PER_CHUNK)
            _write_files(folder, group, {"chunk_index": chunk, "file_index": file}, episodes, tasks, fps, video)
            for key in example.numbers:
                values[key] += [recording.numbers[key] for recording in group]
            for key, pictures in example.pictures.items():
                values[key].append(_few(pictures)[:, ::8, ::8].reshape(-1, 3, 1, 1) / 255)

        _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
        texts = pa.table({"task_index": list(tasks.values()), "task": list(tasks)}, metadata=_INDEXED_BY_TASK)
        _write_table(folder / "meta/tasks.parquet", texts)
        write_json(folder / "meta/stats.json", {key: _statistics(np.concatenate(own)) for key, own in values.items()})
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "total_episodes": len(episodes),
            "total_frames": episodes[-1]["dataset_to_index"],
            "total_tasks": len(tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "fps": fps,
            "splits": {"train": f"0:{len(episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if video else None,
            "features": _features(example, names, video),
        }
        write_json(folder / INFO, info)


def _write_files(
    folder: Path,
    group: Sequence[Recording],
    place: Mapping[str, int],
    episodes: list[dict[str, Any]],
    tasks: dict[str, int],
    fps: float,
    video: bool,
) -> None:
    """Write one data file and its videos, and add their episodes and tasks to the tables."""
    cameras = list(group[0].pictures)
    file_start = start = episodes[-1]["dataset_to_index"] if episodes else 0
    rows = []
    for recording in group:
        frames, stop = np.arange(len(recording)), start + len(recording)
        rows.append(
            {
                "timestamp": (frames / fps).astype(np.float32),
                "frame_index": frames,
                "episode_index": np.full_like(frames, len(episodes)),
                "index": start + frames,
                "task_index": np.full_like(frames, tasks.setdefault(recording.task, len(tasks))),
            }
        )
        episode = {"episode_index": len(episodes), "tasks": [recording.task], "length": len(recording)}
        episode |= {"dataset_from_index": start, "dataset_to_index": stop}
        episode |= {f"data/{name}": value for name, value in place.items()}
        episode |= {f"meta/episodes/{name}": 0 for name in place}
        clip = {**place, "from_timestamp": (start - file_start) / fps, "to_timestamp": (stop - file_start) / fps}
        episodes.append(episode | {f"videos/{key}/{name}": clip[name] for key in cameras if video for name in clip})
        start = stop

    columns: dict[str, Any] = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    for key in group[0].numbers:
        values = np.concatenate([recording.numbers[key] for recording in group]).astype(np.float32)
        width = values.shape[1]
        columns[key] = values[:, 0] if width == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), width)
    for key in cameras:
        file, clips = folder / _VIDEO_PATH.format(video_key=key, **place), [own.pictures[key] for own in group]
        match clips:
            case [Clip(content)]:
                write_bytes(file, content)
            case _ if video:
                write_video(file, list(itertools.chain(*clips)), fps)
            case _:
                columns[key] = [{"bytes": _png(picture), "path": ""} for picture in itertools.chain(*clips)]
    _write_table(folder / _DATA_PATH.format(**place), pa.table(columns), _ROWS_PER_GROUP)


def _features(example: Recording, names: Mapping[str, Sequence[str]], video: bool) -> dict[str, Any]:
    features: dict[str, Any] = {
        key: {
            "dtype": "video" if video else "image",
            "shape": _few(value).shape[1:],
            "names": ["height", "width", "channels"],
        }
        for key, value in example.pictures.items()
    }
    for key, value in example.numbers.items():
        features[key] = {"dtype": "float32", "shape": value.shape[1:], "names": names.get(key)}
    for key in ("timestamp", "frame_index", "episode_index", "index", "task_index"):
        features[key] = {"dtype": "float32" if key == "timestamp" else "int64", "shape": [1], "names": None}
    return features


def _few(pictures: np.ndarray | Clip) -> np.ndarray:
    return pictures.few if isinstance(pictures, Clip) else pictures[:: -(-len(pictures) // 3)]


def _statistics(values: np.ndarray) -> dict[str, Any]:
    """What LeRobot normalises a column by. trainbook computes its own."""
    rows = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    found = {name: getattr(rows, name)(axis=0) for name in ("min", "max", "mean", "std")}
    found |= {f"q{percent:02}": np.percentile(rows, percent, axis=0) for percent in (1, 10, 50, 90, 99)}
    return {name: value.tolist() for name, value in found.items()} | {"count": [len(rows)]}


def _write_table(path: Path, table: pa.Table, rows_per_group: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=rows_per_group)


def _png(picture: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(picture).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()
