"""The base classes of every kind of model."""

from typing import Any, ClassVar, Literal

from registry.schema.fields import POSITIVE, at_most, setting
from registry.schema.kinds import Kind, section

BackendName = Literal["jax", "torch"]
Precision = Literal["bfloat16", "float32"]
PrecisionOrFp8 = Literal["bfloat16", "float32", "float8"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Normalization = Literal["z_score", "quantile"]
Ability = Literal["act", "imitate", "explore", "generate"]

BYTE_TOKENIZER = "builtin:bytes"
DTYPE = "Type of the arithmetic. Trained weights are float32 either way."
HORIZON = ("Steps in one chunk of actions.", POSITIVE, at_most(10_000))


@section
class ModelConfig(Kind, noun="model"):
    """The base of every `model` section.

    Attributes:
        implementation: The model's `trainers.models.interface.Family`, or a pointer to it such as "nets:MyFamily".
        offers: What the model can do. An algorithm can train the model if its `needs` are among these.
        reads: What the model's data must give: "episodes" or "prompts".
    """

    implementation: ClassVar[Any] = None
    offers: ClassVar[tuple[Ability, ...]]
    reads: ClassVar[str]

    dtype: Precision = setting("bfloat16", DTYPE)

    @property
    def title(self) -> str:
        """The model's name in messages and in `trainbook list`."""
        return self.type

    @property
    def backends(self) -> tuple[BackendName, ...]:
        """The frameworks in which the model exists."""
        return ("jax", "torch")

    @property
    def has_adapters(self) -> bool:
        """Whether the model has LoRA adapters."""
        return False


@section
class PolicyConfig(ModelConfig):
    """The base of the models that answer a robot's state and pictures with a chunk of actions.

    Attributes:
        camera_slots: The cameras that the model can read. None takes every camera of the data.
    """

    reads = "episodes"
    camera_slots: ClassVar[tuple[str, ...] | None] = None

    action_horizon: int = setting(50, *HORIZON)
    normalization: Normalization | None = setting(
        None,
        "How states and actions are scaled. None is quantile for pi0.5, pi0-FAST and OpenVLA-OFT, or else z_score.",
    )

    @property
    def usual_normalization(self) -> Normalization:
        """The normalisation that holds where the config names none."""
        return "z_score"

    @property
    def uses_quantiles(self) -> bool:
        """Whether states and actions are normalised by their quantiles, and not by mean and deviation."""
        return (self.normalization or self.usual_normalization) == "quantile"
