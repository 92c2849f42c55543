"""Reads video frames by position, and writes videos. PyAV is imported on first use, so other datasets do without it."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from robots.datasets.parquet import unreadable
from robots.errors import DamagedPictureError, DataError, UserError

_OPEN_FILES = 32


def _pyav() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise UserError("Videos need PyAV. Run `pip install av`.") from error
    return av


class VideoFrames:
    """Random access to the frames of many files, of which the recent ones stay open."""

    def __init__(self) -> None:
        self._open: OrderedDict[Path, _Decoder] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def bits(self, path: Path) -> list[int]:
        """The bits of each channel of a video's pixels."""
        with _pyav().open(str(path)) as container:
            return [channel.bits for channel in container.streams.video[0].format.components]

    def frame(self, path: Path, start_seconds: float, position: int) -> np.ndarray:
        """The frame that comes `position` frames after the one nearest to `start_seconds`: uint8 [height, width, 3]."""
        try:
            decoder = self._open.pop(path, None) or _Decoder(path)
            picture = decoder.frame(decoder.number_at(start_seconds) + position)
        except (OSError, _pyav().FFmpegError) as error:
            raise unreadable(path, getattr(error, "strerror", error)) from error
        self._open[path] = decoder
        if len(self._open) > _OPEN_FILES:
            self._open.popitem(last=False)[1].close()
        return picture


class _Decoder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps, self._keyframes = _index(path, path.stat().st_mtime_ns)
        self._container = _pyav().open(str(path))
        self._stream = self._container.streams.video[0]
        self._stream.thread_count = 1  # threads would decode ahead, and the next frame asked for is elsewhere
        self._frames: Iterator[Any] = iter(())
        self._next: int | None = None  # the number of the frame that `_frames` gives next

    def number_at(self, seconds: float) -> int:
        stamp = self._stamps[0] + seconds / self._stream.time_base
        return int(np.abs(self._stamps - stamp).argmin())

    def frame(self, number: int) -> np.ndarray:
        if number >= len(self._stamps):
            raise DataError(
                f"{self._path} has {len(self._stamps)} frames, and its episode needs at least {number + 1}. "
                f"Copy the video again, or remove the episode."
            )
        key = max(0, int(self._keyframes.searchsorted(number, side="right")) - 1)
        if self._next is not None and self._keyframes[key] <= self._next <= number:
            attempts: list[int | None] = [None, key]
        else:
            attempts = [key, max(0, key - 1)]  # with B-frames a seek can land just past its target
        for attempt in attempts:
            if attempt is not None:
                self._container.seek(int(self._stamps[self._keyframes[attempt]]), stream=self._stream)
                self._frames = self._container.decode(self._stream)
            try:
                frame = next((frame for frame in self._frames if frame.pts >= self._stamps[number]), None)
            except _pyav().FFmpegError as error:
                if isinstance(error, OSError):  # of the storage, and not of the video
                    raise
                continue
            if frame is not None and frame.pts == self._stamps[number]:
                self._next = number + 1
                return frame.to_ndarray(format="rgb24", threads=1)
        raise DamagedPictureError(*unreadable(self._path, f"frame {number} does not decode").problems)

    def close(self) -> None:
        self._container.close()


def measure(path: Path) -> tuple[int, float]:
    """A video's number of frames and its frame rate, from its header."""
    try:
        with _pyav().open(str(path)) as container:
            stream = container.streams.video[0]
            rate, entries = float(stream.average_rate or stream.guessed_rate), stream.index_entries
            if not stream.frames or len(entries) != stream.frames:  # only MP4 lists its frames
                return len(_index(path, path.stat().st_mtime_ns)[0]), rate
            if (last := entries[len(entries) - 1]).pos + last.size > path.stat().st_size:
                raise unreadable(path, "it is cut short")
            return sum(not entry.is_discard for entry in entries), rate  # an edit list can hide some
    except (IndexError, OSError, _pyav().FFmpegError) as error:
        raise unreadable(path, "it is cut short, or not a video") from error


@functools.lru_cache(maxsize=4096)
def _index(path: Path, _modified: int) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's timestamp, in the order shown, and the numbers of the keyframes. It reads packets, not pictures."""
    with _pyav().open(str(path)) as container:
        packets = container.demux(video=0) if container.streams.video else ()
        found = sorted((packet.pts, packet.is_keyframe) for packet in packets if packet.size and not packet.is_discard)
    if not found:
        raise unreadable(path, "it holds no video frames")
    stamps, is_key = np.array(found, np.int64).T
    return stamps, np.union1d(np.flatnonzero(is_key), [0])


def write_video(path: Path, frames: Sequence[np.ndarray], fps: float, *, keyframe_interval: int = 2) -> None:
    """Encode uint8 [height, width, 3] frames as H.264, which any browser plays."""
    av = _pyav()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        options = {"crf": "18", "preset": "veryfast", "g": str(keyframe_interval)}
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.thread_count = "yuv420p", 1  # the pixels would depend on the number of cores
        for frame in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24").reformat(format="yuv420p", threads=1))
            )
        container.mux(stream.encode())
