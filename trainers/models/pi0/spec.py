"""pi0, pi0.5 and pi0-FAST as algorithms and servers see them."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from registry.overrides import flag
from registry.schema import Pi0Config, RobotGRPO
from registry.schema.models.pi0 import FITTED
from robots import transforms
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, Sample
from robots.transforms.fast import FastTokenizer
from robots.transforms.prompt import TokenizeAsLeRobot
from trainers.backends.interface import Blueprint, Device, Network, RunOptions
from trainers.checkpoint.folder import ACTION_TOKENIZER, Checkpoint
from trainers.core.batch import Batch, padded_length
from trainers.core.guidance import Guidance
from trainers.core.leaves import Leaf
from trainers.core.search import Search
from trainers.data.chain import seen_robot
from trainers.data.interface import DataSpec
from trainers.models import towers
from trainers.models.interface import Attempts, ExploringSpec, ImitatingSpec
from trainers.models.memory import gathers_layers, value_bytes
from trainers.models.pi0 import action_tokenizer, fast_inputs, flow, foreign, inputs
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.model import FastModel, Model
from trainers.models.pi0.table import leaf_table
from trainers.models.prompted import PromptedSpec

log = logging.getLogger(__name__)

_PARTS = ("vision", "language_model", "action_expert")


@attrs.frozen(kw_only=True, slots=False)
class PaliGemmaSpec(PromptedSpec, ImitatingSpec):
    """The spec that the whole pi0 family shares.

    For a checkpoint, `architecture` comes from its weights and not from the config.
    """

    architecture: Architecture

    smaller_model = "an entry with LoRA"
    adapter_flags = "*_lora variants to --model.paligemma-variant and --model.action-expert-variant"

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return leaf_table(self.architecture, self.model.freeze)

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def longest_sequence(self) -> int:
        return max(tokens for _, tokens, _ in self._towers)

    def picture_shape(self, slot: str) -> tuple[int, int] | None:
        return None if self.is_lerobots else super().picture_shape(slot)

    def check_conventions(self, checkpoint: Checkpoint) -> None:
        foreign.as_trained(checkpoint, self.config)

    def blueprint(self, options: RunOptions) -> Blueprint[Architecture]:
        return Blueprint(
            # Frozen parts are held in the type of the arithmetic, which halves the memory of a served bfloat16 model.
            leaves=leaf_table(self.architecture, _PARTS) if options.served else self.leaves,
            builder=f"trainers.models.pi0.on_{options.backend}:build",
            architecture=self.architecture,
            dtype=self.model.precision,
            options=options,
            fp8=self.model.dtype == "float8",
            compile_mode=self.model.pytorch_compile_mode,
        )

    def step_bytes(self, rows: int, device: Device | None, *, recompute: bool) -> int:
        compiles = self.config.backend == "jax" or self.model.pytorch_compile_mode is not None
        compiled = bool(compiles and device and device.has_compiler)
        logits = 0 if self.architecture.expert else self.shape.action_tokens * self.vocab_size
        size, keeps_fp8 = self.architecture.language, self.model.dtype == "float8" and not gathers_layers(self.config)
        rounded = keeps_fp8 * 2 * size.depth * 3 * size.width * size.mlp_dim  # a byte for either pass
        cache = 2 * size.depth * self.architecture.prefix_length(self.shape) * size.num_kv_heads * size.head_dim
        copies = (self._draws > 1) * self._draws * rows * cache * value_bytes(self.model.dtype)  # one for each draw
        step = towers.step_bytes(self, self._towers, logits, rows, recompute=recompute, compiled=compiled)
        return rounded + copies + step

    def token_counts(self) -> dict[str, int]:
        """The most tokens of the pictures, the prompt and the actions. pi0-FAST's actions are counted in its prompt."""
        architecture = self.architecture
        actions = architecture.suffix_length(self.shape) if architecture.expert else 0
        return {
            "pictures": architecture.picture_tokens(self.shape),
            "prompt": self.model.max_token_len,
            "actions": actions,
        }

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Add the flow's noise and time.

        pi0-FAST has no use for them, but its augmentation follows them in the stream.
        """
        noise, time = inputs.draw_noise_and_time(rng, sample["actions"].shape)
        return {**sample, "noise": noise, "time": time}

    def _chain(self, stats: NormStats, *last: transforms.Transform) -> Chain:
        return Chain(
            transforms.Normalize(stats, quantiles=self.model.uses_quantiles),
            transforms.DefaultPrompt(self.config.data.default_prompt),
            transforms.Resize(self.picture_size, antialias=not self.is_lerobots),
            self.tokenize,
            *last,
        )

    @property
    def is_lerobots(self) -> bool:
        """Whether the model's inputs are prepared as LeRobot does."""
        return getattr(self.model, "preparation", None) is not None

    @property
    def _draws(self) -> int:
        return getattr(self.config.algorithm, "noise_draws", None) or 1

    @property
    def _towers(self) -> list[towers.Tower]:
        architecture, language = self.architecture, self.architecture.language
        prefix, suffix = architecture.prefix_length(self.shape), architecture.suffix_length(self.shape)
        return [
            (architecture.vision, architecture.picture_tokens(self.shape), architecture.tokens_per_image),
            (attrs.evolve(language, depth=language.depth - 1), prefix, prefix),  # its last layer gives only keys
            (architecture.expert or language, self._draws * suffix, prefix + suffix),
        ]


class FlowSpec(PaliGemmaSpec, ExploringSpec):
    """The spec of pi0 or pi0.5."""

    follows_guides = shares_prefix = True

    def prompt_step(self, tokenizer: Tokenizer) -> transforms.TokenizePrompt:
        with_state = self.model.pi05 and self.model.discrete_state_input
        if self.is_lerobots:
            width = self.model.action_dim * (self.model.preparation == "lerobot_0_4")
            return TokenizeAsLeRobot(tokenizer, self.model.max_token_len, with_state, width)
        return transforms.TokenizePrompt(tokenizer, self.model.max_token_len, with_state=with_state)

    def problems(self) -> Iterator[str]:
        robot, most = self.config.data.robot and seen_robot(self.config.data), self.model.action_dim
        if (
            self.model.pi05
            and not self.model.discrete_state_input
            and self.model.max_token_len == Pi0Config().max_token_len
        ):
            log.warning(
                "This pi0.5 has pi0's settings for its prompt, so it sees no state. To show it the state, pass "
                "--model.discrete-state-input --model.max-token-len 200."
            )
        if robot and (width := max(len(robot.state), len(robot.actions))) > most:
            # Pre-trained projections have the old width, so a wider model could not load them.
            fix = f"--data.state-joints and --data.action-joints with at most {most} each"
            fix = fix if self.config.weight_loader.params_path else f"--model.action-dim {width}"
            yield f"The robot {robot.name} has {width} joints, and the model takes {most}. Pass {fix}."

    def chain(self, stats: NormStats) -> Chain:
        return self._chain(stats, transforms.Pad(self.model.action_dim))

    def loaded(self, network: Network) -> Model:
        return Model(network, self.architecture, self.shape.action_horizon or None, self)

    @property
    def max_delay(self) -> int | None:
        return self.model.max_delay

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        sample = super().with_noise(sample, rng)
        return {**sample, "delay": rng.integers(self.max_delay + 1)} if self.max_delay else sample

    def with_draws(self, sample: Sample, rng: np.random.Generator, count: int) -> Sample:
        noise, time = inputs.balanced_draws(rng, sample["actions"].shape, count)
        return {**sample, "noise": noise, "time": time}

    def predict(
        self,
        network: Network,
        batch: Batch,
        noise: np.ndarray | None,
        *,
        flow_steps: int = 10,
        guidance: Guidance | None = None,
        **_: Any,
    ) -> Batch:
        model, shape = self.loaded(network), self.shape_for(batch)
        way = None if self.max_delay else guidance or Guidance()
        return {"actions": model.sample_actions(batch, noise=noise, num_steps=flow_steps, shape=shape, guidance=way)}

    def collate(self, batch: Batch) -> inputs.FlowBatch:
        return inputs.flow_batch(batch, batch["noise"], batch["time"], self.shape, self.architecture)

    @property
    def feature_width(self) -> int:
        return self.architecture.gemmas["" if self.architecture.pi05 else "_1"].width

    def explore(
        self, network: Network, batch: Batch, generators: Sequence[np.random.Generator], settings: RobotGRPO
    ) -> Attempts:
        count, level, width = settings.flow_steps, settings.noise_level, len(seen_robot(self.config.data).actions)
        noisy = np.array([rng.integers(count) for rng in generators])
        start, noise = np.stack([rng.standard_normal((2, *self.noise_shape), np.float32) for rng in generators], axis=1)
        observation = inputs.observe(batch, self.shape, self.architecture)
        times = inputs.embed_time(inputs.sampler_times(count), self.architecture)
        trace = functools.partial(
            network.call, "trace", observation, start, times, flow.steps_with(noisy, noise, count, level)
        )
        path, features = trace(features=True) if settings.has_critic else (trace(), None)

        rows, used = np.arange(len(noisy)), np.s_[:, : settings.actions_per_call, :width]
        keep, push, deviation = flow.noisy_coefficients(count, level)[:, noisy, None, None]
        point, following = path[noisy, rows], path[noisy + 1, rows]
        step = flow.NoisyStep(observation, point, times[noisy], (following - keep * point)[used], push, deviation)
        return Attempts(path[-1], step, flow.log_density(noise[used], np.log(deviation)), features)


class FastSpec(PaliGemmaSpec):
    """The spec of pi0-FAST. Its tokenizer writes actions too."""

    @property
    def camera_names(self) -> Sequence[str]:
        return self.model.camera_names

    @property
    def attachments(self) -> dict[str, bytes]:
        assert isinstance(self.tokenizer, FastTokenizer)
        codec = {f"{ACTION_TOKENIZER}/{name}": content for name, content in self.tokenizer.codec.files.items()}
        return super().attachments | codec

    def prompt_step(self, tokenizer: Tokenizer) -> transforms.TokenizePrompt:
        return transforms.TokenizeFastPrompt(tokenizer, self.model.max_token_len)

    def problems(self) -> Iterator[str]:
        for field in ("mask_padded_steps", "mask_padded_dimensions"):
            if getattr(self.config.algorithm, field, False):
                yield f"pi0-FAST's tokens each stand for many values. Pass {flag(f'algorithm.no_{field}')}."
        yield from super().problems()

    def tokenizer_for(self, checkpoint: Checkpoint) -> FastTokenizer:
        text = super().tokenizer_for(checkpoint)
        codec = checkpoint.action_codec or action_tokenizer.open_codec(self.model, fetch=True)
        assert text is not None
        assert codec is not None
        return action_tokenizer.with_codec(text, codec, self.model)

    def fitted(self, search: Search, data: DataSpec | None, source: Checkpoint | None) -> "FastSpec | None":
        """The spec with its action tokenizer, which is opened or fitted on the data, and with room for its tokens."""
        model, codec = self.model, source.action_codec if source else None
        if codec is None and model.action_tokenizer != FITTED:
            find = functools.partial(action_tokenizer.open_codec, model, fetch=search.fetch)
            codec = search.find("the action tokenizer", find, model.action_tokenizer)
        if not (self.tokenizer and data and data.draw) or search.findings.problems:
            return None
        if codec is None and model.action_tokenizer == FITTED and search.fetch:
            codec = action_tokenizer.fit_codec(data.draw)
        with search.findings.check():
            if codec:
                tokenizer = action_tokenizer.with_codec(self.tokenizer, codec, model)
                action_tokenizer.compare_with_data(tokenizer, self.prompt_step(tokenizer), data.draw)
                # A prompt has a token a joint at least. A number takes three at most, and the words around them 16.
                most = min(model.max_token_len - data.state_width, 3 * model.action_horizon * model.action_dim + 16)
                shape = attrs.evolve(self.shape, action_tokens=padded_length(most))
                return attrs.evolve(self, tokenizer=tokenizer, shape=shape)
        return None

    def chain(self, stats: NormStats) -> Chain:
        assert isinstance(self.tokenizer, FastTokenizer)
        cameras = transforms.EveryCamera(self.model.camera_names, self.picture_size)
        return self._chain(stats, cameras, transforms.TokenizeActions(self.tokenizer, self.noise_shape))

    def loaded(self, network: Network) -> FastModel:
        return FastModel(network, self.architecture, self)

    def predict(self, network: Network, batch: Batch, noise: np.ndarray | None, **_: Any) -> Batch:
        model, shape = self.loaded(network), self.shape_for(batch)
        return {"tokens": model.sample_tokens(batch, max_steps=self.model.max_token_len, shape=shape)}

    def collate(self, batch: Batch) -> fast_inputs.TokenBatch:
        return fast_inputs.token_batch(batch, self.shape, self.architecture)
