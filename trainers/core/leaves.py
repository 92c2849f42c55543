"""A model's weights as a table of named leaves, which needs no framework.

Leaves that stack layers are up to 4.8 GB, so weights travel as slices: one for each layer of a stacked leaf, and one
for the whole of any other.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, Literal, TypeVar

import attrs
import numpy as np

from robots.randomness import generator
from trainers.system import watchdog
from trainers.system.threads import map_ahead

T = TypeVar("T")


@attrs.frozen
class Init:
    """How a leaf's fresh values are drawn. `scale` is the constant, the standard deviation, or the bound."""

    kind: Literal["constant", "normal", "uniform"]
    scale: float


@attrs.frozen(kw_only=True)
class Leaf:
    """One named array of a model.

    Attributes:
        slice_shape: The shape without the layer axis.
        init: How fresh values are drawn. None leaves that to the module's own constructor.
        num_layers: Length of the leading layer axis, or None for a leaf that has none.
        part: The part of the model to which it belongs, by the name under which that can be frozen.
        adapter: Whether it is a LoRA factor, which trains in a frozen part too.
        buffer: Whether it is untrained state that the module's forward pass may change, such as a running mean.
        dtype: The type in which a leaf that is not trained is held. None is the type of the model's arithmetic.
        halved: Whether its float32 weights may be held as two halves of 16 bits. See `Blueprint.halved`.
        paired: Whether its first axis has two members that are only ever used apart.
        input_axis: The axis that a product with it runs over, where that is not the first.
    """

    name: str
    slice_shape: tuple[int, ...]
    init: Init | None = None
    num_layers: int | None = None
    part: str = "projections"
    adapter: bool = False
    trained: bool = True
    buffer: bool = False
    dtype: str | None = None
    halved: bool = False
    paired: bool = False
    input_axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slice_shape if self.num_layers is None else (self.num_layers, *self.slice_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_kernel(self) -> bool:
        """Whether the leaf counts towards the metric `param_norm`, by openpi's rule."""
        is_other = self.buffer or self.name.endswith(("/bias", "/scale", "/pos_embedding", "/input_embedding"))
        return len(self.shape) > 1 and not is_other

    @property
    def is_replicated(self) -> bool:
        """Whether every device of a mesh holds the whole leaf."""
        return self.buffer or not self.slice_shape

    def held_type(self, arithmetic: str) -> str:
        """The name of the type in which a device and a checkpoint hold the leaf."""
        return "float32" if self.trained else self.dtype or arithmetic

    @property
    def layers(self) -> list[int | None]:
        """The layer index of each slice, or `[None]` for a leaf without layers."""
        return [None] if self.num_layers is None else list(range(self.num_layers))

    @property
    def keys(self) -> list["SliceKey"]:
        return [(self.name, layer) for layer in self.layers]


SliceKey = tuple[str, int | None]
"""A leaf's name and a layer. On a device each slice is an array of its own, in the checkpoint's layout."""

Source = Callable[[Leaf], Iterable[np.ndarray]]
"""Gives the slices of a leaf, in order."""


def count(leaves: Sequence[Leaf]) -> str:
    return f"{len(leaves)} tensors, {sum(leaf.size for leaf in leaves):,} parameters"


def misfits(leaves: Iterable[Leaf], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """A complaint for each of `leaves` that is missing from the stored `shapes`, or has another shape there."""
    return [
        f"{leaf.name} is {list(shapes[leaf.name])}, not {list(leaf.shape)}"
        if leaf.name in shapes
        else f"{leaf.name} is missing"
        for leaf in leaves
        if shapes.get(leaf.name) != leaf.shape
    ]


def paced_source(source: Source) -> Source:
    """Wrap a source so that each slice that it gives counts as progress for the watchdog."""
    return lambda leaf: watchdog.paced(source(leaf))


def assemble(leaf: Leaf, slices: Iterable[np.ndarray]) -> np.ndarray:
    """The whole leaf, from its slices."""
    whole = None
    for layer, piece in zip(leaf.layers, slices, strict=True):
        if layer is None:
            return piece
        if whole is None:
            whole = np.empty(leaf.shape, piece.dtype)
        whole[layer] = piece
    assert whole is not None
    return whole


def fresh_weights(seed: int, *, noise_for_zeros: bool = False) -> Source:
    """A source of fresh float32 weights, which depend only on the seed and on each leaf's name.

    A model's zero-initialised leaves block all gradient to what lies behind them until they have moved. Frozen ones
    never would, so they get noise; with `noise_for_zeros`, all do.
    """

    def slices(leaf: Leaf) -> Iterator[np.ndarray]:
        init = leaf.init
        assert init is not None
        if init == Init("constant", 0.0) and (noise_for_zeros or not leaf.trained):
            init = Init("normal", 0.02)
        return map_ahead(
            lambda layer: _draw(init, leaf.slice_shape, generator(seed, leaf.name, layer or 0)), leaf.layers
        )

    return slices


def _draw(init: Init, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if init.kind == "constant":
        return np.full(shape, init.scale, np.float32)
    values = rng.standard_normal(shape, np.float32) if init.kind == "normal" else 2 * rng.random(shape, np.float32) - 1
    values *= init.scale
    return values


@attrs.frozen
class Scope(Generic[T]):
    """A view of a backend's tensors from inside one module: `(scope / "head")["kernel"]`."""

    tensors: Mapping[str, T]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Scope[T]":
        return Scope(self.tensors, f"{self.prefix}{name}/")

    def __getitem__(self, name: str) -> T:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> T | None:
        return self.tensors.get(self.prefix + name)


def unstacked(slices: Mapping[SliceKey, T]) -> Scope[T]:
    """The leaves that have no layers."""
    return Scope({name: tensor for (name, layer), tensor in slices.items() if layer is None})


def layers_of(slices: Mapping[SliceKey, T], module: str) -> list[Scope[T]]:
    layers: dict[int, dict[str, T]] = {}
    for (name, layer), tensor in slices.items():
        if layer is not None and name.startswith(f"{module}/"):
            layers.setdefault(layer, {})[name] = tensor
    return [Scope(layers[layer]) / module for layer in range(len(layers))]
