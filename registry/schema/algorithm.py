"""What one step of a run does."""

from typing import Literal

import attrs

from registry.schema.fields import POSITIVE, operational, setting, tag


@attrs.frozen(kw_only=True)
class Supervised:
    """Imitation of recorded actions: one optimizer update a step."""

    type: Literal["supervised"] = tag("supervised")
    augment: bool = setting(True, "Crop, rotate and recolour the training pictures at random.")
    mask_padded_steps: bool = setting(False, "Leave the steps past an episode's end out of the loss.")
    mask_padded_dimensions: bool = setting(False, "Leave the dimensions that only pad an action out of the loss.")
    val_samples: int = operational(256, "Held-out frames, spread evenly, over which val_loss is taken.", POSITIVE)
    simulator: Literal["reach"] | None = operational(None, "Also measure closed-loop success_rate in this simulator.")
    eval_episodes: int = operational(100, "Simulator episodes in one evaluation.", POSITIVE)
