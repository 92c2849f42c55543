"""The base class of every kind of algorithm."""

from collections.abc import Mapping
from typing import Any, ClassVar, get_args

from registry.schema.fields import POSITIVE
from registry.schema.kinds import Kind, section
from registry.schema.models.interface import Ability, BackendName
from registry.schema.optimization import CosineSchedule
from robots.suites import SUITES

SIMULATOR_SECONDS = (300.0, "A simulator that takes longer for a reset or a chunk is restarted.", POSITIVE)


@section
class AlgorithmConfig(Kind, noun="algorithm"):
    """The base of every `algorithm` section.

    Attributes:
        implementation: The `trainers.algorithms.interface.Algorithm`, or a pointer to it.
        needs: What a model must offer to be trained in this way.
        on_torch: The objective, a function `(module, batch, settings) -> (losses, sums)`, or a pointer to it.
        on_jax: The same for JAX. The algorithm runs on the backends for which it has one.
    """

    implementation: ClassVar[Any] = None
    needs: ClassVar[tuple[Ability, ...]]
    on_torch: ClassVar[Any] = None
    on_jax: ClassVar[Any] = None

    @property
    def title(self) -> str:
        """The algorithm's name in messages."""
        return self.type

    @property
    def backends(self) -> tuple[BackendName, ...]:
        """The backends for which the algorithm has an objective."""
        return tuple(name for name in get_args(BackendName) if self.code_on(name))

    @property
    def simulator_names(self) -> tuple[str, ...]:
        """The names of the simulators in which the algorithm plays."""
        return ()

    @property
    def code_files(self) -> Mapping[str, str]:
        """The Python files that training runs, by the dotted path of the field that names each."""
        return {}

    @property
    def programs(self) -> Mapping[str, str]:
        """The programs that training starts, by the dotted path of the field that names each."""
        return {}

    @property
    def code_functions(self) -> tuple[tuple[str, str], ...]:
        """The rewards that training calls in those files, each as its file and its name."""
        return ()

    @property
    def reward_name(self) -> str | None:
        """The name of the registered reward that training calls."""
        return None

    @property
    def needs_reference(self) -> bool:
        """Whether the algorithm compares the model with its starting weights, which a resumed run then needs too."""
        return False

    @property
    def predict_options(self) -> Mapping[str, Any]:
        """Options for the `predict` of a policy that this algorithm has trained, wherever the policy is run."""
        return {}

    def tiny_run(self) -> Mapping[str, Any]:
        """The values that `--tiny` gives to the other fields of the config."""
        schedule = CosineSchedule(warmup_steps=0, peak_lr=1e-3, decay_lr=1e-3)
        return {"lr_schedule": schedule, "batch_size": 12, "num_train_steps": 5, "frame_cache_gb": 0.0}

    def read_overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Overrides by dotted path, with those that mean something else for this algorithm renamed."""
        return dict(values)


def stand_in(simulator: str) -> str:
    """The simulator that `--tiny` plays in place of one that is slow or needs a download."""
    return (simulator in SUITES and SUITES[simulator].stand_in) or simulator
