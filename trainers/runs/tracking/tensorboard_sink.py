"""Writes a run's metrics as TensorBoard event files, and reads back which steps they hold."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c


class TensorBoardSink:
    """Writes one launch's TensorBoard event file."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard's own file writer would import TensorFlow where that is installed.
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write(file_version="brain.Event:2")
        # Hides what an earlier launch logged beyond the checkpoint that this one continues from.
        self._write(step=first_step + bool(first_step), session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write(step=step, summary=Summary(value=values))

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def logged_steps(folder: Path) -> set[int]:
    """Return the steps for which the event files in `folder` hold values."""
    # TensorBoard's reader would import TensorFlow too. A record is a length, its checksum, an event and its checksum.
    steps = set()
    for file in folder.glob("events.out.tfevents.*"):
        content, start = file.read_bytes(), 0
        while (end := start + 12 + int.from_bytes(content[start : start + 8], "little")) + 4 <= len(content):
            record = content[start + 12 : end]
            if masked_crc32c(record) != int.from_bytes(content[end : end + 4], "little"):
                break
            if (event := Event.FromString(record)).summary.value:
                steps.add(event.step)
            start = end + 4
    return steps
