"""The layouts of pi0's checkpoints: the tree of openpi's JAX trainer, which is also ours, and two Torch layouts."""

import json
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import registry
from registry.schema import Pi0Config
from registry.schema.models.sizes import GEMMA_SIZES, GemmaSize
from robots import SLOTS, norm_stats
from robots.errors import UserError, abridged
from robots.files import write_bytes
from trainers.checkpoint import store
from trainers.checkpoint.folder import ACTION_TOKENIZER, ORIGIN, TENSORS, TOKENIZER, Checkpoint, check_if_recorded
from trainers.checkpoint.tensor_file import Stored, write_tensors
from trainers.core.leaves import Leaf
from trainers.models.layouts import Export, Layout, Wishes
from trainers.models.lerobot import reading
from trainers.models.pi0 import foreign, torch_names
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.projections import gemma_projections
from trainers.models.pi0.sizes import architecture_of
from trainers.models.pi0.table import leaf_table
from trainers.models.pi0.torch_names import TorchLayout, places
from trainers.models.pi0.torch_tree import TorchTree
from trainers.models.plain_weights import Adapter, PlainWeights, scaled_product
from trainers.system.assets import digests

log = logging.getLogger(__name__)


class AsTree(Layout):
    """The layout with leaves under their own names, as a plain orbax tree."""

    def recognises(self, names: Collection[str]) -> bool:
        return any(name.startswith("PaliGemma/") for name in names)

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        return _export(checkpoint, wishes, *architecture_of(checkpoint), statistics_under="assets/")

    def write(self, folder: Path, weights: PlainWeights) -> None:
        """Write the tree, with the checksums by which `verify` and preflight check it."""
        written = [
            store.write_slice(folder / "params", f"params/{leaf.name}", leaf, layer, next(pieces))
            for leaf in weights.leaves
            for pieces in [weights.slices(leaf)]
            for layer in leaf.layers
        ]
        store.close_tree(folder / "params", written)
        write_bytes(folder / digests.SUMS, digests.as_sums(digests.listing(folder)))


@attrs.frozen
class AsTorch(Layout):
    """The layout of one safetensors file, with the tensors of openpi's Torch model or of RLinf's."""

    name: TorchLayout

    def recognises(self, names: Collection[str]) -> bool:
        return any(("llm.layers." if self.name == "rlinf" else "paligemma_with_expert.") in name for name in names)

    def read(self, folder: Path) -> TorchTree:
        return TorchTree(folder)

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        (architecture, horizon), is_rlinf = architecture_of(checkpoint), self.name == "rlinf"
        if architecture.expert is None:
            raise UserError(f"{checkpoint.folder} is pi0-FAST, which has no Torch layout. Pass --to trainbook.")
        weights, files = _export(
            checkpoint, wishes, architecture, horizon, statistics_under="" if is_rlinf else "assets/"
        )
        model: Any = checkpoint.config.model if checkpoint.config else Pi0Config(pi05=architecture.pi05)
        theirs = {
            "max_token_len": model.max_token_len,
            "pi05": architecture.pi05,
            "pcd": False,
            "dtype": weights.widest.name,
        }
        described = {
            "action_dim": architecture.action_dim,
            "action_horizon": horizon,
            "paligemma_variant": _variant(architecture.language),
            "action_expert_variant": _variant(architecture.expert),
            **(theirs if is_rlinf else {"precision": weights.widest.name}),
        }
        return Export(weights, files | {"config.json": _as_json(described)})

    def write(self, folder: Path, weights: PlainWeights) -> None:
        def parts(leaf: Leaf, layer: int | None, piece: np.ndarray) -> Iterator[tuple[str, int, np.ndarray]]:
            for place in places(leaf, layer, self.name):
                array = place.form.to_tensor(piece if place.entry is None else piece[place.entry])
                yield place.tensor, place.part, array.astype(tensors[place.tensor].dtype, copy=False)

        def values() -> Iterator[tuple[str, int, np.ndarray]]:
            for leaf in weights.leaves:
                pieces = weights.slices(leaf)
                for layer in leaf.layers:
                    yield from parts(leaf, layer, next(pieces))

        tensors: dict[str, Stored] = {}
        for leaf in weights.leaves:
            for place in (place for layer in leaf.layers for place in places(leaf, layer, self.name)):
                own = Stored(place.tensor_shape(leaf), weights.dtype(leaf))
                if tensors.setdefault(place.tensor, own) != own:  # its parts differ in type
                    tensors[place.tensor] = own._replace(dtype=np.dtype(np.float32))
        metadata = {}
        if (
            self.name == "openpi-torch"
        ):  # whose loader wants the head that it never uses, and word of the tied embedding
            (vocab_size, _), dtype = tensors[torch_names.EMBEDDING]
            tensors[torch_names.UNUSED_HEAD] = Stored((vocab_size, tensors["action_in_proj.bias"].shape[0]), dtype)
            metadata = {torch_names.TIED_EMBEDDING: torch_names.EMBEDDING}
        write_tensors(folder / TENSORS, tensors, values(), metadata)


def _export(
    checkpoint: Checkpoint, wishes: Wishes, architecture: Architecture, horizon: int | None, *, statistics_under: str
) -> Export:
    """The merged weights, with what they do not show: the statistics, the sizes, the origin and the tokenizers."""
    leaves = {leaf.name: leaf for leaf in leaf_table(architecture)}
    if unused := sorted(checkpoint.shapes.keys() - leaves.keys()):
        raise UserError(
            f"{checkpoint.folder} has tensors that the model lacks, which would be lost: {abridged(unused)}."
        )
    adapters = {}
    for suffix, size in architecture.gemmas.items():
        projections = gemma_projections(size, suffix)
        for projection in projections if size.lora_rank else ():
            weight, a, b = (f"PaliGemma/llm/layers/{name}" for name in projection[:3])
            # As in openpi, the output's second factor is summed over the heads.
            change = scaled_product(projection.lora_scale, sums_b=projection is projections.output)
            adapters[weight] = Adapter(leaves[a], leaves[b], change)

    stats = _statistics(checkpoint, wishes.stats_file, wishes.asset_id)
    files = {f"{statistics_under}{name}/{norm_stats.FILE_NAME}": content for name, content in stats.items()}
    sizes = {"action_horizon": horizon, "vision": attrs.asdict(architecture.vision)}
    known = foreign.trained_as(checkpoint)
    files["sizes.json"] = _as_json(sizes | ({foreign.KEY: known} if known else {}))
    if checkpoint.origin:
        files[ORIGIN] = _as_json(checkpoint.origin)
    elif reading.has_statistics(checkpoint.folder) and (entry := foreign.entry_in(checkpoint)):
        files[ORIGIN] = _as_json({"config": registry.to_dict(entry), "batch_shape": {"cameras": SLOTS}})
    if (tokenizer := checkpoint.tokenizer) and tokenizer.model:
        files[TOKENIZER] = tokenizer.model
    for file in (checkpoint.folder / ACTION_TOKENIZER).glob("*.json"):
        files[file.relative_to(checkpoint.folder).as_posix()] = file.read_bytes()
    plain = [leaf for leaf in leaves.values() if not leaf.adapter]
    return Export(PlainWeights(checkpoint, plain, adapters, wishes.dtype), files)


def _statistics(checkpoint: Checkpoint, given: Path | None, asset_id: str | None) -> dict[str, bytes]:
    """The content of the statistics files to export, by asset id."""
    own = checkpoint.stats_files()
    if not (given or own) and reading.has_statistics(checkpoint.folder):
        return {"lerobot": reading.Folder.read(checkpoint.folder).statistics.content}
    if given is None:
        if not own:
            log.warning("%s has no statistics, which serving needs. Pass --norm-stats FILE.", checkpoint.folder)
        for file in own.values():
            check_if_recorded(file)
        return {name: file.read_bytes() for name, file in own.items()}
    norm_stats.read_norm_stats(given)
    check_if_recorded(given)
    folders = given.absolute().parent.parts
    below_assets = "/".join(folders[len(folders) - folders[::-1].index("assets") :]) if "assets" in folders else ""
    if not (name := asset_id or (next(iter(own)) if len(own) == 1 else below_assets)):
        raise UserError(
            f"The statistics in {given} need a name. Pass --asset-id, such as physical-intelligence/libero."
        )
    registry.Assets(asset_id=name)  # checks that it stays inside the folder
    return {name: given.read_bytes()}


def _variant(size: GemmaSize) -> str | None:
    return next((name for name, known in GEMMA_SIZES.items() if known == size.with_lora(0)), None)


def _as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
