"""The base class of every kind of data."""

from collections.abc import Mapping
from typing import Any, ClassVar

from registry.schema.fields import NOT_NEGATIVE
from registry.schema.kinds import Kind, section

BUILTIN = "builtin:"
SPLIT_SEED = (
    None,
    "Decides what val_fraction holds out, so that adding or excluding data moves nothing else. None goes by seed.",
    NOT_NEGATIVE,
)


@section
class DataConfig(Kind, noun="data"):
    """The base of every `data` section.

    Attributes:
        implementation: The `trainers.data.interface.DataSource` that opens the data, or a pointer to that.
        gives: "episodes" or "prompts". A model can train on the data if that is what the model `reads`.
    """

    implementation: ClassVar[Any] = None
    gives: ClassVar[str]

    @property
    def own_transforms(self) -> tuple[Any, ...]:
        """The user's transforms that the data passes through, as names or values."""
        return ()

    def read_overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Overrides by dotted path, with those added that follow from them for this data."""
        return dict(values)
