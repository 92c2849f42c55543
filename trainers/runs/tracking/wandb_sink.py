"""Logs a run to wandb. Without a login it logs offline, and if wandb fails the run goes on without it."""

import contextlib
import logging
import netrc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import registry
from robots.files import write_bytes
from trainers.runs.run import Run

log = logging.getLogger(__name__)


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

    def close(self) -> None:
        if self._run:
            with self._guarded():
                self._run.finish()

    def _start(self, run: Run, config: registry.TrainConfig) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        mode: Any = os.environ.get("WANDB_MODE") or None  # None leaves it to what `wandb offline` saved
        if mode in (None, "online") and not _has_login():
            mode = "offline"
        online = mode in (None, "online")
        id_file = run.path / "wandb_id.txt"
        self._run = wandb.init(
            project=config.project_name,
            name=config.exp_name or run.path.name,
            group=config.name,
            config=registry.flatten(config),
            dir=run.path,
            mode=mode,
            id=id_file.read_text().strip() if id_file.exists() else None,
            resume="allow" if online else None,
            # Offline, nothing should probe the machine or its cloud.
            settings=wandb.Settings(console="off", silent=True, x_disable_stats=not online, x_disable_meta=not online),
        )
        write_bytes(id_file, self._run.id.encode())
        if self._run.offline:
            log.info(
                "wandb is offline. To upload this run: wandb login, then wandb sync %s", Path(self._run.dir).parent
            )
        elif online:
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


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    server = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    try:
        return server in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
