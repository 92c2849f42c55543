"""Logs a run to wandb. Without a login or a server it logs offline, and if wandb fails the run goes on without it."""

import contextlib
import logging
import netrc
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import registry
from robots.files import write_bytes
from trainers.runs.run import Run

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 300


class WandbSink:
    """The wandb run of a training run. A failure of wandb only gives a warning."""

    def __init__(self, run: Run, config: registry.TrainConfig) -> None:
        self._run: Any = None
        with self._guarded():
            self._start(run, config)

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        if self._run:
            with self._guarded():
                if step >= self._run.step:  # or else wandb has it from before a restart, and would warn
                    self._run.log({**metrics, **_table(samples)}, step=step, commit=True)

    def mark_preempted(self) -> None:
        if self._run:
            with self._guarded():
                self._run.mark_preempting()

    def close(self, cause: BaseException | None) -> None:
        """End the wandb run, as finished, or as failed or stopped by `cause`."""
        if self._run:
            with self._guarded():
                self._run.finish(exit_code=0 if cause is None else getattr(cause, "exit_status", 1))

    def _start(self, run: Run, config: registry.TrainConfig) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_UPLOAD_SECONDS))  # the run holds its GPUs meanwhile
        import wandb

        id_file = run.path / "wandb_id.txt"

        def open_as(mode: Any) -> Any:
            online = mode == "online"
            return wandb.init(
                project=config.project_name,
                name=config.exp_name or run.path.name,
                group=config.wandb_group or os.environ.get("WANDB_RUN_GROUP") or config.name,
                tags=config.tags or None,
                notes=config.notes,
                config=registry.flatten(config),
                dir=run.path,
                mode=mode,
                id=id_file.read_text().strip() if id_file.exists() else None,
                resume="allow" if online else None,
                # Offline, nothing should probe the machine or its cloud.
                settings=wandb.Settings(
                    console="off", silent=True, x_disable_stats=not online, x_disable_meta=not online
                ),
            )

        saved = wandb.setup().settings  # from the environment, and from `wandb login --host` and `wandb offline`
        mode = os.environ.get("WANDB_MODE") or saved.mode  # wandb reads the environment only once in a process
        try:
            self._run = open_as("offline" if mode == "online" and not _has_login(saved.base_url) else mode)
        except wandb.errors.CommError as error:
            log.warning("wandb cannot use %s: %s", saved.base_url, error)
            self._run = open_as("offline")
        write_bytes(id_file, self._run.id.encode())
        if self._run.offline:  # each launch has a folder of its own
            folders = shlex.join(map(str, sorted(run.path.glob("wandb/offline-run-*"))))
            log.info("wandb is offline. To upload this run: wandb login, then wandb sync %s", folders)
        elif not self._run.disabled:
            log.info("wandb: %s", self._run.url)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning("Going on without wandb: %s", error)


def _table(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    import wandb

    return {"samples": wandb.Table(list(samples[0]), [list(row.values()) for row in samples])} if samples else {}


def _has_login(url: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    file = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()  # named, as a mounted secret may be readable by all
    try:
        return urlsplit(url).netloc in netrc.netrc(file).hosts
    except (OSError, netrc.NetrcParseError):
        return False
