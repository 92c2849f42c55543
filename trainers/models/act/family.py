"""ACT's family: its starting weights, and its model from a config or a checkpoint."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import attrs

import registry
from registry.overrides import as_flags
from registry.schema import ACTConfig, TrainConfig, WeightLoader
from registry.schema.models.act import RESNET
from robots.errors import Findings, abridged
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, Source, count, misfits
from trainers.core.search import Search
from trainers.data.interface import DataSpec
from trainers.models import starting_weights
from trainers.models.act.layouts import AsLeRobot, entry_in
from trainers.models.act.spec import ACTSpec
from trainers.models.act.table import BACKBONE, backbone_leaves
from trainers.models.interface import Family
from trainers.models.loading import family_in, open_checkpoint
from trainers.models.starting_weights import Start
from trainers.models.unprompted import sizes_for
from trainers.system import assets
from trainers.system.assets import digests, pins

log = logging.getLogger(__name__)

_RESNET_SHA256 = "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81"


@attrs.frozen(kw_only=True)
class FromBackbone(Start):
    """A pretrained ResNet under fresh transformers."""

    file: TensorFile

    def fresh(self) -> Source:
        drawn, read = super().fresh(), self.file.read
        return lambda leaf: [read(leaf.name.removeprefix(BACKBONE))] if leaf.name.startswith(BACKBONE) else drawn(leaf)

    def report(self, leaves: Sequence[Leaf]) -> None:
        fresh = [leaf for leaf in leaves if not leaf.name.startswith(BACKBONE)]
        log.info("Weights: the backbone from %s; fresh, from seed %d: %s.", self.file.path, self.seed, count(fresh))

    def identify(self, loader: WeightLoader) -> dict[str, Any]:
        return super().identify(loader) | {"backbone_sha256": digests.of_file(self.file.path)}


class ACT(Family):
    """ACT, whose checkpoints open on both backends."""

    title = "ACT"
    layouts = {"lerobot": AsLeRobot()}  # noqa: RUF012

    def prepare(self, search: Search, config: Any, data: DataSpec | None, resumed: Checkpoint | None) -> ACTSpec | None:
        sources = config.weight_loader.params_path, config.model.backbone
        start = None if resumed else search.find("the weights", lambda: _start(config, fetch=search.fetch), *sources)
        if not (data and data.draw and (start or resumed)):
            return None
        spec = ACTSpec(config=config, data=sizes_for(config, data), start=start)
        with search.findings.check():
            start.check_fit(config, spec.leaves) if start else None
        return spec

    def restore(self, checkpoint: Checkpoint, config: Any) -> ACTSpec:
        own: Any = entry_in(checkpoint)
        if config and not checkpoint.origin and (found := _contradictions(config, own)):
            raise CheckpointError(f"{checkpoint.folder} was trained otherwise. Leave out --config, or pass {found}.")
        return ACTSpec.of(checkpoint, config or own)

    def entry_in(self, checkpoint: Checkpoint) -> TrainConfig:
        return entry_in(checkpoint)

    def fetch(self, config: Any, findings: Findings) -> None:
        starting_weights.fetch(config, findings)
        if config.model.backbone and not config.weight_loader.params_path:
            with findings.check():
                log.info("Backbone: %s", assets.resolve(config.model.backbone, fetch=True))


def _contradictions(config: TrainConfig, own: TrainConfig) -> str:
    """The flags under which a config would run a LeRobot policy as it was trained, where its shapes do not tell."""
    paths = ["model.heads", "model.min_deviation", "model.normalization", "model.image_size", "data.adapt_to_pi"]
    given, wanted = registry.flatten(config), registry.flatten(own)
    return as_flags(
        {path: wanted[path] for path in [*paths, "data.use_delta_joint_actions"] if given[path] != wanted[path]}
    )


def _start(config: Any, *, fetch: bool) -> Start | None:
    """A new run's weights: a whole ACT if the config names one, or else the backbone. None before their download."""
    loader, model = config.weight_loader, config.model
    if loader.params_path:
        if (path := starting_weights.locate(config, fetch=fetch)) is None:
            return None
        pins.check([path], loader.sha256, loader.revision, "--weight-loader")
        checkpoint = open_checkpoint(path)
        if (
            isinstance(family_in(checkpoint), ACT)
            and (heads := cast(Any, entry_in(checkpoint)).model.heads) != model.heads
        ):
            raise CheckpointError(f"{checkpoint.folder} has {heads} attention heads. Pass --model.heads {heads}.")
        return Start(seed=config.seed, stored=checkpoint)
    if model.backbone is None:
        return Start(seed=config.seed)
    path = assets.resolve(model.backbone, fetch=fetch)
    return FromBackbone(seed=config.seed, file=_checked(TensorFile(path.absolute()), model)) if path else None


def _checked(file: TensorFile, model: ACTConfig) -> TensorFile:
    if model.backbone == RESNET and digests.of_file(file.path) != _RESNET_SHA256:
        raise CheckpointError(f"{file.path} is not the published ResNet-18. Delete it, and it is downloaded again.")
    shapes = {BACKBONE + name: tensor.shape for name, tensor in file.tensors.items()}
    wrong = misfits(backbone_leaves(model), shapes) + ["it has more layers"] * (
        f"{BACKBONE}layer1.2.bn1.bias" in shapes
    )
    if wrong:
        raise CheckpointError(
            f"{file.path} is not a ResNet-18 of {model.backbone_width} channels: {abridged(wrong)}. Pass "
            "--model.backbone with one that has torchvision's names, or with None."
        )
    return file
