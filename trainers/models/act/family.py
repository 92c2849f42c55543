"""ACT's family: its starting weights, and its model from a config or a checkpoint."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs

from registry.schema import ACTConfig, WeightLoader
from registry.schema.models.act import RESNET
from robots.errors import Findings, abridged
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, Source, count, misfits
from trainers.core.search import Search
from trainers.data.interface import DataSpec
from trainers.models import starting_weights
from trainers.models.act.spec import ACTSpec
from trainers.models.act.table import BACKBONE, backbone_leaves
from trainers.models.interface import Family
from trainers.models.starting_weights import Start
from trainers.models.unprompted import sizes_for, stored_sizes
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
        config = config or checkpoint.config
        spec = ACTSpec(config=config, data=stored_sizes(checkpoint, config))
        spec.check_holds(checkpoint, "Use the --model flags that it was trained with.")
        return spec

    def fetch(self, config: Any, findings: Findings) -> None:
        starting_weights.fetch(config, findings)
        if config.model.backbone and not config.weight_loader.params_path:
            with findings.check():
                log.info("Backbone: %s", assets.resolve(config.model.backbone, fetch=True))


def _start(config: Any, *, fetch: bool) -> Start | None:
    """A new run's weights: a whole ACT if the config names one, or else the backbone. None before their download."""
    loader, model = config.weight_loader, config.model
    if loader.params_path:
        if (path := starting_weights.locate(config, fetch=fetch)) is None:
            return None
        pins.check([path], loader.sha256, loader.revision, "--weight-loader")
        return Start(seed=config.seed, stored=Checkpoint(path))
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
