"""The sizes of the pi0 model in a checkpoint."""

import attrs

from registry.schema import Pi0Family
from registry.schema.models.sizes import GemmaSize
from robots.errors import abridged
from robots.files import read_json
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.table import leaf_table


def architecture_of(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """The sizes of the whole model in a checkpoint, and its action horizon if the checkpoint records one."""
    horizon: int | None
    if checkpoint.config:
        model = checkpoint.config.model
        assert isinstance(model, Pi0Family)
        architecture, horizon = Architecture.from_config(model), model.action_horizon
    else:
        architecture, horizon = _sizes_without_config(checkpoint)
    if misfits := checkpoint.misfits(leaf_table(architecture)):
        raise CheckpointError(f"{checkpoint.folder} is not a whole {architecture.title} model: {abridged(misfits)}.")
    return architecture, horizon


def _sizes_without_config(checkpoint: Checkpoint) -> tuple[Architecture, int | None]:
    """The sizes of a checkpoint that another tool wrote.

    Shapes tell all but the action horizon and LoRA's alpha. A `config.json` or `sizes.json` may add those.
    """
    try:
        architecture = Architecture.from_shapes(checkpoint.shapes)
    except KeyError as error:
        raise CheckpointError(f"{checkpoint.folder} is not a model of the pi0 family: it lacks {error}.") from None
    files = (checkpoint.folder / name for name in ("config.json", "sizes.json"))
    theirs, stated = (dict(read_json(file) if file.is_file() else {}) for file in files)
    horizon = stated.get("action_horizon") or theirs.get("action_horizon") or theirs.get("chunk_size")  # LeRobot's word

    def with_alpha(size: GemmaSize, name: str) -> GemmaSize:
        lora = stated.get(name, {}).get("lora") or {}
        return attrs.evolve(size, lora_alpha=float(lora.get("alpha", size.lora_alpha)))

    expert = architecture.expert and with_alpha(architecture.expert, "action_expert")
    return attrs.evolve(architecture, language=with_alpha(architecture.language, "paligemma"), expert=expert), horizon
