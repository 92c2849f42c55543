"""Prints a run's log lines to the terminal and to its log file, and draws progress bars."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from rich import progress
from rich.console import Console


class _Stdout:
    """Standard output, on which a failed write is no error: a run whose terminal was closed still has to save."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stdout.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            sys.stdout.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


terminal = Console(file=cast(TextIO, _Stdout()), markup=False, highlight=False, emoji=False, soft_wrap=True)

_LOGGERS = ("robots", "trainers")


class Transcript(logging.Handler):
    """A log handler that prints each line, and holds the lines back for the log file until `write_to` names it."""

    def __init__(self, *, keep: bool = True) -> None:
        super().__init__()
        self._keep = keep
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._unwritten: list[str] = []
        self._file: Path | None = None
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if self._keep and self._file is None:  # preflight may run twice
            if record.getMessage() in self._said:
                return
            self._said.add(record.getMessage())
        if record.levelno == logging.INFO:
            terminal.print(record.getMessage())
        elif record.levelno == logging.WARNING:
            terminal.print(f"Warning: {record.getMessage()}", style="yellow")
        if self._keep:
            self._unwritten.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        if self._file and self._unwritten:
            # A full disk is reported by whatever else then fails to write.
            with (
                contextlib.suppress(OSError),
                self._file.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.writelines(self._unwritten)
            self._unwritten.clear()

    def write_to(self, file: Path) -> None:
        self._file = file
        self.flush()


@contextlib.contextmanager
def transcript(*, keep: bool = True) -> Iterator[Transcript]:
    """Show trainbook's log lines while the block runs. Debug lines and errors go to the file alone.

    Args:
        keep: Whether to keep the lines for a log file. Pass False for a command that has none.
    """
    handler, loggers = Transcript(keep=keep), [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
    try:
        yield handler
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def progress_bar(*columns: progress.ProgressColumn) -> progress.Progress:
    """Return a progress bar with a task's description, `columns` and the time left. Only a terminal shows it."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *columns,
        progress.TimeRemainingColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=300,
        disable=not terminal.is_terminal,
    )
