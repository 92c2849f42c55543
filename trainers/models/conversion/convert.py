"""`trainbook convert`: one layer's tensor at a time, into a folder that appears only when it is whole."""

import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import attrs
import numpy as np

import registry
from registry.schema import CausalLM, for_robots
from registry.schema.model import Precision
from registry.schema.sizes import GEMMA_SIZES, GemmaSize
from robots import norm_stats
from robots.errors import UserError, abridged
from robots.files import nearest_existing, new_folder, write_bytes
from trainers.checkpoint import store
from trainers.checkpoint.folder import ACTION_TOKENIZER, MODEL_FILES, ORIGIN, TOKENIZER, Checkpoint
from trainers.checkpoint.tensor_file import Stored, write_tensors
from trainers.core.leaves import Leaf
from trainers.models.causal_lm import architecture as language
from trainers.models.causal_lm.weights import read_architecture
from trainers.models.conversion.weights import PlainWeights
from trainers.models.families import leaves_of
from trainers.models.openvla import files as openvla_files
from trainers.models.openvla.loading import openvla_of
from trainers.models.pi0 import torch_names, torch_tree
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.model import architecture_of
from trainers.models.pi0.table import leaf_table
from trainers.models.pi0.torch_tree import TorchTree
from trainers.system.assets import digests

log = logging.getLogger(__name__)

Target = Literal["trainbook", "openpi-torch", "rlinf", "hf"]


def convert(
    source: Path,
    destination: Path,
    to: Target,
    *,
    dtype: Precision | None = None,
    stats_file: Path | None = None,
    asset_id: str | None = None,
) -> None:
    """Write the served weights of `source` in another layout.

    Args:
        stats_file: Statistics that take the place of the checkpoint's.
        asset_id: Their name. The default is that of the checkpoint's, or else of the folders that the file is in.
    """
    if destination.exists() or destination.is_symlink():
        raise UserError(f"{destination} exists already. Give a new folder, or remove that one.")
    checkpoint, wanted = Checkpoint(source), np.dtype(dtype) if dtype else None
    if checkpoint.manifest:
        checkpoint.check_files()
    model = checkpoint.config.model if checkpoint.config else None
    kind = "a language model" if isinstance(model, CausalLM) else "OpenVLA-OFT" if checkpoint.is_openvla else None
    if bool(kind) != (to == "hf"):
        fix = "--to hf" if kind else "--to trainbook, openpi-torch or rlinf"
        raise UserError(f"{checkpoint.folder} is {kind or 'a robot policy'}. Pass {fix}.")

    if isinstance(model, CausalLM):
        sizes = read_architecture(checkpoint.folder / MODEL_FILES)
        weights = PlainWeights.of_transformers(checkpoint, language.leaf_table(sizes, model), model.lora_scale, wanted)
        files = {file.name: file.read_bytes() for file in (checkpoint.folder / MODEL_FILES).iterdir()}
        settings = {key: value for key, value in json.loads(files["config.json"]).items() if key != "torch_dtype"}
        files["config.json"] = json.dumps(settings | {"dtype": _widest(weights).name}, indent=2).encode()
    elif checkpoint.is_openvla:
        openvla = openvla_of(checkpoint)
        weights = PlainWeights.of_transformers(checkpoint, leaves_of(openvla), openvla.lora_scale, wanted)
        files = openvla_files.small_files(checkpoint.model_files)
        files |= {openvla_files.STATISTICS: stats_file.read_bytes()} if stats_file else {}
        if tokenizer := checkpoint.tokenizer and checkpoint.tokenizer.model:
            files["tokenizer.model"] = tokenizer
    else:
        architecture, horizon = architecture_of(checkpoint)
        if architecture.expert is None and to != "trainbook":
            raise UserError(f"{checkpoint.folder} is pi0-FAST, which has no Torch layout. Pass --to trainbook.")
        if unused := sorted(checkpoint.shapes.keys() - {leaf.name for leaf in leaf_table(architecture)}):
            raise UserError(
                f"{checkpoint.folder} has tensors that the model lacks, which would be lost: {abridged(unused)}."
            )
        weights = PlainWeights.of_policy(checkpoint, architecture, wanted)
        under = "" if to == "rlinf" else "assets/"
        stats = _statistics(checkpoint, stats_file, asset_id)
        files = {f"{under}{name}/{norm_stats.FILE_NAME}": content for name, content in stats.items()}
        files |= _descriptions(checkpoint, weights, architecture, horizon, to)

    size = sum(leaf.size * weights.dtype(leaf).itemsize for leaf in weights.leaves)
    if size > (free := shutil.disk_usage(nearest_existing(destination.absolute())).free):
        raise UserError(f"{destination} would take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. Make room.")
    with new_folder(destination.absolute()) as folder:
        for name, content in files.items():
            write_bytes(folder / name, content)
        if to == "trainbook":
            _write_tree(folder, weights)
        else:
            _write_file(folder / torch_tree.FILE, weights, to)

    log.info("Wrote %s: %s parameters.", destination, f"{sum(leaf.size for leaf in weights.leaves):,}")
    if weights.adapters:
        log.info("Merged the adapters of %d weights.", len(weights.adapters))
    if isinstance(checkpoint.params, TorchTree) and checkpoint.params.unused:
        log.info("Left out, as the model never reads them: %s.", abridged(checkpoint.params.unused))


def _write_tree(folder: Path, weights: PlainWeights) -> None:
    """With sums, by which `verify` and preflight check it."""
    written = [
        store.write_slice(folder / "params", f"params/{leaf.name}", leaf, layer, next(pieces))
        for leaf in weights.leaves
        for pieces in [weights.slices(leaf)]
        for layer in leaf.layers
    ]
    store.close_tree(folder / "params", written)
    write_bytes(folder / digests.SUMS, digests.as_sums(digests.listing(folder)))


def _write_file(file: Path, weights: PlainWeights, to: Literal["openpi-torch", "rlinf", "hf"]) -> None:
    def places(leaf: Leaf, layer: int | None) -> list[torch_names.Place]:
        return [torch_names.Place(leaf.name)] if to == "hf" else torch_names.places(leaf, layer, to)

    def parts(leaf: Leaf, layer: int | None, piece: np.ndarray) -> Iterator[tuple[str, int, np.ndarray]]:
        for place in places(leaf, layer):
            array = piece if place.entry is None else piece[place.entry]
            yield place.tensor, place.part, place.form.to_tensor(array).astype(tensors[place.tensor].dtype, copy=False)

    def values() -> Iterator[tuple[str, int, np.ndarray]]:
        for leaf in weights.leaves:
            pieces = weights.slices(leaf)
            for layer in leaf.layers:
                yield from parts(leaf, layer, next(pieces))

    tensors: dict[str, Stored] = {}
    for leaf in weights.leaves:
        for place in (place for layer in leaf.layers for place in places(leaf, layer)):
            own = Stored(place.tensor_shape(leaf), weights.dtype(leaf))
            if tensors.setdefault(place.tensor, own) != own:  # its parts differ in type
                tensors[place.tensor] = own._replace(dtype=np.dtype(np.float32))
    metadata = {"format": "pt"} if to == "hf" else {}
    if to == "openpi-torch":  # whose loader wants the head that it never uses, and to be told of the tied embedding
        (vocab_size, _), dtype = tensors[torch_names.EMBEDDING]
        tensors[torch_names.UNUSED_HEAD] = Stored((vocab_size, tensors["action_in_proj.bias"].shape[0]), dtype)
        metadata = {torch_names.TIED_EMBEDDING: torch_names.EMBEDDING}
    write_tensors(file, tensors, values(), metadata)


def _statistics(checkpoint: Checkpoint, given: Path | None, asset_id: str | None) -> dict[str, bytes]:
    """The files' bytes, by asset id."""
    own = checkpoint.stats_files()
    if given is None:
        if not own:
            log.warning("%s has no statistics, which serving needs. Pass --norm-stats FILE.", checkpoint.folder)
        return {name: file.read_bytes() for name, file in own.items()}
    norm_stats.read_norm_stats(given)
    folders = given.absolute().parent.parts
    below_assets = "/".join(folders[len(folders) - folders[::-1].index("assets") :]) if "assets" in folders else ""
    if not (name := asset_id or (next(iter(own)) if len(own) == 1 else below_assets)):
        raise UserError(
            f"The statistics in {given} need a name. Pass --asset-id, such as physical-intelligence/libero."
        )
    registry.Assets(asset_id=name)  # checks that it stays inside the folder
    return {name: given.read_bytes()}


def _descriptions(
    checkpoint: Checkpoint, weights: PlainWeights, architecture: Architecture, horizon: int | None, to: Target
) -> dict[str, bytes]:
    """What the tensors do not show: for us the sizes, the origin and the tokenizers, and for others `config.json`."""

    def variant(size: GemmaSize) -> str | None:
        return next((name for name, known in GEMMA_SIZES.items() if known == size.with_lora(0)), None)

    described: dict[str, dict[str, object]] = {
        "sizes.json": {"action_horizon": horizon, "vision": attrs.asdict(architecture.vision)}
    }
    if checkpoint.origin:
        described[ORIGIN] = checkpoint.origin
    if to != "trainbook":
        assert architecture.expert is not None
        tokens = (
            for_robots(checkpoint.config).model.max_token_len if checkpoint.config else 200 if architecture.pi05 else 48
        )
        kind = _widest(weights).name if weights.wanted is None else weights.wanted.name
        described["config.json"] = {
            "action_dim": architecture.action_dim,
            "action_horizon": horizon,
            "paligemma_variant": variant(architecture.language),
            "action_expert_variant": variant(architecture.expert),
            **(
                {"max_token_len": tokens, "pi05": architecture.pi05, "pcd": False, "dtype": kind}
                if to == "rlinf"
                else {"precision": kind}
            ),
        }
    files = {name: json.dumps(content, indent=2).encode() for name, content in described.items()}
    tokenizers = (checkpoint.folder / TOKENIZER, *(checkpoint.folder / ACTION_TOKENIZER).glob("*.json"))
    return files | {
        file.relative_to(checkpoint.folder).as_posix(): file.read_bytes() for file in tokenizers if file.is_file()
    }


def _widest(weights: PlainWeights) -> np.dtype:
    return max(map(weights.dtype, weights.leaves), key=lambda dtype: dtype.itemsize)
