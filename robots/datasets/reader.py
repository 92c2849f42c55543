"""The frames of a LeRobot dataset, by row."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from robots.datasets import parquet
from robots.datasets.embedded import EmbeddedPictures
from robots.datasets.episodes import Episodes
from robots.datasets.layout import Layout
from robots.datasets.metadata import Episode, Metadata
from robots.datasets.video import VideoFrames
from robots.errors import DataError, Findings, abridged

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)


class Dataset(Episodes):
    """A LeRobot dataset. It decodes a picture only when that is asked for."""

    def __init__(self, metadata: Metadata, layout: Layout) -> None:
        self.metadata, self.layout = metadata, layout
        self.robot, self.root, self.cameras = layout.robot, metadata.root, layout.cameras
        self.indices = [episode.index for episode in metadata.episodes]
        self.episode_bounds = np.cumsum([0, *(episode.length for episode in metadata.episodes)])
        self._first_row_in_file = np.zeros(len(metadata.episodes), np.int64)
        self._task_numbers = np.zeros(len(self), np.int32)
        self._embedded, self._videos = EmbeddedPictures(), VideoFrames()
        self.state, self.actions, self.tasks = self._read_numbers()
        self.check_finite()

    def picture(self, camera: str, row: int) -> np.ndarray:
        """Decode a picture. An episode's row k is its video's frame k: timestamps drift, and positions do not."""
        position, frame = self.locate(row)
        episode = self.metadata.episodes[position]
        if self.metadata.features[camera].dtype == "video":
            clip = episode.clips[camera]
            return self._videos.frame(self.root / clip.file, clip.start_seconds, frame)
        return self._embedded.picture(
            self.root, episode.data_file, camera, int(self._first_row_in_file[position]) + frame
        )

    def is_deep(self, camera: str) -> bool:
        """Whether a camera has one channel of more than 8 bits, as a depth map has. `picture` loses its range."""
        first = self.metadata.episodes[0]
        if self.metadata.features[camera].dtype == "video":
            bits, *more = self._videos.bits(self.root / first.clips[camera].file)
            return bits > 8 and not more
        image = self._embedded.image(self.root, first.data_file, camera, int(self._first_row_in_file[0]))
        return image.mode.startswith(("I", "F"))

    def clip_identity(self, camera: str, episode: int) -> tuple:
        described = self.metadata.episodes[episode]
        clip = described.clips.get(camera)
        source = (self.root / (clip.file if clip else described.data_file)).resolve()
        status = source.stat()
        return str(source), status.st_size, status.st_mtime_ns, camera, described.index, described.length, clip

    def _read_numbers(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        episodes, layout = self.metadata.episodes, self.layout
        by_file = defaultdict(list)
        for position, episode in enumerate(episodes):
            by_file[episode.data_file].append(position)

        findings = Findings(DataError)
        parts: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        tasks: dict[str, int] = {}
        disputed: list[str] = []
        for file, positions in by_file.items():
            with findings.check():
                path = self.root / file
                table = parquet.read(path, layout.state_keys + layout.action_keys, ("episode_index", "task_index"))
                state = self._joined(table, layout.state_keys, layout.state_picks, file)
                actions = self._joined(table, layout.action_keys, layout.action_picks, file)
                owners, task_indices = (self._integers(table, name, file) for name in ("episode_index", "task_index"))
                for position in positions:
                    episode = episodes[position]
                    rows = self._rows_of(episode, owners, len(table), alone=len(positions) == 1)
                    self._first_row_in_file[position] = rows.start
                    parts[position] = state[rows], actions[rows]
                    texts = self._task_texts(episode, None if task_indices is None else task_indices[rows])
                    if episode.task.strip() and episode.task not in texts:
                        disputed.append(f"episode {episode.index} is {episode.task!r}, and its rows {texts[0]!r}")
                    start, stop = self.episode_bounds[position : position + 2]
                    self._task_numbers[start:stop] = [tasks.setdefault(text, len(tasks)) for text in texts]
        findings.raise_if_any()
        if disputed:
            log.warning("The tasks of %s disagree: %s. Going by the rows.", self.root, abridged(disputed, 2))
        state, actions = map(np.concatenate, zip(*(parts[position] for position in sorted(parts)), strict=True))
        return state, actions, list(tasks)

    def _joined(self, table: "pa.Table", keys: Sequence[str], picks: Sequence[int] | None, file: str) -> np.ndarray:
        features = self.metadata.features
        values = np.hstack([parquet.matrix(table, key, features[key].width, self.root / file) for key in keys])
        return values if picks is None else values[:, list(picks)]

    def _integers(self, table: "pa.Table", name: str, file: str) -> np.ndarray | None:
        if name not in table.column_names:
            return None
        return parquet.matrix(table, name, 1, self.root / file)[:, 0].astype(np.int64)

    def _rows_of(self, episode: Episode, owners: np.ndarray | None, num_rows: int, *, alone: bool) -> slice:
        """The episode's rows in its file. An episode that has the file to itself may have been renumbered since."""
        rows = np.flatnonzero(owners == episode.index) if owners is not None else np.arange(0)
        if alone and not rows.size:
            rows = np.arange(num_rows)
        if len(rows) != episode.length or rows[-1] - rows[0] + 1 != episode.length:
            raise DataError(
                f"Episode {episode.index} should be {episode.length} consecutive rows of "
                f"{self.root / episode.data_file}, which has {len(rows)} for it. Correct its length under "
                "meta/."
            )
        return slice(rows[0], rows[-1] + 1)

    def _task_texts(self, episode: Episode, task_indices: np.ndarray | None) -> list[str]:
        """The task of each of an episode's rows. The episode's own task stands in where a row's cannot be looked up."""
        if task_indices is None:
            return [episode.task] * episode.length
        return [self.metadata.tasks.get(index, episode.task) for index in task_indices.tolist()]
