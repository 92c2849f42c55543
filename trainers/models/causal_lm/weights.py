"""The weights that a language model starts from: transformers' safetensors, a checkpoint of ours, or fresh ones."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs
import numpy as np

from registry.schema import CausalLM, WeightLoader
from robots.errors import UserError, abridged
from robots.files import read_json
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint, is_checkpoint, saved_steps
from trainers.checkpoint.plain_tree import PlainTree
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, fresh_weights
from trainers.models.causal_lm.architecture import HEAD, Architecture, leaf_table
from trainers.system import assets
from trainers.system.assets import digests, pins

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


@attrs.frozen(kw_only=True)
class Pretrained:
    """`folder` has the config and the tokenizer. `files` gives each tensor's file. What is in neither is fresh."""

    architecture: Architecture
    seed: int
    folder: Path | None = None
    files: Mapping[str, TensorFile] = attrs.Factory(dict)
    checkpoint: Checkpoint | None = None

    def source(self, leaf: Leaf) -> Iterable[np.ndarray]:
        if self.checkpoint and leaf.name in self.checkpoint.shapes:
            return self.checkpoint.weights(leaf)
        if leaf.name not in self.files:
            return fresh_weights(self.seed)(leaf)
        return [self.files[leaf.name].read(leaf.name)]

    def digest(self) -> str:
        """Stands for the weights, wherever they lie."""
        if self.checkpoint and self.checkpoint.manifest:
            content: object = self.checkpoint.manifest["arrays"]["params"]
        else:
            content = sorted(digests.of_files(list({file.path for file in self.files.values()}))) or self.seed
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def describe(self) -> str:
        origin = self.checkpoint.folder if self.checkpoint else self.folder
        return f"loaded from {origin}" if self.files or self.checkpoint else f"all fresh, from seed {self.seed}"


def locate(loader: WeightLoader, *, fetch: bool) -> Path | None:
    source = assets.at_revision(loader.params_path or "", loader.revision)
    return assets.resolve(source, fetch=fetch, only=(*SMALL_FILES, "*.safetensors"))


def find(folder: Path, loader: WeightLoader, model: CausalLM, seed: int) -> Pretrained:
    """Open a folder strictly: every tensor of the model must be there, in its shape. Only adapters may be fresh."""
    pins.check([folder], loader.sha256, loader.revision, "--weight-loader")
    checkpoint, files = None, dict[str, TensorFile]()
    if is_checkpoint(folder) or saved_steps(folder):
        checkpoint = Checkpoint(folder)
        folder, shapes = checkpoint.folder / MODEL_FILES, checkpoint.shapes
    else:
        files = PlainTree(folder).files
        shapes = {name: file.tensors[name].shape for name, file in files.items()}
    found = Pretrained(
        architecture=read_architecture(folder), seed=seed, folder=folder.absolute(), files=files, checkpoint=checkpoint
    )
    if not shapes:
        if not loader.allow_random:
            raise UserError(
                f"{folder} has no .safetensors file. Download the weights in that format, or pass "
                "--weight-loader.allow-random to start from random ones."
            )
        return found

    leaves = leaf_table(found.architecture, model)
    misfits = [
        f"{leaf.name} is {list(shapes[leaf.name])}, not {list(leaf.shape)}"
        if leaf.name in shapes
        else f"{leaf.name} is missing"
        for leaf in leaves
        if shapes.get(leaf.name, leaf.shape if leaf.adapter else None) != leaf.shape
    ]
    unused = sorted(shapes.keys() - {HEAD, *(leaf.name for leaf in leaves)})
    if any("lora_" in name for name in unused):
        misfits.append("it has adapters, so pass --model.lora-rank")
    if misfits:
        raise UserError(f"The weights in {folder} do not fit their config.json: {abridged(misfits)}. Copy them again.")
    if unused:
        log.warning("The model has no use for these tensors: %s.", abridged(unused))
    return found


def read_architecture(folder: Path) -> Architecture:
    file = folder / "config.json"
    if not file.is_file() or not isinstance(config := read_json(file), dict):
        raise UserError(f"{folder} has no config.json of a language model. Give the folder that transformers saved.")
    return Architecture.from_config(config, file)
