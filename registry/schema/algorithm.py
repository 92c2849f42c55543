"""What one step of a run does."""

from typing import Literal

import attrs

from registry.schema.fields import POSITIVE, operational, setting, tag


@attrs.frozen(kw_only=True)
class Supervised:
    """Imitation of recorded actions: one optimizer update a step."""

    type: Literal["supervised"] = tag("supervised")
    augment: bool = setting(True, "Crop, rotate and recolour the training pictures at random.")
    val_samples: int = operational(256, "Held-out frames, spread evenly, over which val_loss is taken.", POSITIVE)
    simulator: Literal["reach"] | None = operational(None, "Also measure closed-loop success_rate in this simulator.")
    eval_episodes: int = operational(100, "Simulator episodes in one evaluation.", POSITIVE)
