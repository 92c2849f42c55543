"""What a backend supplies. Everything else about training is written once, outside the backends."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs
import numpy as np

from registry.schema import AdamW, Pi0Family, RobotConfig
from registry.schema.model import CompileMode, Precision
from robots.errors import UserError
from trainers.core.leaves import Leaf, Source
from trainers.core.sharding import Meeting, Mesh, Team
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.fast_inputs import Decoding, TokenBatch
from trainers.models.pi0.inputs import FlowBatch, Observation
from trainers.models.pi0.table import is_kernel, leaf_table

Group = Literal["params", "ema", "adam_mu", "adam_nu", "gradient"]
"""The arrays that a learner holds for a leaf. A frozen leaf has only `params`."""

TrainingBatch = FlowBatch | TokenBatch

_PACKAGES = {"jax": ("jax", "flax", "optax"), "torch": ("torch",)}


@attrs.frozen(kw_only=True)
class Blueprint:
    """A model, and how to run it.

    Attributes:
        freeze: Parts that are not trained. Their weights are held in `dtype`; all others in float32.
        recompute: Keep only each layer's input, and run the layer again in the backward pass.
        deterministic: Use only kernels that give the same bits each time.
        mesh: The devices that it is spread over. None is this process's first, alone.
    """

    architecture: Architecture
    dtype: Precision
    freeze: tuple[str, ...] = ()
    recompute: bool = False
    compile_mode: CompileMode | None = None
    deterministic: bool = False
    mesh: Mesh | None = None

    @classmethod
    def from_config(cls, config: RobotConfig, *, recompute: bool = False, mesh: Mesh | None = None) -> "Blueprint":
        assert isinstance(config.model, Pi0Family)
        return cls(
            architecture=Architecture.from_config(config.model),
            dtype=config.model.dtype,
            freeze=config.model.freeze,
            recompute=recompute,
            compile_mode=config.model.pytorch_compile_mode,
            deterministic=config.deterministic,
            mesh=mesh,
        )

    @property
    def leaves(self) -> list[Leaf]:
        return leaf_table(self.architecture, self.freeze)

    @property
    def halved(self) -> frozenset[str]:
        """The trained leaves whose float32 weights are held as two halves of 16 bits.

        One half is the nearest bfloat16, which the model reads without a cast. The other is the weight's low bits, with
        which the optimizer and checkpoints make it whole again. No bit is lost, and no copy is held.
        """
        narrow = self.dtype == "bfloat16" and self.mesh is None
        matrices = (leaf for leaf in self.leaves if leaf.num_layers and len(leaf.slice_shape) > 1 and is_kernel(leaf))
        return frozenset(leaf.name for leaf in matrices if narrow and leaf.trained)


class AnyBlueprint(Protocol):
    """What every kind of model says about how it is held and run."""

    @property
    def leaves(self) -> list[Leaf]: ...
    @property
    def dtype(self) -> Precision: ...
    @property
    def recompute(self) -> bool: ...
    @property
    def compile_mode(self) -> CompileMode | None: ...
    @property
    def deterministic(self) -> bool: ...
    @property
    def mesh(self) -> Mesh | None: ...


@attrs.frozen
class Device:
    name: str
    memory_bytes: int
    is_accelerator: bool
    has_compiler: bool = True


class Pending(Protocol):
    """An array on the device, which may still be being computed."""

    def tolist(self) -> Any: ...


class Network(Protocol):
    """A model with its weights on the device."""

    def loss(self, batch: TrainingBatch) -> np.ndarray:
        """The mean squared error of the predicted velocity, float32 [B, T], or pi0-FAST's cross-entropy, [B, 1]."""

    def sample(self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray) -> np.ndarray:
        """Actions [B, T, A] from `noise`, by one Euler step for each of `time_embeddings` [steps, E]."""

    def generate(self, plan: Decoding) -> np.ndarray:
        """pi0-FAST's likeliest tokens [B, steps], and 0 once every row has written an end token."""


class State(Protocol):
    """A model in training, with its gradient sum, optimizer state and moving average.

    Where several processes share it, all make the same calls in the same order, each with its own rows of a batch.
    """

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        """The L2 norm over the given leaves."""

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        """Take an AdamW step along the scaled gradient sum, update the moving average, and clear the sum."""

    def discard(self) -> None:
        """Clear the gradient sum, and only count the step."""

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        """A function that copies one slice of the state to the host. Any thread may call it, before the next step."""

    def weight_bytes(self) -> int:
        """How much of the live weights one device holds."""

    def peak_memory_bytes(self) -> int | None:
        """The most that the accelerator has held, once queued work has finished. None on a CPU."""


class Learner(State, Protocol):
    """pi0 in training."""

    @property
    def served(self) -> Network:
        """The network with the weights that a checkpoint would serve now. It is valid until the next `apply`."""

    def accumulate(self, batch: TrainingBatch, weight: float) -> Pending:
        """Add `weight` times the gradient of the batch's mean loss to the sum. Returns the loss of each sample.

        A loss that is not finite puts NaN in the sum.
        """

    def descend(self, learning_rate: float, max_norm: float) -> float:
        """`apply` the sum, clipped to `max_norm`, or `discard` it if it is not finite. Returns its norm."""


class Backend(Protocol):
    """The package of one framework."""

    def device(self) -> Device: ...

    def local_device_count(self) -> int:
        """How many devices one process can train on."""

    def join(self, meeting: Meeting, team: Team) -> None:
        """Connect to the team's other processes. Call it before anything else."""

    def gather(self, values: Sequence[float]) -> list[float]:
        """Every process's values, to the precision of float32 at least."""

    def network(self, blueprint: Blueprint, weights: Source) -> Network: ...

    def learner(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> Learner:
        """A learner after `step` updates. Without their sources, the moments start at 0 and the EMA at `params`."""


def is_installed(name: str) -> bool:
    return all(importlib.util.find_spec(package) for package in _PACKAGES[name])


def require(name: str) -> None:
    """Check that a backend can be loaded, without importing it."""
    if name not in _PACKAGES:
        raise UserError(f"The backend must be 'jax' or 'torch', not {name!r}.")
    if not is_installed(name):
        others = "".join(f", or pass --backend {other}" for other in _PACKAGES if is_installed(other))
        raise UserError(
            f"The {name} backend is not installed. Run `pip install '.[{name}]'` in trainbook's clone{others}."
        )


def load(name: str) -> Backend:
    require(name)
    return importlib.import_module(f"trainers.backends.on_{name}")
