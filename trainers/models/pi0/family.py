"""The pi0 family: its models from a config, and from a checkpoint."""

import logging
from collections.abc import Iterator
from typing import Any

from registry.schema import Pi0Config, Pi0FASTConfig, RobotConfig, TrainConfig
from registry.schema.data.interface import BUILTIN
from robots.errors import Findings, UserError, abridged
from robots.spec import SLOTS
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape, padded_length
from trainers.models.pi0 import action_tokenizer, foreign
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.as_lerobot import AsLeRobot
from trainers.models.pi0.layouts import AsTorch, AsTree
from trainers.models.pi0.sizes import architecture_of
from trainers.models.pi0.spec import FastSpec, FlowSpec, PaliGemmaSpec
from trainers.models.prompted import PromptedFamily, stored_shape

log = logging.getLogger(__name__)


class Pi0(PromptedFamily):
    """pi0, pi0.5 and pi0-FAST."""

    title = "a robot policy of the pi0 family"
    layouts = {  # noqa: RUF012
        "trainbook": AsTree(),
        "openpi-torch": AsTorch("openpi-torch"),
        "rlinf": AsTorch("rlinf"),
        "lerobot": AsLeRobot("openpi-torch"),
    }

    def outline(self, config: Any) -> PaliGemmaSpec:
        model, robot, text = config.model, config.data.robot, padded_length(config.model.max_token_len)
        cameras = tuple(camera.slot for camera in robot.cameras if camera.slot in SLOTS) if robot else SLOTS
        shape = BatchShape(config.data.chosen_slots or cameras, text, model.action_horizon, text)
        return _spec(config, Architecture.from_config(model), shape)

    def restore(self, checkpoint: Checkpoint, config: Any) -> PaliGemmaSpec:
        architecture, horizon = architecture_of(checkpoint)
        if config is None:
            config = TrainConfig(name="checkpoint", model=Pi0Config() if architecture.expert else Pi0FASTConfig())
        elif misfits := list(_misfits(architecture, Architecture.from_config(config.model))):
            raise UserError(f"{checkpoint.folder} is not a model of {config.name}: {abridged(misfits)}.")
        else:
            config, horizon = foreign.as_trained(checkpoint, config), config.model.action_horizon
        return _spec(config, architecture, stored_shape(checkpoint, SLOTS, horizon or 0))

    def entry_in(self, checkpoint: Checkpoint) -> TrainConfig | None:
        return foreign.entry_in(checkpoint)

    def fetch(self, config: Any, findings: Findings) -> None:
        if isinstance(config.model, Pi0FASTConfig) and not config.model.action_tokenizer.startswith(BUILTIN):
            with findings.check():
                action_tokenizer.open_codec(config.model, fetch=True)
                log.info("Action tokenizer: %s is here.", config.model.action_tokenizer)
        super().fetch(config, findings)


def _spec(config: RobotConfig, architecture: Architecture, shape: BatchShape) -> PaliGemmaSpec:
    return (FlowSpec if architecture.expert else FastSpec)(config=config, architecture=architecture, shape=shape)


def _misfits(found: Architecture, wanted: Architecture) -> Iterator[str]:
    """How a checkpoint differs from the config in what requests are prepared for.

    The transformers' sizes are not compared, as they come from the weights.
    """
    if found.title != wanted.title:
        yield f"it is {found.title}, not {wanted.title}. Pass --config with an entry of that kind"
        return
    for field in ("action_dim", "image_size"):
        if (size := getattr(found, field)) != getattr(wanted, field):
            yield f"its {field} is {size}. Pass --model.{field.replace('_', '-')} {size}"
