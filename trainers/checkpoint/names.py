"""Turns what a user calls a checkpoint into its folder: a path, `CONFIG/EXP_NAME`, `RUN/best`, or a pinned parent."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from registry import places
from registry.schema import TrainConfig
from trainers.checkpoint.store import CheckpointError
from trainers.system import assets

MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"

# The first of these that a run logs is its measure, with the sign that makes more better.
_VALIDATION = {"success_rate": 1, "val_reward": 1, "val_loss": -1}


def saved_steps(run_folder: Path) -> list[int]:
    """The steps of a run's checkpoints, oldest first."""
    folders = run_folder.iterdir() if run_folder.is_dir() else ()
    return sorted(int(folder.name) for folder in folders if _is_step(folder.name) and is_checkpoint(folder))


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, or what is left of one."""
    return any((folder / name).exists() for name in ("params", "train_state", MANIFEST))


def best_step(rows: Sequence[Mapping[str, Any]], among: Collection[int] | None = None) -> int | None:
    """The step with the best validation. Among equals it is the latest, which has trained longest."""
    for name, sign in _VALIDATION.items():
        scores = [(sign * row[name], row["step"]) for row in rows if name in row and row["step"]]
        if scores:
            return max((score for score in scores if among is None or score[1] in among), default=(0, None))[1]
    return None


def local(name: str | os.PathLike[str], base: str = places.CHECKPOINTS) -> str:
    """The path of the folder on this machine that `name` stands for. If there is none, `name` stays as it is."""
    if (path := places.of_run(os.fspath(name), base)) is None:
        return os.fspath(name)
    if not path.exists():
        if (step := best_step(list(rows(path.with_name(METRICS))), saved_steps(path.parent))) is None:
            raise CheckpointError(
                f"{path.parent} has no best checkpoint, as none was validated. Give the run's folder for its newest."
            )
        path = path.with_name(str(step))
    return str(path)


def fetched(name: str) -> Path:
    """The folder that `name` stands for, which is downloaded if need be."""
    folder = assets.resolve(local(name), fetch=True)
    assert folder is not None
    return folder


def of_start(config: TrainConfig) -> str:
    """The path or URL of the config's starting weights. A pin picks the step of a run that has trained on since."""
    loader, source = config.weight_loader, config.weight_loader.params_path or ""
    if loader.entry:
        name, which = loader.entry[0] + ".tiny" * config.name.endswith(".tiny"), loader.entry[1]
        parent = places.output(config.checkpoint_base_dir, name, config.exp_name or "unnamed")
        source = str(parent / which.removesuffix("last"))
    if (pin := loader.pin) and pin.get("step") is not None:
        run = places.of_run(source.removesuffix(f"/{places.BEST}"), config.checkpoint_base_dir)
        folders = (Path(pin["path"]), run and run / str(pin["step"]))
        for folder in folders if loader.entry else folders[::-1]:
            if folder and is_checkpoint(folder):
                return str(folder)
    if loader.entry and json_object(parent / "status.json").get("state") != "finished":
        raise CheckpointError(
            f"{config.name} starts from {parent}, which is not finished. Use `trainbook run` in place of `train`: it "
            "trains that first."
        )
    return assets.at_revision(local(source, config.checkpoint_base_dir), loader.revision)


def rows(file: Path) -> Iterator[dict[str, Any]]:
    """The rows of a run's JSON lines, less any that a crash left partly written."""
    if file.exists():
        with file.open("rb") as lines:
            yield from (row for line in lines if line.endswith(b"\n") and "step" in (row := json_object(line)))


def json_object(source: Path | bytes) -> dict[str, Any]:
    """The JSON object in a file or in bytes. Empty if they hold anything else."""
    try:
        value = json.loads(source if isinstance(source, bytes) else source.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_step(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))
