"""pi0 and pi0.5. `trainers.models.pi0.inputs` names the axes."""

import functools

import jax
import jax.numpy as jnp

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.layers import Dense
from trainers.backends.on_jax.weights import Slices
from trainers.core.leaves import layers_of, unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.chunking import Clean, Guide, by_step
from trainers.models.pi0.inputs import FlowBatch, Observation
from trainers.models.pi0.on_jax.gemma import ActionExpert
from trainers.models.pi0.on_jax.layers import Transform
from trainers.models.pi0.on_jax.paligemma import PaliGemma


class Pi0(PaliGemma):
    """pi0 or pi0.5: PaliGemma with an action expert that predicts the velocity of a flow."""

    def __init__(self, slices: Slices, blueprint: Blueprint[Architecture]) -> None:
        super().__init__(slices, blueprint)
        weights = unstacked(slices)
        self.pi05 = blueprint.architecture.pi05
        self.expert = ActionExpert(weights / "PaliGemma/llm", layers_of(slices, "PaliGemma/llm/layers"), blueprint)
        self.action_in = Dense(weights / "action_in_proj")
        self.action_out = Dense(weights / "action_out_proj")
        self.time_in = Dense(weights / ("time_mlp_in" if self.pi05 else "action_time_mlp_in"))
        self.time_out = Dense(weights / ("time_mlp_out" if self.pi05 else "action_time_mlp_out"))
        if not self.pi05:
            self.state_in = Dense(weights / "state_proj")

    def timing(self, time: jax.Array) -> list[jax.Array]:
        """The values that depend on the embedded `time` [N, E] alone: for pi0.5, the modulation of each norm."""
        if not self.pi05:
            return [time]
        condition = jax.nn.silu(self.time_out(jax.nn.silu(self.time_in(time)))).astype(self.dtype)
        return [modulator(condition) for modulator in self.expert.modulators]

    def velocity(
        self, observation: Observation, expert: Transform, actions: jax.Array, timing: list[jax.Array]
    ) -> jax.Array:
        """The predicted velocity at noisy `actions` [B, T, A], for the `timing` of B times or of one."""
        tokens = self.action_in(actions)
        if not self.pi05:
            timed = jnp.concatenate([tokens, jnp.broadcast_to(by_step(timing[0]), tokens.shape)], axis=-1)
            state = self.state_in(observation.state)[:, None]
            tokens = jnp.concatenate([state, self.time_out(jax.nn.silu(self.time_in(timed)))], axis=1)
        out = expert(tokens.astype(self.dtype), timing if self.pi05 else ())
        return self.action_out(out[:, -actions.shape[1] :].astype(jnp.float32))

    def loss(self, batch: FlowBatch) -> jax.Array:
        rows, cache = len(batch.velocity), self.encode(batch.observation.prefix)
        batch, cache = batch.by_draw(cache, lambda own, count: own.repeat(count, axis=0))
        timing = self.timing(batch.time_embedding)
        if batch.clean:
            timing = batch.clean.timing(self.timing(batch.clean.time_embedding), timing)
        expert = self.expert.transform_for(batch.observation, cache, differentiable=True)
        predicted = self.velocity(batch.observation, expert, batch.noisy_actions, timing)
        return jnp.mean(batch.loss_weight * jnp.square(predicted - batch.velocity), axis=-1).reshape(rows, -1)

    def sample(self, observation: Observation, noise: jax.Array, time_embeddings: jax.Array) -> jax.Array:
        expert = self._expert_for(observation)

        def euler_step(actions: jax.Array, timing: list[jax.Array]) -> tuple[jax.Array, None]:
            return actions - self.velocity(observation, expert, actions, timing) / len(time_embeddings), None

        return jax.lax.scan(euler_step, noise, self._timings(time_embeddings))[0]

    def guided(
        self,
        observation: Observation,
        noise: jax.Array,
        guide: Guide,
        time_embeddings: jax.Array,
        times_and_gains: jax.Array,
        jacobian: bool,
    ) -> jax.Array:
        expert = self._expert_for(observation, differentiable=jacobian)

        def euler_step(actions: jax.Array, step: tuple[list[jax.Array], jax.Array]) -> tuple[jax.Array, None]:
            timing, (time, gain) = step
            velocity_at = functools.partial(self.velocity, observation, expert, timing=timing)
            velocity, vjp = jax.vjp(velocity_at, actions) if jacobian else (velocity_at(actions), None)
            pull_back = (lambda error: vjp(error)[0]) if vjp else None
            return actions - guide.steered(actions, velocity, pull_back, time, gain) / len(time_embeddings), None

        return jax.lax.scan(euler_step, noise, (self._timings(time_embeddings), times_and_gains))[0]

    def continued(
        self, observation: Observation, noise: jax.Array, given: jax.Array, clean: Clean, time_embeddings: jax.Array
    ) -> jax.Array:
        expert, at_zero = self._expert_for(observation), self.timing(clean.time_embedding)

        def euler_step(actions: jax.Array, timing: list[jax.Array]) -> tuple[jax.Array, None]:
            velocity = self.velocity(observation, expert, actions, clean.timing(at_zero, timing))
            return clean.mixed(given, actions - velocity / len(time_embeddings)), None

        return jax.lax.scan(euler_step, clean.mixed(given, noise), self._timings(time_embeddings))[0]

    def _expert_for(self, observation: Observation, *, differentiable: bool = False) -> Transform:
        return self.expert.transform_for(observation, self.encode(observation.prefix), differentiable=differentiable)

    def _timings(self, time_embeddings: jax.Array) -> list[jax.Array]:
        """The `timing` of each Euler step, from one pass over the weights."""
        return [part[:, None] for part in self.timing(time_embeddings)]
