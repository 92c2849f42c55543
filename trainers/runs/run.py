"""A run's folder."""

import datetime
import itertools
import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

import registry
from registry import places, tables
from registry.flat import flatten_stored
from robots.errors import UserError, did_you_mean
from robots.files import read_json, remove_drafts, remove_folder, write_bytes, write_json
from trainers.checkpoint.folder import CONFIG
from trainers.checkpoint.manifest import FORMAT
from trainers.checkpoint.names import MANIFEST, METRICS, best_step, json_object, rows, saved_steps
from trainers.runs import labels
from trainers.runs.lock import RunLock
from trainers.runs.retention import expired

log = logging.getLogger(__name__)

State = Literal["running", "finished", "pruned", "stopped", "failed"]

STATUS = "status.json"
SAMPLES = "samples.jsonl"
PROVENANCE = "provenance.json"
LOG = "train.log"
EVALUATIONS = "evaluations"
_RECORDS = (CONFIG, STATUS, METRICS, SAMPLES, PROVENANCE)
_OUTPUTS = (
    *(METRICS, SAMPLES, PROVENANCE, LOG, EVALUATIONS, labels.FILE_NAME),
    *("tensorboard", "wandb", "wandb_id.txt", "loss.png", "rollouts.mp4"),
)


@attrs.frozen
class Run:
    """The folder of one run.

    It can be given wherever a checkpoint's path is expected, and then stands for its newest checkpoint.
    """

    path: Path = attrs.field(converter=Path)

    @classmethod
    def of(cls, config: registry.TrainConfig) -> "Run":
        if config.run_dir:
            return cls(places.output(config.run_dir).absolute())
        if config.exp_name is None:
            raise registry.ConfigError("The run needs a name. Pass --exp-name NAME.")
        return cls(places.output(config.checkpoint_base_dir, config.name, config.exp_name).absolute())

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        rows = {"state": self.state, "checkpoints": self.steps, **self.latest} if self.exists else {"state": "no run"}
        return tables.as_html(
            ["run", str(self.path)], ((name, f"{own:.4g}" if type(own) is float else own) for name, own in rows.items())
        )

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run of trainbook's. A launcher may keep a `status.json` of its own."""
        return {"state", "step", "updated"} <= json_object(self.path / STATUS).keys() or any(
            json_object(self.path / str(step) / MANIFEST).get("format") == FORMAT for step in self.steps
        )

    @property
    def config(self) -> registry.TrainConfig:
        """The run's config, from its `config.json`."""
        return registry.from_dict(read_json(self.path / CONFIG))

    @property
    def values(self) -> dict[str, Any]:
        """The config's values by dotted path. Unlike `config`, they can be read without the code of a user's kind."""
        return flatten_stored(read_json(self.path / CONFIG))

    @property
    def status(self) -> dict[str, Any]:
        """The content of `status.json`: the `state`, the newest saved `step`, and the `reason` for an early end."""
        return read_json(self.path / STATUS)

    @property
    def state(self) -> str:
        """The state in `status`, or "killed" for a run that never said that it ended and that no process is running."""
        state = self.status["state"]
        return "killed" if state == "running" and not RunLock(self.path).seems_held else state

    @property
    def latest(self) -> dict[str, Any]:
        """The last value of each metric, and the last logged `step`."""
        return {name: value for row in rows(self.path / METRICS) for name, value in row.items()}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, less any that a crash left partly written."""
        return list(rows(self.path / METRICS))

    @property
    def marks(self) -> Path:
        """The folder with a file for each step that another run has started from. That run only reads this one's."""
        folder = self.path.resolve()
        return folder.parent / ".kept" / folder.name

    @property
    def launches(self) -> list[dict[str, Any]]:
        """The entries of `provenance.json`, oldest first. Empty if it cannot be read."""
        return json_object(self.path / PROVENANCE).get("launches", [])

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return saved_steps(self.path)

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the newest checkpoint."""
        return self.path / str(steps[-1]) if (steps := self.steps) else None

    @property
    def best_checkpoint(self) -> Path | None:
        """The folder of the checkpoint with the best validation."""
        return self.path / str(step) if (step := best_step(self.metrics, self.steps)) else None

    def check_may_start(self, config: registry.TrainConfig) -> None:
        """Raise `UserError` unless the config may start or resume here.

        A folder with other files in it, such as a launcher's logs, counts as a new one.
        """
        another = "another --run-dir" if config.run_dir else "another --exp-name"
        if self.exists:
            if not (config.resume or config.overwrite):
                raise UserError(
                    f"{self.path} holds a run already. Pass --resume to continue it, --overwrite to replace it, or "
                    f"{another}."
                )
        elif self.path.is_file():
            raise UserError(f"{self.path} is a file, not a trainbook run. Pass {another}.")
        elif foreign := [name for name in (*map(str, self.steps), *_RECORDS) if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds {foreign[0]}, and is not a trainbook run. Pass {another}.")
        elif config.resume:
            others = [status.parent.name for status in self.path.parent.glob(f"*/{STATUS}")]
            raise UserError(
                f"There is no run to resume in {self.path}.{did_you_mean(self.path.name, others)} Leave out --resume "
                "to start one, or pass --resume-or-start."
            )

    def locked(self) -> RunLock:
        """A context that creates the folder and keeps other trainers out."""
        return RunLock(self.path)

    def begin(self, config: registry.TrainConfig, step: int, damaged: Sequence[Path] = ()) -> None:
        """Prepare the folder for a run that has taken `step` steps. Files that trainbook did not write are left alone.

        Args:
            damaged: Checkpoints after `step`. They are renamed, so that their steps can be saved again.
        """
        remove_drafts(self.path)
        if config.overwrite and self.exists:
            self.clear()
        for folder in damaged:
            names = (folder.with_name(f"{folder.name}.damaged{number or ''}") for number in itertools.count())
            folder.rename(next(name for name in names if not name.exists()))
        self.set_status("running", step)
        for file in (self.path / METRICS, *self.path.glob(SAMPLES)):
            kept = [row for row in rows(file) if row["step"] <= step] if step else []
            write_bytes(file, "".join(json.dumps(row) + "\n" for row in kept).encode())
        write_bytes(self.path / CONFIG, registry.to_json(as_stored(config)).encode())

    def clear(self) -> None:
        """Remove the run's checkpoints and outputs, so that it can start again."""
        if marks := sorted(mark.name for mark in self.marks.glob("*")):
            log.warning("Other runs started from step %s of this one, and can no longer be repeated.", ", ".join(marks))
        self.set_status("stopped", 0)
        shutil.rmtree(self.marks, ignore_errors=True)
        for saved in self.steps:
            remove_folder(self.path / str(saved))
        for output in (self.path / name for name in _OUTPUTS):
            shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)

    def set_status(self, state: State, step: int, **details: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        status = {"state": state, "step": step, "updated": now}
        try:
            write_json(self.path / STATUS, status | details)
        except OSError:
            if state == "running":
                raise
            # A full disk has no room for a new file, but the old one's block takes a short text.
            brief = {name: str(value).encode()[:400].decode(errors="ignore") for name, value in details.items()}
            with (self.path / STATUS).open("r+b") as file:
                file.write(json.dumps(status | brief, ensure_ascii=False).encode())
                file.truncate()

    def prune(self, config: registry.TrainConfig) -> None:
        for step in expired(self.steps, self.metrics, config):
            if not (self.marks / str(step)).exists() and str(step) not in labels.step_tags(self.path):
                remove_folder(self.path / str(step))

    def keep(self, step: str, child: "Run") -> None:
        """Keep a checkpoint for good, because the run `child` starts from it."""
        try:
            if not (mark := self.marks / step).exists():
                write_bytes(mark, os.fsencode(f"{child.path}\n"))
        except OSError as error:
            log.warning("%s may remove its step %s, as it cannot be marked: %s.", self.path, step, error.strerror)


def folder_flag(config: registry.TrainConfig) -> str:
    """The flag that moves the run's folder."""
    return "--run-dir" if config.run_dir else "--checkpoint-base-dir"


def named(config: registry.TrainConfig, exp_name: str) -> registry.TrainConfig:
    """The config of one of several runs that the same command starts.

    A `run_dir` becomes the folder that holds them.
    """
    run_dir = config.run_dir and str(places.candidates(config.run_dir)[0] / exp_name)
    return attrs.evolve(config, exp_name=exp_name, run_dir=run_dir)


def as_stored(config: registry.TrainConfig) -> registry.TrainConfig:
    """The config without the flags of one launch, so that training a stored config again cannot overwrite its run."""
    return attrs.evolve(
        config,
        resume=False,
        resume_or_start=False,
        allow_config_change=False,
        allow_changed_code=False,
        overwrite=False,
    )
