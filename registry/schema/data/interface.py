"""The base class of every kind of data."""

from typing import Any, ClassVar

from registry.schema.kinds import Kind, section

BUILTIN = "builtin:"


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
    def transform_names(self) -> tuple[str, ...]:
        """The user's transforms that the data passes through."""
        return ()
