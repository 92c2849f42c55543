"""Writes pi0 and pi0.5 in LeRobot's layout. Their tensors are those of openpi's Torch model."""

import json
import logging
from collections.abc import Collection
from typing import Any

import attrs

import registry
from registry.schema import for_robots
from registry.schema.models.sizes import GEMMA_SIZES, PALIGEMMA_VOCAB_SIZE, VISION_SIZES
from robots import SLOTS
from robots.errors import UserError
from robots.tokenizers import JsonTokenizer
from robots.transforms import Normalize
from trainers.checkpoint.folder import LEROBOT_TOKENIZER, Checkpoint
from trainers.models import stored_statistics
from trainers.models.layouts import Export, Wishes
from trainers.models.lerobot import reading, writing
from trainers.models.pi0 import foreign
from trainers.models.pi0.layouts import AsTorch
from trainers.models.pi0.sizes import architecture_of
from trainers.models.prompted import stored_shape

log = logging.getLogger(__name__)

_TOKENIZER_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}


@attrs.frozen
class AsLeRobot(AsTorch):
    """The layout of LeRobot's `PI0Policy` and `PI05Policy`. It is read as openpi's."""

    def recognises(self, names: Collection[str]) -> bool:
        return False

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        weights, files = super().export(checkpoint, wishes)
        config: Any = registry.from_dict(checkpoint.origin["config"]) if checkpoint.origin else None
        if not (config := config or foreign.entry_in(checkpoint)):
            raise UserError(
                f"{checkpoint.folder} does not say which robot it is for, which LeRobot's processors need. Only a "
                "checkpoint of trainbook's or LeRobot's can be written for LeRobot."
            )
        config = foreign.as_trained(checkpoint, for_robots(config))
        (sizes, _), model, tokenizer = architecture_of(checkpoint), config.model, checkpoint.tokenizer
        shown = [camera.slot for camera in config.data.robot.cameras]
        slots = [slot for slot in stored_shape(checkpoint, SLOTS, 0).cameras if slot in shown]
        own_sizes = [sizes.vision, *(size.with_lora(0) for size in sizes.gemmas.values()), sizes.vocab_size]
        usual = [VISION_SIZES["so400m"], GEMMA_SIZES["gemma_2b"], GEMMA_SIZES["gemma_300m"], PALIGEMMA_VOCAB_SIZE]
        is_json = isinstance(tokenizer, JsonTokenizer)
        obstacles = {
            "other sizes than the published ones": own_sizes != usual,
            "a tokenizer of its own": tokenizer and not is_json and tokenizer.vocab_size != PALIGEMMA_VOCAB_SIZE,
            "the padded state of LeRobot 0.4": model.preparation == "lerobot_0_4",
        }
        writing.check_carries(checkpoint.folder, config.data, slots, obstacles)
        if model.preparation is None:
            log.warning(
                "LeRobot shrinks pictures without antialiasing, and leaves underscores in a prompt without the state. "
                "For this policy's exact actions, give it pictures of %d pixels and plain prompts.",
                model.image_size,
            )

        name = foreign.PALIGEMMA
        tokenize = writing.step(reading.TOKENIZE, max_length=model.max_token_len, tokenizer_name=name)
        if tokenizer and is_json:
            tokenize["artifacts"] = {"tokenizer_name": (name := LEROBOT_TOKENIZER.partition("/")[0])}
            tokenize["config"]["tokenizer_name"] = name
            files[LEROBOT_TOKENIZER] = tokenizer.model or b""
            files[f"{name}/tokenizer_config.json"] = json.dumps(_TOKENIZER_CONFIG).encode()
        text = writing.step(reading.WRITE_STATE if model.pi05 and model.discrete_state_input else reading.NEW_LINE)
        stats = stored_statistics.of_checkpoint(checkpoint, config, wishes.stats_file).values
        normalize, cameras = Normalize(stats, model.uses_quantiles), dict.fromkeys(slots, [model.image_size] * 2)
        files |= writing.files(_settings(config), config.data, cameras, normalize, prompt=[text, tokenize])
        return Export(weights, files)


def _settings(config: Any) -> dict[str, Any]:
    """The policy's `config.json`. Newer fields are left out at their defaults, as older versions refuse them."""
    model = config.model
    newer = {
        "use_relative_actions": config.data.use_delta_joint_actions,
        "rtc_training_max_delay": model.pi05 and model.max_delay,
    }
    return {
        "type": "pi05" if model.pi05 else "pi0",
        "dtype": model.precision,
        "chunk_size": model.action_horizon,
        "n_action_steps": model.action_horizon,
        "max_state_dim": model.action_dim,
        "max_action_dim": model.action_dim,
        "image_resolution": [model.image_size] * 2,
        "tokenizer_max_length": model.max_token_len,
        "num_inference_steps": config.algorithm.predict_options.get("flow_steps", 10),
    } | {name: value for name, value in newer.items() if value}
