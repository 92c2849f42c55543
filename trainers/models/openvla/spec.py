"""OpenVLA-OFT as algorithms and servers see it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from registry.schema import RobotGRPO
from registry.schema.models.interface import BYTE_TOKENIZER
from robots import transforms
from robots.errors import abridged
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from trainers.backends.interface import Blueprint, Device, Network, RunOptions
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.core.batch import Batch
from trainers.core.leaves import Leaf
from trainers.core.search import Search
from trainers.data.chain import seen_robot
from trainers.data.interface import DataSpec
from trainers.data.statistics import Statistics, checked
from trainers.models import towers
from trainers.models.interface import Attempts, ExploringSpec
from trainers.models.openvla import files
from trainers.models.openvla.architecture import (
    ACTION_TOKENS,
    Architecture,
    Constants,
    leaf_table,
    patches,
    without_value_head,
)
from trainers.models.openvla.model import Choices, OpenVLAModel, actions_of
from trainers.models.prompted import PromptedSpec
from trainers.models.starting_weights import Start


@attrs.frozen(kw_only=True, slots=False)
class OpenVLASpec(PromptedSpec, ExploringSpec):
    """The spec of OpenVLA-OFT. `small_files` are the JSON files beside its weights, from which `constants` are read."""

    constants: Constants = Constants()
    small_files: Mapping[str, bytes] = attrs.Factory(dict)

    runs_whole_chunks = True
    smaller_model = "--model.lora-rank 32"
    adapter_flags = "--model.lora-rank"

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return leaf_table(self.model)

    @property
    def architecture(self) -> Architecture:
        return Architecture(model=self.model, constants=self.constants)

    @property
    def vocab_size(self) -> int:
        return self.architecture.size.llama.vocab_size

    @property
    def longest_sequence(self) -> int:
        return patches(self.architecture.size) + self.shape.prompt_length + math.prod(self.noise_shape)

    @property
    def attachments(self) -> dict[str, bytes]:
        return {f"{MODEL_FILES}/{name}": content for name, content in self.small_files.items()} | super().attachments

    def described_by(self, checkpoint: Checkpoint) -> "OpenVLASpec":
        folder = checkpoint.model_files
        return attrs.evolve(self, constants=files.read_constants(folder), small_files=files.small_files(folder))

    def fitted(self, search: Search, data: DataSpec | None, source: Checkpoint | None) -> "OpenVLASpec":
        return self.described_by(source) if source else self

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.model.temperature:
            yield "At temperature 0 all episodes of a group are the same. Pass --model.temperature 1.6."

    def check_surplus(self, start: Start) -> None:
        super().check_surplus(start)
        if unused := without_value_head(start.unused(self.leaves)):
            raise CheckpointError(
                f"{start.path} has tensors that the model lacks: {abridged(unused)}. Give an OpenVLA-OFT with one "
                "camera, discrete actions, and neither FiLM nor proprioception."
            )

    def text_tokenizer(self, checkpoint: Checkpoint | None, *, fetch: bool) -> Tokenizer | None:
        """The model's text tokenizer. The config can overrule the tokenizer of a published checkpoint."""
        overrules = self.model.tokenizer not in (None, BYTE_TOKENIZER) and not (checkpoint and checkpoint.manifest)
        return super().text_tokenizer(None if overrules else checkpoint, fetch=fetch)

    def statistics_in(self, checkpoint: Checkpoint, file: Path | None = None) -> Statistics:
        is_its_own, key = file is None and checkpoint.origin is not None, self.config.data.assets.asset_id
        found = files.read_statistics(file or checkpoint.model_files / files.STATISTICS, key, self.model.action_dim)
        return checked(found, self.config, was_trained_with=is_its_own)

    def starting_statistics(self, *, fetch: bool) -> Statistics:
        if self.start and self.start.checkpoint:
            return self.statistics_in(self.start.checkpoint)
        return files.neutral_statistics(self.config.data.assets.asset_id, self.model.action_dim)

    def statistics_files(self, stats: Statistics) -> dict[str, bytes]:
        return {f"{MODEL_FILES}/{files.STATISTICS}": stats.content}

    def blueprint(self, options: RunOptions) -> Blueprint[Architecture]:
        """The model's blueprint. A model that is only served holds all weights in the type of its arithmetic."""
        return Blueprint(
            leaves=[attrs.evolve(leaf, trained=leaf.trained and not options.served) for leaf in self.leaves],
            builder="trainers.models.openvla.on_torch:OpenVLA",
            architecture=self.architecture,
            dtype=self.model.dtype,
            options=options,
            compile_mode=None if options.served else self.model.pytorch_compile_mode,
        )

    def step_bytes(self, rows: int, device: Device | None, *, recompute: bool) -> int:
        size, seen, tokens = self.architecture.size, patches(self.architecture.size), self.longest_sequence
        way: list[towers.Tower] = [(size.dino, seen, seen), (size.siglip, seen, seen), (size.llama, tokens, tokens)]
        logits = math.prod(self.noise_shape) * ACTION_TOKENS
        return towers.step_bytes(self, way, logits, rows, recompute=recompute, compiled=False)

    def token_counts(self) -> dict[str, int]:
        pictures, actions = patches(self.architecture.size), math.prod(self.noise_shape)
        return {"pictures": pictures, "prompt": self.model.max_token_len, "actions": actions}

    def prompt_step(self, tokenizer: Tokenizer) -> transforms.TokenizePrompt:
        return transforms.TokenizeQuestion(tokenizer, self.model.max_token_len)

    def picture_shape(self, slot: str) -> None:
        """A picture is stretched, so one that was fitted beforehand would show borders that training never had."""

    def chain(self, stats: NormStats) -> transforms.Chain:
        return transforms.Chain(
            transforms.SwitchGrippers(seen_robot(self.config.data)),
            transforms.Normalize(stats, quantiles=True, epsilon=1e-8),
            transforms.DefaultPrompt(self.config.data.default_prompt),
            transforms.OnlyBaseCamera(self.picture_size),
            self.tokenize,
        )

    def loaded(self, network: Network) -> OpenVLAModel:
        return OpenVLAModel(network, self.architecture, self)

    def predict(self, network: Network, batch: Batch, noise: np.ndarray | None, **_: Any) -> Batch:
        return {"actions": self.loaded(network).sample_actions(batch, noise=noise, shape=self.shape_for(batch))}

    @property
    def feature_width(self) -> int:
        return self.architecture.size.llama.width

    def explore(
        self, network: Network, batch: Batch, generators: Sequence[np.random.Generator], settings: RobotGRPO
    ) -> Attempts:
        noise, used = np.stack([rng.standard_normal(self.noise_shape) for rng in generators]), settings.actions_per_call
        scene = (model := self.loaded(network)).scene(batch, self.shape)
        logits, features = network.call("logits_and_features", scene)
        (_, chosen), log_probs = model.draw(scene, logits, noise)
        kept = features if settings.has_critic else None
        return Attempts(actions_of(chosen), Choices(scene, chosen[:, :used]), log_probs[:, :used], kept)
