"""A model in training on JAX. Its compiled steps donate their buffers, so the state is held once."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from registry.schema import AdamW
from trainers.backends.interface import Blueprint, Group, Objective, Pending
from trainers.backends.on_jax import optimizer as adamw
from trainers.backends.on_jax import plain
from trainers.backends.on_jax.device import compile_for, copy_to_host, fence_off_small_arrays
from trainers.backends.on_jax.network import HeldSlices, JaxNetwork, load_slices
from trainers.backends.on_jax.sharded import OwnRows, by_rows, by_shards, gathered, spread, whole
from trainers.backends.on_jax.weights import Held, Weight
from trainers.core.batch import Arrays, map_arrays
from trainers.core.leaves import Leaf, SliceKey, Source
from trainers.core.pointers import resolve

_LAYERS_IN_A_RUN = 3
compiled = functools.cache(compile_for)


class JaxLearner:
    """JAX's `Learner`."""

    def __init__(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> None:
        self.blueprint, self._optimizer, self._ema_decay, self._step = blueprint, optimizer, ema_decay, step
        load, halved = functools.partial(load_slices, blueprint), blueprint.halved
        trained, self._micro_step = blueprint.trained, 0
        self._buffers: HeldSlices = {}  # as the step so far has left them
        self._frozen = dict(load([leaf for leaf in blueprint.leaves if not leaf.trained], state["params"]))
        self._state: dict[SliceKey, dict[str, Held]] = {}
        for leaf in trained:
            for key, held in load([leaf], state["params"]):
                parts = self._state[key] = _halves(held) if leaf.name in halved else {"params": held}
                parts |= {group: _zeros(held) for group in ("gradient", "adam_mu", "adam_nu")}
                if ema_decay is not None or "ema" in state:
                    parts["ema"] = jax.tree.map(jnp.copy, held)
            for group in sorted(state.keys() - {"params"}):
                self._restore(group, load([leaf], state[group]))
        self._fences = fence_off_small_arrays()

    @property
    def served(self) -> JaxNetwork:
        has_average = any("ema" in parts for parts in self._state.values())
        return JaxNetwork(self.blueprint, self._frozen | self._readable("ema" if has_average else "params"))

    def accumulate(self, objective: Objective, batch: Arrays, weight: float) -> Pending:
        blueprint, self._micro_step = self.blueprint, self._micro_step + 1
        weights, seed = (
            self._frozen | self._buffers | self._readable("params"),
            plain.seed_for(blueprint, self._step, self._micro_step),
        )
        accumulate = self._pass()
        totals, self._buffers, results = accumulate(
            objective, self._group("gradient"), weights, spread(batch, blueprint.mesh), np.float32(weight), seed
        )
        for key, total in totals.items():
            self._state[key]["gradient"] = total
        return map_arrays(OwnRows, results)

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        return math.sqrt(self._squares(group, (key for leaf in leaves for key in leaf.keys)))

    def descend(self, learning_rate: float, max_norm: float) -> float:
        """Clip and apply the gradient, or skip the step.

        The device clips and decides, so the host can hand over the state's 4,000 arrays during the backward pass.
        """
        squares = jax.copy_to_host_async(self._squares("gradient", self._state))
        self.apply(learning_rate, adamw.clipping_scale(squares, np.float32(max_norm)))
        return math.sqrt(squares)

    def apply(self, learning_rate: float, gradient_scale: float | jax.Array) -> None:
        self._reduce()
        scalars = np.int32(self._step), np.float32(learning_rate), jnp.float32(gradient_scale)
        scalars = scalars if self.blueprint.mesh else jax.device_put(scalars)  # once, not for each program
        step = compiled(self.blueprint, adamw.step, static_argnums=(0, 1), donate_argnums=2)
        for keys in in_runs(self._state):
            new = step(self._optimizer, self._ema_decay, {at: self._state[key] for at, key in keys.items()}, *scalars)
            self._state |= {key: new[at] for at, key in keys.items()}
        if self._buffers:
            kept = {key: self._frozen[key] for key in self._buffers}
            self._frozen |= compiled(self.blueprint, _if_finite)(scalars[-1], self._buffers, kept)
        self._step, self._micro_step, self._buffers = self._step + 1, 0, {}

    def discard(self) -> None:
        self.apply(0, math.nan)

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        if group == "gradient":
            self._reduce()
        parts = self._state.get((leaf.name, layer)) or {group: self._frozen[leaf.name, layer]}
        held = parts[group]
        if group == "params" and "low_bits" in parts:
            held = jax.tree.map(adamw.joined, held, parts["low_bits"])
        held = jax.tree.map(lambda array: whole(array, self.blueprint.mesh), held)
        return functools.partial(copy_to_host, jnp.asarray(held))

    def weight_bytes(self) -> int:
        arrays = jax.tree.leaves([self._frozen, self._group("params"), self._group("low_bits")])
        return sum(array.addressable_data(0).nbytes for array in arrays)

    def peak_memory_bytes(self) -> int | None:
        jax.block_until_ready([self._state[run.popitem()[1]] for run in in_runs(self._state)])
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def _restore(self, group: str, slices: Iterable[tuple[SliceKey, Held]]) -> None:
        """Overwrite a new run's arrays. Replacing them would leave gaps, on a card that the run may fill."""
        for key, held in slices:
            self._state[key][group] = jax.block_until_ready(_overwritten(self._state[key][group], held))

    def _pass(self) -> Callable[..., Any]:
        """The compiled `accumulated`, for which the gradient sum is then ready."""
        return compiled(self.blueprint, accumulated, static_argnums=0, donate_argnums=1)

    def _reduce(self) -> None:
        """Make the gradient sum the team's, if a pass leaves that undone."""

    def _readable(self, group: str) -> HeldSlices:
        """The arrays from which a pass reads the live or the averaged weights."""
        return self._group(group)

    def _group(self, group: str) -> HeldSlices:
        return {key: parts[group] for key, parts in self._state.items() if group in parts}

    def _squares(self, group: Group, keys: Iterable[SliceKey]) -> jax.Array:
        if group == "gradient":
            self._reduce()
        held, add_squares = self._frozen | self._group(group), compiled(self.blueprint, adamw.add_squares)
        runs = ([held[key] for key in run.values()] for run in in_runs(keys))
        return functools.reduce(add_squares, runs, jnp.float32(0))


def in_runs(keys: Iterable[SliceKey]) -> list[dict[SliceKey, SliceKey]]:
    """Group the keys into runs of a few layers. Each run has its keys by their place in the run.

    One program then serves many runs, and compiles in a fraction of the time that one for all would. With a run for
    each layer, a step would queue more than the 32 programs that XLA lets the host be ahead by.
    """
    runs: dict[int, dict[SliceKey, SliceKey]] = collections.defaultdict(dict)
    for name, layer in keys:
        run, place = (-1, None) if layer is None else divmod(layer, _LAYERS_IN_A_RUN)
        runs[run][name, place] = name, layer
    return list(runs.values())


def _halves(held: Held) -> dict[str, Held]:
    return jax.tree.transpose(jax.tree.structure(held), None, jax.tree.map(adamw.halves, held))


def _zeros(held: Held) -> Held:
    return jax.tree.map(lambda array: jnp.zeros_like(array, device=array.sharding if array.committed else None), held)


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwritten(_: Held, new: Held) -> Held:
    return new


def _if_finite(_: Blueprint, scale: jax.Array, new: HeldSlices, old: HeldSlices) -> HeldSlices:
    return {key: gathered(jnp.where(jnp.isfinite(scale), new[key], old[key])) for key in new}


def accumulated(
    blueprint: Blueprint,
    objective: Objective,
    totals: HeldSlices,
    weights: HeldSlices,
    batch: Arrays,
    weight: jax.Array,
    seed: jax.Array,
) -> tuple[HeldSlices, HeldSlices, Pending]:
    """The new gradient sums, the buffers after the pass, and what the objective has returned."""

    def forward(totals: HeldSlices) -> tuple[tuple[jax.Array, HeldSlices], tuple[Any, HeldSlices]]:
        slices = {key: Weight(held, totals.get(key)) for key, held in weights.items()}
        if blueprint.plain:
            module = plain.binder(blueprint)({key: gathered(own.read()) for key, own in slices.items()}, seed)
            module.train()
        else:
            module = resolve(blueprint.builder)(slices, blueprint)
        losses, sums = objective(module, batch)
        values = plain.values_of(module) if blueprint.plain else {}
        buffers: HeldSlices = {
            (leaf.name, None): values[leaf.name].astype(leaf.dtype) for leaf in blueprint.leaves if leaf.buffer
        }
        totals = {key: own.total.get_value() for key, own in slices.items() if own.total is not None}
        return (losses.astype(jnp.float32), totals), (sums, buffers)

    (losses, _), backward, (sums, buffers) = jax.vjp(forward, totals, has_aux=True)  # `weights` explains this
    (totals,) = backward((jnp.where(jnp.isfinite(losses), weight / len(losses), jnp.nan), totals))
    totals = {key: by_shards(total, key[0], blueprint) for key, total in totals.items()}
    return totals, buffers, by_rows(Pending(losses, sums))
