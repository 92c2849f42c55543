"""A run's folder."""

import contextlib
import datetime
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs
import filelock

import registry
from robots.errors import UserError, did_you_mean
from robots.files import read_json, remove_drafts, remove_folder, write_bytes, write_json
from trainers.checkpoint.folder import CONFIG, saved_steps

State = Literal["running", "finished", "stopped", "failed"]

STATUS = "status.json"
METRICS = "metrics.jsonl"
PROVENANCE = "provenance.json"
LOG = "train.log"
_LOCK = ".lock"
_OUTPUTS = (METRICS, PROVENANCE, LOG, "tensorboard", "wandb", "wandb_id.txt", "loss.png", "rollouts.mp4")


@attrs.frozen
class Run:
    """The folder of one run. It can be given wherever a checkpoint's path is expected, for its newest one."""

    path: Path = attrs.field(converter=Path)

    @classmethod
    def of(cls, config: registry.TrainConfig) -> "Run":
        if config.exp_name is None:
            raise registry.ConfigError("The run needs a name. Pass --exp-name NAME.")
        return cls(Path(config.checkpoint_base_dir).expanduser().absolute() / config.name / config.exp_name)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def exists(self) -> bool:
        return (self.path / STATUS).is_file()

    @property
    def config(self) -> registry.TrainConfig:
        return registry.from_dict(read_json(self.path / CONFIG))

    @property
    def status(self) -> dict[str, Any]:
        return read_json(self.path / STATUS)

    @property
    def state(self) -> str:
        """That of `status`, but "killed" for a run that no process is running although it never said that it ended."""
        if (state := self.status["state"]) != "running":
            return state
        try:
            with (self.path / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return state
        except FileNotFoundError:
            pass
        return "killed"

    @property
    def latest(self) -> dict[str, Any]:
        """The last value of each metric, and the last logged `step`."""
        return {name: value for row in self.metrics for name, value in row.items()}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, less a last one that is only partly written."""
        file = self.path / METRICS
        return (
            [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1] if line.strip()] if file.exists() else []
        )

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return saved_steps(self.path)

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the newest checkpoint."""
        return self.path / str(steps[-1]) if (steps := self.steps) else None

    def check_may_start(self, config: registry.TrainConfig) -> None:
        """A folder with other files in it, such as a launcher's logs, is as good as a new one."""
        if self.exists:
            if not (config.resume or config.overwrite):
                raise UserError(
                    f"{self.path} holds a run already. Pass --resume to continue it, --overwrite to replace it, or "
                    f"another --exp-name."
                )
        elif self.steps or (self.path / CONFIG).exists() or self.path.is_file():
            raise UserError(f"{self.path} holds something that is not a trainbook run. Pass another --exp-name.")
        elif config.resume:
            others = [status.parent.name for status in self.path.parent.glob(f"*/{STATUS}")]
            raise UserError(
                f"There is no run to resume in {self.path}.{did_you_mean(self.path.name, others)} Leave out --resume "
                "to start one."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other trainers out. The lock ends with its process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=1)  # `state` holds it for a moment
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or pass another --exp-name."
            ) from None
        with lock:
            yield

    def begin(self, config: registry.TrainConfig, step: int) -> None:
        """Make the folder that of a run after `step` steps. Files that trainbook did not write are left alone."""
        remove_drafts(self.path)
        if config.overwrite and self.exists:
            for saved in self.steps:
                remove_folder(self.path / str(saved))
            for output in (self.path / name for name in _OUTPUTS):
                shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        rows = [row for row in self.metrics if row["step"] <= step] if step else []
        self.set_status("running", step)
        write_bytes(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())
        write_bytes(self.path / CONFIG, registry.to_json(as_stored(config)).encode())

    def set_status(self, state: State, step: int, **details: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        write_json(self.path / STATUS, {"state": state, "step": step, "updated": now, **details})

    def prune(self, keep_period: int | None) -> None:
        for step in self.steps[:-1]:
            if keep_period is None or step % keep_period:
                remove_folder(self.path / str(step))


def as_stored(config: registry.TrainConfig) -> registry.TrainConfig:
    """Without the flags that belong to one launch: training a stored config again must not overwrite its run."""
    return attrs.evolve(config, resume=False, resume_or_start=False, allow_config_change=False, overwrite=False)
