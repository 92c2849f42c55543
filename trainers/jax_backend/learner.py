"""The training state and its two compiled steps. Both donate their buffers, so the state is held once."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from registry.schema import AdamW
from trainers.backend import Blueprint, Group, TrainingBatch
from trainers.jax_backend.device import compile_for, copy_to_host
from trainers.jax_backend.layers import Frozen
from trainers.jax_backend.network import Arrays, JaxNetwork, build_model, load_arrays
from trainers.jax_backend.sharded import OwnRows, by_rows, by_shards, sharding_of, spread, whole_slice
from trainers.leaves import Leaf, Source

State = dict[Group, Arrays]

_compiled = functools.cache(compile_for)


class JaxLearner:
    def __init__(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> None:
        self._blueprint, self._optimizer, self._ema_decay, self._step = blueprint, optimizer, ema_decay, step
        trained = [leaf for leaf in blueprint.leaves if leaf.trained]
        self._frozen = load_arrays(blueprint, [leaf for leaf in blueprint.leaves if not leaf.trained], state["params"])
        self._state: State = {group: load_arrays(blueprint, trained, source) for group, source in state.items()}
        for group in ("gradient", "adam_mu", "adam_nu"):
            if group not in state:
                self._state[group] = {
                    leaf.name: jnp.zeros(leaf.shape, jnp.float32, device=sharding_of(leaf, blueprint.mesh))
                    for leaf in trained
                }
        if ema_decay is not None and "ema" not in state:
            self._state["ema"] = jax.tree.map(jnp.copy, self._state["params"])

    @property
    def served(self) -> JaxNetwork:
        return JaxNetwork(self._blueprint, self._frozen | self._state.get("ema", self._state["params"]))

    def accumulate(self, batch: TrainingBatch, weight: float) -> OwnRows:
        batch = spread(batch, self._blueprint.mesh)
        self._state["gradient"], losses = _compiled(self._blueprint, _accumulate, donate_argnums=0)(
            self._state["gradient"], self._state["params"], self._frozen, batch, np.float32(weight)
        )
        return OwnRows(losses)

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        return float(_compiled(self._blueprint, _norm)([self._array(group, leaf) for leaf in leaves]))

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        scalars = np.int32(self._step), np.float32(learning_rate), np.float32(gradient_scale)
        apply = _compiled(self._blueprint, _apply, static_argnums=(0, 1), donate_argnums=2)
        self._state = apply(self._optimizer, self._ema_decay, self._state, *scalars)
        self._step += 1

    def discard(self) -> None:
        for name, array in self._state["gradient"].items():  # one at a time: there is no room for a second sum
            self._state["gradient"][name] = jnp.zeros_like(array, device=array.sharding).block_until_ready()
        self._step += 1

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        return functools.partial(copy_to_host, whole_slice(self._array(group, leaf), layer, self._blueprint.mesh))

    def weight_bytes(self) -> int:
        return sum(array.addressable_data(0).nbytes for array in (self._frozen | self._state["params"]).values())

    def peak_memory_bytes(self) -> int | None:
        jax.block_until_ready(self._state)
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def _array(self, group: Group, leaf: Leaf) -> jax.Array:
        return self._state[group][leaf.name] if leaf.trained else self._frozen[leaf.name]


def _accumulate(
    blueprint: Blueprint, total: Arrays, trained: Arrays, frozen: Arrays, batch: TrainingBatch, weight: jax.Array
) -> tuple[Arrays, jax.Array]:
    def forward(trained: Arrays) -> tuple[jax.Array, Arrays]:
        params = {name: nnx.Param(array) for name, array in trained.items()}
        model = build_model(params | {name: Frozen(array) for name, array in frozen.items()}, blueprint)
        return model.loss(batch).mean(axis=1), {name: param.get_value() for name, param in params.items()}

    # The weights come out as they went in, so their cotangent, `total`, is added to their gradient. See `Stack`.
    (losses, _), backward = jax.vjp(forward, trained)
    (total,) = backward((jnp.full_like(losses, weight / len(losses)), total))
    return by_shards(total, blueprint), by_rows(losses)


def _apply(
    blueprint: Blueprint,
    settings: AdamW,
    ema_decay: float | None,
    state: State,
    step: jax.Array,
    learning_rate: jax.Array,
    scale: jax.Array,
) -> State:
    optimizer = optax.adamw(learning_rate, settings.b1, settings.b2, settings.eps, weight_decay=settings.weight_decay)
    moments = {"count": step, "mu": state["adam_mu"], "nu": state["adam_nu"]}
    optimizer_state = optax.tree.set(optimizer.init(state["params"]), **moments)
    updates, optimizer_state = optimizer.update(
        optax.tree.scale(scale, state["gradient"]), optimizer_state, state["params"]
    )
    new: State = {
        "params": optax.apply_updates(state["params"], updates),
        "adam_mu": optax.tree.get(optimizer_state, "mu"),
        "adam_nu": optax.tree.get(optimizer_state, "nu"),
        "gradient": optax.tree.zeros_like(state["gradient"]),
    }
    if ema_decay is not None:
        new["ema"] = optax.incremental_update(new["params"], state["ema"], 1 - ema_decay)
    return {group: by_shards(arrays, blueprint) for group, arrays in new.items()}


def _norm(_: Blueprint, arrays: list[jax.Array]) -> jax.Array:
    return optax.tree.norm(optax.tree.cast(arrays, jnp.float32))
