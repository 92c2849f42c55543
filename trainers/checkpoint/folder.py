"""A checkpoint folder in any layout: finding it and reading its parts."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

import registry
from robots import norm_stats
from robots.errors import UserError
from robots.fast_codec import FastCodec
from robots.files import read_json
from robots.tokenizers import ByteTokenizer, Tokenizer, read_tokenizer
from trainers.checkpoint.manifest import FORMAT, FORMAT_VERSION, Facts, Manifest, checksum, file_record
from trainers.checkpoint.names import MANIFEST, is_checkpoint, local, saved_steps
from trainers.checkpoint.plain_tree import INDEX, PlainTree
from trainers.checkpoint.storage import patiently
from trainers.checkpoint.store import METADATA, CheckpointError, DamagedError, Tree
from trainers.core.leaves import Leaf, misfits
from trainers.system.assets import pins

TENSORS = "model.safetensors"
CONFIG = "config.json"
ORIGIN = "trainbook.json"
TOKENIZER = "assets/tokenizer.model"
LEROBOT_TOKENIZER = "tokenizer/tokenizer.json"
ACTION_TOKENIZER = "assets/action_tokenizer"
MODEL_FILES = "assets/model"  # the files that transformers keeps beside the weights

_RLINF_PICKLES = ("full_weights.pt", "model_state_dict/full_weights.pt", "*/model_state_dict/full_weights.pt")

PathLike = str | os.PathLike[str]


def stats_files(folder: Path) -> dict[str, Path]:
    """The statistics files below a folder, by the path of their own folder within it, which is their asset id."""
    files = sorted(folder.glob(f"*/**/{norm_stats.FILE_NAME}"))
    return {file.parent.relative_to(folder).as_posix(): file for file in files}


def check_if_recorded(file: Path) -> None:
    """Check one file against the manifest or the `SHA256SUMS` of the checkpoint that it lies in, if it lies in one."""
    file = file.absolute()
    folder = next((parent for parent in file.parents if is_checkpoint(parent) or (parent / TENSORS).exists()), None)
    if folder is None:
        return
    name, manifest = (
        file.relative_to(folder).as_posix(),
        read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {},
    )
    recorded = (
        manifest.get("files", {}).get(name) if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None
    )
    if recorded not in (None, file_record(file)):
        raise DamagedError(f"{folder} is damaged: {name} is not as it was saved. Copy the whole folder again.")
    if problems := pins.against_sums(folder, name.__eq__):
        raise DamagedError(*problems)


class StoredArrays(Protocol):
    """Stored arrays, by paths such as `params/PaliGemma/img/head/kernel`."""

    @property
    def paths(self) -> list[str]: ...
    def shape(self, path: str) -> tuple[int, ...]: ...
    def dtype(self, path: str) -> np.dtype: ...
    def read(self, path: str) -> np.ndarray: ...
    def slices(self, path: str, leaf: Leaf) -> Iterator[np.ndarray]: ...


class Checkpoint:
    """Opens a step's folder, its `params` folder, a run's folder for its newest step, or a folder of safetensors.

    A run may be named as `CONFIG/EXP_NAME`, and `RUN/best` is its best step.

    Args:
        read_tensors: Shows a folder of safetensors as leaves. By default each tensor is a leaf of its own name.
    """

    def __init__(self, path: PathLike, read_tensors: Callable[[Path], StoredArrays] = PlainTree) -> None:
        path, self._read_tensors = Path(local(path)).expanduser(), read_tensors
        if path.name == TENSORS and path.is_file():
            path = path.parent
        if not path.is_dir():
            raise CheckpointError(f"There is no checkpoint at {path}: it is not a folder.")
        if steps := saved_steps(path):
            path /= str(steps[-1])
        self.is_safetensors = (path / TENSORS).is_file() or (path / INDEX).is_file()
        self.params_folder = path if self.is_safetensors or (path / METADATA).is_file() else path / "params"
        self.folder = path.resolve() if self.is_safetensors else self.params_folder.resolve().parent
        self.manifest_file = self.folder / MANIFEST
        if not (self.is_safetensors or (self.params_folder / METADATA).is_file()):
            if pickled := next((file for place in _RLINF_PICKLES for file in path.glob(place)), None):
                raise CheckpointError(
                    f"{pickled} is a pickle, which trainbook never opens. Load it with torch.load(weights_only=True), "
                    f"and save its tensors as {TENSORS} with safetensors."
                )
            raise (DamagedError if is_checkpoint(path) else CheckpointError)(
                f"{path} holds neither params/{METADATA} nor {TENSORS}. Give the folder of a checkpoint."
            )

    def __reduce__(self) -> tuple[type, tuple]:
        return Checkpoint, (self.params_folder.absolute(), self._read_tensors)

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        """The content of `manifest.json`. None for a checkpoint that trainbook did not write."""
        file = self.manifest_file
        try:
            manifest = patiently(lambda: read_json(file), file) if file.is_file() else None
        except UserError as error:
            raise DamagedError(f"{error} Copy the checkpoint again.") from error
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            return None
        if not isinstance(manifest.get("format_version"), int):
            raise self._damaged(f"{MANIFEST} has no format version")
        if manifest["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{self.folder} has format version {manifest['format_version']}, and this trainbook reads up to "
                f"{FORMAT_VERSION}. Upgrade trainbook."
            )
        return cast(Manifest, manifest)

    def check_files(self) -> None:
        """Check every file against the manifest, except the arrays, which are checked as they are read."""
        if (manifest := self.manifest) is None:
            raise self._damaged(f"its {MANIFEST} is missing")
        if manifest.get("sha256", expected := checksum(manifest)) != expected or "files" not in manifest:
            raise self._damaged(f"{MANIFEST} is not as it was saved")
        for name, record in manifest["files"].items():
            if not (self.folder / name).is_file():
                raise self._damaged(f"{name} is missing")
            if patiently(functools.partial(file_record, self.folder / name), self.folder / name) != record:
                raise self._damaged(f"{name} is not as it was saved")

    @functools.cached_property
    def config(self) -> registry.TrainConfig | None:
        return registry.from_dict(read_json(self.folder / CONFIG)) if self.manifest else None

    @functools.cached_property
    def origin(self) -> dict[str, Any] | None:
        """What serving needs to know of the run that trained a policy. A conversion takes it along, as `ORIGIN`."""
        if self.manifest and "batch_shape" in self.manifest:
            kept = ("batch_shape", "data_fingerprint", "code", "transform_probes")
            return {"config": read_json(self.folder / CONFIG)} | {
                key: own for key, own in self.manifest.items() if key in kept
            }
        origin = read_json(self.folder / ORIGIN) if (self.folder / ORIGIN).is_file() else None
        if origin is not None and not (isinstance(origin, dict) and {"config", "batch_shape"} <= origin.keys()):
            raise self._damaged(f"{ORIGIN} is not as it was saved")
        return origin

    @property
    def facts(self) -> Facts:
        """What the manifest says of the run. Empty for a checkpoint that trainbook did not write."""
        return self.manifest or Facts()

    @property
    def step(self) -> int:
        assert self.manifest is not None
        return self.manifest["step"]

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The text tokenizer, if the checkpoint carries one. A checkpoint of ours without one was trained on bytes."""
        if TOKENIZER in self.manifest["files"] if self.manifest else (self.folder / TOKENIZER).is_file():
            return read_tokenizer(self.folder / TOKENIZER)
        for file in (self.folder / "tokenizer.model", self.folder / LEROBOT_TOKENIZER):
            if self.is_safetensors and file.is_file():
                return read_tokenizer(file)
        return ByteTokenizer() if self.manifest else None

    @property
    def model_files(self) -> Path:
        return self.folder if self.is_safetensors else self.folder / MODEL_FILES

    @property
    def action_codec(self) -> FastCodec | None:
        return FastCodec.read(self.folder / ACTION_TOKENIZER) if (self.folder / ACTION_TOKENIZER).is_dir() else None

    def stats_file(self, asset_id: str = "") -> Path:
        """The path of the checkpoint's statistics.

        A checkpoint of ours has one set of statistics. Others may have several, so they need `asset_id`.
        """
        usual = (
            self.folder / "assets" / (self.manifest["asset_id"] if self.manifest else asset_id) / norm_stats.FILE_NAME
        )
        return usual if usual.is_file() else self.stats_files().get(asset_id, usual)

    def stats_files(self) -> dict[str, Path]:
        """The checkpoint's statistics files, by asset id. RLinf keeps them without the `assets` level."""
        found = stats_files(self.folder if self.is_safetensors else self.folder / "assets")
        return {name.removeprefix("assets/"): file for name, file in found.items()}

    @functools.cached_property
    def params(self) -> StoredArrays:
        if self.is_safetensors:
            return self._read_tensors(self.folder)
        return Tree(self.params_folder, self.manifest["arrays"]["params"] if self.manifest else None)

    @functools.cached_property
    def train_state(self) -> Tree:
        if self.manifest is None or not (
            "train_state" in self.manifest["arrays"] and (self.folder / "train_state").is_dir()
        ):
            raise CheckpointError(
                f"{self.folder} has no training state of trainbook's. Start a new run from its weights with "
                f"--weight-loader.params-path."
            )
        return Tree(self.folder / "train_state", self.manifest["arrays"]["train_state"])

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each served leaf, by name."""
        return {path.removeprefix("params/"): self.params.shape(path) for path in self.params.paths}

    def weights(self, leaf: Leaf) -> Iterator[np.ndarray]:
        """The slices of a served leaf: a `Source`."""
        return self.params.slices(f"params/{leaf.name}", leaf)

    def misfits(self, leaves: Sequence[Leaf]) -> list[str]:
        """A complaint for each of `leaves` that the checkpoint lacks or holds in another shape."""
        return misfits(leaves, self.shapes)

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.folder} is damaged: {cause}. Copy the whole folder again.")
