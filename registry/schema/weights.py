"""The weights that a run starts from."""

from typing import Any

import attrs

from registry.schema.fields import NOT_EMPTY, PINS, Rule, operational, setting

ENTRY = "entry:"
WEAK_START = "builtin:demo"

_PINNED = Rule(
    lambda pin: all(isinstance(pin.get(key), str) for key in ("source", "path", "sha256")),
    "what a run has recorded, with a source, a path and a sha256",
)


@attrs.frozen(kw_only=True)
class WeightLoader:
    """The weights that a new run starts from."""

    params_path: str | None = setting(
        None,
        "A checkpoint in any layout: a path, CONFIG/EXP_NAME, gs:// URL or Hub id. None starts from random "
        f"weights. {WEAK_START} first trains the model on the data as the demo does. "
        f"{ENTRY}NAME is the last checkpoint of that entry's run of the same exp_name, and {ENTRY}NAME/best its best.",
        NOT_EMPTY,
    )
    revision: str | None = setting(None, "Hub revision of the weights. A local copy is held to a commit.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that the weights must have: FILE:HEX, or the HEX alone.", PINS)
    allow_random: bool = operational(False, "Let a full-size model start from random weights when there is no path.")
    pinned: dict[str, Any] | None = operational(
        None,
        "What params_path led to when a run began. A repeat takes those weights. None takes today's.",
        _PINNED,
        hash=False,
    )

    @property
    def pin(self) -> dict[str, Any] | None:
        """`pinned`, unless `params_path` or `revision` has been changed since."""
        pin = self.pinned
        return pin if pin and (pin["source"], pin.get("revision")) == (self.params_path, self.revision) else None

    @property
    def entry(self) -> tuple[str, str] | None:
        """The name of the entry that `params_path` starts from, and what follows it, such as "best"."""
        if not (self.params_path or "").startswith(ENTRY):
            return None
        name, _, which = (self.params_path or "").removeprefix(ENTRY).partition("/")
        return name, which
