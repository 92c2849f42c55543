"""The weights that a language model starts from: transformers' safetensors, a checkpoint of ours, or fresh ones."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from registry.schema import CausalLM, TrainConfig, WeightLoader
from robots.errors import UserError, abridged
from robots.files import read_json
from trainers.checkpoint import names
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint
from trainers.checkpoint.plain_tree import PlainTree
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, Source, misfits
from trainers.models.causal_lm.architecture import HEAD, Architecture, leaf_table
from trainers.models.starting_weights import Start
from trainers.system import assets
from trainers.system.assets import digests, pins

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


@attrs.frozen(kw_only=True)
class Pretrained(Start):
    """A language model's starting weights: one of our checkpoints, transformers' files, or else fresh ones.

    Attributes:
        folder: Where the config and the tokenizer are.
        files: The file of each of transformers' tensors.
    """

    architecture: Architecture
    folder: Path | None = None
    files: Mapping[str, TensorFile] = attrs.Factory(dict)

    @property
    def path(self) -> Path | None:
        return self.folder

    def source(self) -> Source:
        others = super().source()
        return lambda leaf: [self.files[leaf.name].read(leaf.name)] if leaf.name in self.files else others(leaf)

    def digest(self) -> str:
        """A hash of the weights, which does not depend on where they are stored."""
        if self.checkpoint and self.checkpoint.manifest:
            content: object = self.checkpoint.manifest["arrays"]["params"]
        else:
            content = sorted(digests.of_files(list({file.path for file in self.files.values()}))) or self.seed
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def report(self, leaves: Sequence[Leaf]) -> None:
        origin = self.checkpoint.folder if self.checkpoint else self.folder
        is_loaded = self.files or self.checkpoint
        log.info("Weights: %s.", f"loaded from {origin}" if is_loaded else f"all fresh, from seed {self.seed}")


def locate(config: TrainConfig, *, fetch: bool) -> Path | None:
    return assets.resolve(names.of_start(config), fetch=fetch, only=(*SMALL_FILES, "*.safetensors"))


def find(folder: Path, loader: WeightLoader, model: CausalLM, seed: int) -> Pretrained:
    """Open a folder strictly: every tensor of the model must be there, in its shape. Only adapters may be fresh."""
    pins.check([folder], loader.sha256, loader.revision, "--weight-loader")
    checkpoint, files = None, dict[str, TensorFile]()
    if names.is_checkpoint(folder) or names.saved_steps(folder):
        checkpoint = Checkpoint(folder)
        folder, shapes = checkpoint.folder / MODEL_FILES, checkpoint.shapes
    else:
        files = PlainTree(folder).files
        shapes = {name: file.tensors[name].shape for name, file in files.items()}
    found = Pretrained(
        architecture=read_architecture(folder), seed=seed, folder=folder.absolute(), files=files, stored=checkpoint
    )
    if not shapes:
        if not loader.allow_random:
            raise UserError(
                f"{folder} has no .safetensors file. Download the weights in that format, or pass "
                "--weight-loader.allow-random to start from random ones."
            )
        return found

    leaves = leaf_table(found.architecture, model)
    wrong = misfits((leaf for leaf in leaves if not leaf.adapter or leaf.name in shapes), shapes)
    unused = sorted(shapes.keys() - {HEAD, *(leaf.name for leaf in leaves)})
    if any("lora_" in name for name in unused):
        wrong.append("it has adapters, so pass --model.lora-rank")
    if wrong:
        raise UserError(f"The weights in {folder} do not fit their config.json: {abridged(wrong)}. Copy them again.")
    if unused:
        log.warning("The model has no use for these tensors: %s.", abridged(unused))
    return found


def read_architecture(folder: Path) -> Architecture:
    file = folder / "config.json"
    if not file.is_file() or not isinstance(config := read_json(file), dict):
        raise UserError(f"{folder} has no config.json of a language model. Give the folder that transformers saved.")
    return Architecture.from_config(config, file)
