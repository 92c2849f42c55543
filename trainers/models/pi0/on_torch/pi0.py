"""pi0 and pi0.5. `trainers.models.pi0.inputs` names the axes."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.beside import beside
from trainers.backends.on_torch.holding import Parameters
from trainers.backends.on_torch.layers import Dense
from trainers.core.leaves import layers_of, unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.chunking import Clean, Guide, by_step
from trainers.models.pi0.flow import NoisyStep, Steps, log_density
from trainers.models.pi0.inputs import Context, FlowBatch, Observation
from trainers.models.pi0.on_torch.gemma import ActionExpert, KeyValue
from trainers.models.pi0.on_torch.paligemma import PaliGemma


class Pi0(PaliGemma):
    """pi0 or pi0.5: PaliGemma with an action expert that predicts the velocity of a flow."""

    replayable = ("sample", "continued", "guided")

    def __init__(self, parameters: Parameters, blueprint: Blueprint[Architecture]) -> None:
        super().__init__(parameters, blueprint)
        weights = unstacked(parameters)
        self.pi05 = blueprint.architecture.pi05
        self.overlaps = blueprint.passes_are_local  # FSDP gathers one layer ahead, which a short one would not hide
        self.expert = ActionExpert(weights / "PaliGemma/llm", layers_of(parameters, "PaliGemma/llm/layers"), blueprint)
        self.action_in = Dense(weights / "action_in_proj")
        self.action_out = Dense(weights / "action_out_proj")
        self.time_in = Dense(weights / ("time_mlp_in" if self.pi05 else "action_time_mlp_in"))
        self.time_out = Dense(weights / ("time_mlp_out" if self.pi05 else "action_time_mlp_out"))
        if not self.pi05:
            self.state_in = Dense(weights / "state_proj")

    def context(self, observation: Observation) -> Context:
        return self.expert.context(observation, self.encode(observation.prefix))

    def timing(self, time: Tensor) -> list[Tensor]:
        """The values that depend on the embedded `time` [N, E] alone: for pi0.5, the modulation of each norm."""
        if not self.pi05:
            return [time]
        return self.expert.modulations(F.silu(self.time_out(F.silu(self.time_in(time)))).to(self.dtype))

    def velocity(self, observation: Observation, context: Context, actions: Tensor, timing: Sequence[Tensor]) -> Tensor:
        """The predicted velocity at noisy `actions` [B, T, A], for the `timing` of B times or of one."""
        return self.action_out(self._outputs(observation, context, actions, timing))

    def _outputs(self, observation: Observation, context: Context, actions: Tensor, timing: Sequence[Tensor]) -> Tensor:
        tokens = self.action_in(actions)
        if not self.pi05:
            timed = torch.cat([tokens, by_step(timing[0]).expand_as(tokens)], dim=-1)
            state = self.state_in(observation.state)[:, None]
            tokens = torch.cat([state, self.time_out(F.silu(self.time_in(timed)))], dim=1)
        out = self.expert(tokens.to(self.dtype), context, timing if self.pi05 else ())
        return out[:, -actions.shape[1] :].float()

    def loss(self, batch: FlowBatch) -> Tensor:
        """Each layer of the expert runs as soon as its keys are there, beside the language model's next one."""
        cache = (key_value for _, key_value in self.read(batch.observation.prefix))
        errors = functools.partial(self._errors, batch)
        return (beside(errors, cache) if self.overlaps else errors(list(cache))).reshape(len(batch.velocity), -1)

    def _errors(self, batch: FlowBatch, cache: Iterable[KeyValue]) -> Tensor:
        batch, cache = batch.by_draw(
            cache, lambda own, count: own[:, None].expand(-1, count, *own.shape[1:]).flatten(0, 1)
        )
        context, timing = self.expert.context(batch.observation, cache), self.timing(batch.time_embedding)
        if batch.clean:
            timing = batch.clean.timing(self.timing(batch.clean.time_embedding), timing)
        predicted = self.velocity(batch.observation, context, batch.noisy_actions, timing)
        return (batch.loss_weight * (predicted - batch.velocity).square()).mean(dim=-1)

    def sample(self, observation: Observation, noise: Tensor, time_embeddings: Tensor) -> Tensor:
        context, actions = self.context(observation), noise
        for timing in self._timings(time_embeddings):
            actions = actions - self.velocity(observation, context, actions, timing) / len(time_embeddings)
        return actions

    def guided(
        self,
        observation: Observation,
        noise: Tensor,
        guide: Guide,
        time_embeddings: Tensor,
        times_and_gains: Tensor,
        jacobian: bool,
    ) -> Tensor:
        context, actions = self.context(observation), noise
        for timing, (time, gain) in zip(self._timings(time_embeddings), times_and_gains, strict=True):
            with torch.set_grad_enabled(jacobian):
                velocity = self.velocity(
                    observation, context, point := actions.detach().requires_grad_(jacobian), timing
                )
            pull_back = functools.partial(_pulled_back, velocity, point) if jacobian else None
            actions = actions - guide.steered(actions, velocity, pull_back, time, gain) / len(time_embeddings)
        return actions

    def continued(
        self, observation: Observation, noise: Tensor, given: Tensor, clean: Clean, time_embeddings: Tensor
    ) -> Tensor:
        context, at_zero = self.context(observation), self.timing(clean.time_embedding)
        actions = clean.mixed(given, noise)
        for timing in self._timings(time_embeddings):
            velocity = self.velocity(observation, context, actions, clean.timing(at_zero, timing))
            actions = clean.mixed(given, actions - velocity / len(time_embeddings))
        return actions

    def trace(
        self, observation: Observation, noise: Tensor, time_embeddings: Tensor, steps: Steps, features: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Every point of the sampler's path, and if asked the `features` for a critic.

        Those are the mean output of pi0.5's language model, or of pi0's expert at the first step, as only that sees the
        state. Neither depends on the step that explores.
        """
        cache, path, outputs = [], [noise], []
        for tokens, key_value in self.read(observation.prefix, whole=features and self.pi05):  # noqa: B007
            cache.append(key_value)
        context = self.expert.context(observation, cache)
        for timing, keep, push, kick in zip(self._timings(time_embeddings), *steps, strict=True):
            outputs.append(self._outputs(observation, context, path[-1], timing))
            path.append(keep * path[-1] - push * self.action_out(outputs[-1]) + kick)
        if not features:
            return torch.stack(path)
        if not self.pi05:
            return torch.stack(path), outputs[0].mean(dim=1)
        length = observation.prefix.length[:, None]
        is_valid = (torch.arange(tokens.shape[1], device=tokens.device) < length)[..., None]
        return torch.stack(path), F.rms_norm(tokens.float(), tokens.shape[2:]).where(is_valid, 0).sum(dim=1) / length

    def log_probs(self, step: NoisyStep) -> Tensor:
        context, timing = self.context(step.observation), self.timing(step.time_embedding)
        return step_log_probs(step, self.velocity(step.observation, context, step.point, timing))

    def _timings(self, time_embeddings: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """The `timing` of each Euler step, from one pass over the weights."""
        return zip(*(part.split(1) for part in self.timing(time_embeddings)), strict=True)


def _pulled_back(output: Tensor, point: Tensor, error: Tensor) -> Tensor:
    with torch.autograd.set_multithreading_enabled(False):  # cuBLAS would warn that the other thread has no context
        return torch.autograd.grad(output, point, error)[0]


def step_log_probs(step: NoisyStep, velocity: Tensor) -> Tensor:
    _, actions, width = step.rest.shape
    return log_density((step.rest + step.push * velocity[:, :actions, :width]) / step.deviation, step.deviation.log())
