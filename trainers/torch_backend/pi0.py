"""pi0 and pi0.5. `trainers.pi0.inputs` names the axes."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.backend import Blueprint
from trainers.leaves import Scope
from trainers.pi0.inputs import FlowBatch, Observation
from trainers.torch_backend.gemma import ActionExpert, KeyValue, LanguageModel
from trainers.torch_backend.holding import Parameters
from trainers.torch_backend.layers import Dense
from trainers.torch_backend.siglip import SigLIP


class Pi0(nn.Module):
    entry_points = ("loss", "sample")  # which FSDP must treat as `forward`

    def __init__(self, parameters: Parameters, blueprint: Blueprint) -> None:
        super().__init__()
        by_layer: dict[int | None, dict[str, nn.Parameter]] = defaultdict(dict)
        for (name, layer), parameter in parameters.items():
            by_layer[layer][name] = parameter
        weights = Scope(by_layer.pop(None))
        layers = [Scope(by_layer[layer]) for layer in range(len(by_layer))]
        vision_layers = [layer / "PaliGemma/img/Transformer/encoderblock" for layer in layers]
        gemma_layers = [layer / "PaliGemma/llm/layers" for layer in layers]

        self.pi05 = blueprint.architecture.pi05
        self.dtype = getattr(torch, blueprint.dtype)
        self.vision = SigLIP(weights / "PaliGemma/img", vision_layers, blueprint)
        self.language = LanguageModel(weights / "PaliGemma/llm", gemma_layers, blueprint)
        self.expert = ActionExpert(weights / "PaliGemma/llm", gemma_layers, blueprint)
        self.action_in = Dense(weights / "action_in_proj")
        self.action_out = Dense(weights / "action_out_proj")
        self.time_in = Dense(weights / ("time_mlp_in" if self.pi05 else "action_time_mlp_in"))
        self.time_out = Dense(weights / ("time_mlp_out" if self.pi05 else "action_time_mlp_out"))
        if not self.pi05:
            self.state_in = Dense(weights / "state_proj")

    def encode(self, observation: Observation) -> list[KeyValue]:
        """The keys and values of the pictures and the prompt."""
        tokens = self.language.embed(observation.tokens)
        size, cameras = observation.images.shape[:2]
        if cameras:
            seen = self.vision(observation.images.flatten(0, 1))
            tokens = torch.cat([seen.reshape(size, -1, seen.shape[-1]), tokens], dim=1)
        valid_first = tokens.gather(1, observation.order.long()[:, :, None].expand_as(tokens))
        return self.language(valid_first, observation.length)

    def velocity(self, observation: Observation, cache: list[KeyValue], actions: Tensor, time: Tensor) -> Tensor:
        """The predicted velocity at noisy `actions` [B, T, A], for the embedded `time` [B, E]."""
        tokens, condition = self.action_in(actions), None
        if self.pi05:
            condition = F.silu(self.time_out(F.silu(self.time_in(time))))
        else:
            timed = torch.cat([tokens, time[:, None].expand_as(tokens)], dim=-1)
            state = self.state_in(observation.state)[:, None]
            tokens = torch.cat([state, self.time_out(F.silu(self.time_in(timed)))], dim=1)
        out = self.expert(tokens.to(self.dtype), cache, observation.length, observation.suffix_mask, condition)
        return self.action_out(out[:, -actions.shape[1] :].float())

    def loss(self, batch: FlowBatch) -> Tensor:
        cache = self.encode(batch.observation)
        predicted = self.velocity(batch.observation, cache, batch.noisy_actions, batch.time_embedding)
        return (batch.loss_weight * (predicted - batch.velocity).square()).mean(dim=-1)

    def sample(self, observation: Observation, noise: Tensor, time_embeddings: Tensor) -> Tensor:
        cache, actions = self.encode(observation), noise
        for time in time_embeddings:
            velocity = self.velocity(observation, cache, actions, time.expand(len(actions), -1))
            actions = actions - velocity / len(time_embeddings)
        return actions
