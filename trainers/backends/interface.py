"""The interface that a backend implements. Everything else about training is written once, outside the backends."""

import importlib
import importlib.util
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import attrs
import numpy as np

from registry.schema import AdamW
from registry.schema.models.interface import CompileMode, Precision
from robots.errors import UserError
from robots.randomness import generator
from robots.transforms.images import Resampler
from trainers.core.batch import Arrays, map_arrays
from trainers.core.leaves import Leaf, Source
from trainers.core.pointers import Pointer, resolve
from trainers.core.sharding import Meeting, Mesh, Team

Group = Literal["params", "ema", "adam_mu", "adam_nu", "gradient"]
"""The arrays that a learner holds for a leaf. A leaf that is not trained has only `params`."""

Architecture = TypeVar("Architecture", bound=Hashable)


@attrs.frozen(kw_only=True)
class RunOptions:
    """How a model is run.

    Attributes:
        backend: "jax" or "torch".
        served: Whether the model is only run, and never trained.
        recompute: Keep only each layer's input, and run the layer again in the backward pass.
        deterministic: Use only kernels that give the same bits each time.
        mesh: The devices that the model is spread over. None is this process's first, alone.
        mirrored: Whether each device of a mesh has whole copies of the weights and the gradient sum, and exchanges
            them once a step. Otherwise each layer is gathered for each pass.
    """

    backend: str
    served: bool = False
    recompute: bool = False
    deterministic: bool = False
    mesh: Mesh | None = None
    mirrored: bool = False


@attrs.frozen(kw_only=True, cache_hash=True)
class Blueprint(Generic[Architecture]):
    """Everything that a backend needs to build and hold a model.

    Attributes:
        builder: Points to a function `(weights, blueprint) -> module`, which is given each slice of each leaf by its
            key. For a `plain` model the function takes only the blueprint, and the backend binds the weights.
        architecture: Whatever else the builder needs. The backend does not look inside.
        dtype: The type of the arithmetic.
        fp8: Whether the products that the builder picks are in FP8.
        compile_mode: How Torch compiles on a GPU. None does not.
        plain: Whether the module is an ordinary one, with weights, buffers and random draws of its own.
        seed: Decides the random draws of a plain module.
    """

    leaves: tuple[Leaf, ...] = attrs.field(converter=tuple[Leaf, ...], repr=False)
    builder: Pointer
    architecture: Architecture
    dtype: Precision
    options: RunOptions
    fp8: bool = False
    compile_mode: CompileMode | None = None
    plain: bool = False
    seed: int = 0

    @property
    def mesh(self) -> Mesh | None:
        """The devices that the model is spread over. None is one device."""
        return self.options.mesh

    @property
    def is_mirrored(self) -> bool:
        """Whether the model is on a mesh, with whole copies. JAX shows a plain module the whole batch instead."""
        return bool(self.mesh and self.options.mirrored) and not (self.plain and self.options.backend == "jax")

    @property
    def passes_are_local(self) -> bool:
        """Whether a device computes a pass without the others."""
        return self.mesh is None or self.is_mirrored

    @property
    def trained(self) -> list[Leaf]:
        """The leaves that are trained."""
        return [leaf for leaf in self.leaves if leaf.trained]

    def seed_at(self, *position: int) -> int:
        """A seed for the framework's generator: without a `position` for the constructor, and else for one pass."""
        return int(generator(self.seed, "module", len(position), *position).integers(2**31))

    @property
    def halved(self) -> frozenset[str]:
        """The trained leaves whose float32 weights are held as two halves of 16 bits.

        One half is the nearest bfloat16, which the model reads without a cast. The other is the weight's low bits, with
        which the optimizer and checkpoints make it whole again. No bit is lost, and no copy is held.
        """
        narrow = self.dtype == "bfloat16" and self.passes_are_local
        return frozenset(leaf.name for leaf in self.trained if narrow and leaf.halved)


class Rows(Protocol):
    """A value for each of this process's rows. It is on the device, where it may still be being computed."""

    def tolist(self) -> Any:
        """Wait for the values, and copy them to the host."""


class Pending(NamedTuple):
    """The losses and sums that an objective has returned. Reading them waits for the device."""

    losses: Rows
    sums: Mapping[str, Rows]


@attrs.frozen
class Objective:
    """The loss function that a learner minimises, with its settings.

    Attributes:
        function: Points to a function `(module, batch, settings) -> (losses, sums)` in the learner's framework.
            `losses` has a value for each row of the batch. `sums` is a dict of further such arrays, for the metrics.
        settings: What that function is given, usually the config's `algorithm` section.
        replayable: Whether it may be recorded once as a CUDA graph. Its batches must then keep their shapes, and it
            must not read a result on the host.
    """

    function: Pointer
    settings: Hashable = None
    replayable: bool = False

    def __call__(self, module: Any, batch: Arrays) -> tuple[Any, dict[str, Any]]:
        """Call the function, and check that it returns `(losses, sums)` with a value for each row."""
        lengths = {1}  # an objective may treat the whole micro-batch as one row, as GRPO does
        map_arrays(lambda array: lengths.update(array.shape[:1]), batch)
        match result := resolve(self.function)(module, batch, self.settings):
            case (losses, dict(sums)) if all(_has_a_length_among(lengths, rows) for rows in (losses, *sums.values())):
                return losses, sums
        shapes = map_arrays(lambda value: list(getattr(value, "shape", ())), result)
        raise UserError(
            f"An objective returns (losses, sums): an array [rows], and a dict of such arrays. This one gave {shapes}."
        )


def _has_a_length_among(lengths: set[int], rows: Any) -> bool:
    shape: Sequence[int] = getattr(rows, "shape", ())
    return len(shape) == 1 and shape[0] in lengths


@attrs.frozen
class Device:
    """A device, with the memory that is free for this process."""

    name: str
    memory_bytes: int
    is_accelerator: bool
    has_compiler: bool = True


class Network(Protocol):
    """A model with its weights on the device. With a `resampler`, that device resizes pictures too."""

    resampler: Resampler | None

    def call(self, method: str, *rows: Arrays, seed: int = 0, **shared: Any) -> np.ndarray:
        """Run a method of the module without gradients.

        Args:
            rows: The method's positional arguments. On a mesh they are split by their first axis, as is the result.
            seed: Decides the random draws of a plain module in this call.
            shared: The method's keyword arguments: arrays that all rows share, or constants.
        """


class Learner(Protocol):
    """A model in training, with its gradient sum, optimizer state and moving average.

    Where several processes share it, all make the same calls in the same order, each with its own rows of a batch.
    """

    blueprint: Blueprint

    @property
    def served(self) -> Network:
        """The network with the weights that a checkpoint would serve now. It is valid until the next step."""

    def accumulate(self, objective: Objective, batch: Arrays, weight: float) -> Pending:
        """Add to the gradient sum `weight` times the gradient of the objective's mean loss over the team's rows.

        A loss that is not finite puts NaN in the sum.
        """

    def descend(self, learning_rate: float, max_norm: float) -> float:
        """`apply` the gradient sum, clipped to `max_norm`, or `discard` it if it is not finite. Returns its norm."""

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        """Take an AdamW step along the scaled gradient sum, update the moving average, and clear the sum."""

    def discard(self) -> None:
        """Clear the gradient sum, put the buffers back as they were, and only count the step."""

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        """The L2 norm of one group's arrays, over the given leaves."""

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        """A function that copies one slice of the state to the host. Any thread may call it, before the next step."""

    def weight_bytes(self) -> int:
        """The bytes of one device's share of the live weights."""

    def peak_memory_bytes(self) -> int | None:
        """The most memory that the accelerator has held, once queued work has finished. None on a CPU."""


class Backend(Protocol):
    """What the package of a framework, `on_torch` or `on_jax`, offers."""

    def device(self) -> Device:
        """The device on which this process computes."""

    def local_device_count(self) -> int:
        """How many devices one process can train on."""

    def join(self, meeting: Meeting, team: Team) -> None:
        """Connect to the team's other processes. Call it before anything else."""

    def gather(self, values: Sequence[float]) -> list[float]:
        """Gather `values` from every process of the team, to the precision of float32 at least."""

    def staged(self, arrays: Arrays) -> Arrays:
        """The arrays where the device copies fastest from. Any thread may ask. Hold them until their step has ended."""

    def network(self, blueprint: Blueprint, weights: Source) -> Network:
        """Load a model's weights onto the device, for inference."""

    def learner(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> Learner:
        """Load a model for training, after `step` updates.

        Where `state` lacks them, the moments start at 0 and the EMA at `params`.
        """


_PACKAGES = {"jax": ("jax", "flax", "optax"), "torch": ("torch",)}


def is_installed(name: str) -> bool:
    """Whether the packages of the backend called `name` are installed."""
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


def only_on(title: str, able: Sequence[str]) -> str:
    """The message for a model or an algorithm that lacks the wanted backend. `able` are the backends that it has."""
    if not able:
        return f"{title} has no code for any backend. Set on_torch or on_jax in its class."
    return f"{title} runs on {'Torch' if able[0] == 'torch' else 'JAX'} only. Pass --backend {able[0]}."


def load(name: str) -> Backend:
    """Import the backend of that name."""
    require(name)
    return importlib.import_module(f"trainers.backends.on_{name}")
