"""The weights that a run starts from."""

import attrs

from registry.schema.fields import NOT_EMPTY, PINS, operational, setting

WEAK_START = "builtin:demo"


@attrs.frozen(kw_only=True)
class WeightLoader:
    """The weights that a new run starts from."""

    params_path: str | None = setting(
        None,
        f"A checkpoint in any layout: a path, gs:// URL or Hub id. None starts from random weights. {WEAK_START} "
        "first trains the model on the data as the demo does.",
        NOT_EMPTY,
    )
    revision: str | None = setting(None, "Hub revision of the weights. A local copy is held to a commit.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that the weights must have: FILE:HEX, or the HEX alone.", PINS)
    allow_random: bool = operational(False, "Let a full-size model start from random weights when there is no path.")
