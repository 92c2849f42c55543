"""The family of causal language models: finding one's weights and tokenizer, and writing it for transformers."""

import functools
import importlib.util
import json
import logging
from typing import Any

import attrs

from registry.schema import GRPO
from robots.errors import Findings
from trainers.backends.interface import Blueprint, Device, Learner, RunOptions
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint
from trainers.core.leaves import Leaf
from trainers.core.pointers import resolve
from trainers.core.search import Search
from trainers.core.sharding import Mesh
from trainers.data.interface import DataSpec
from trainers.models.causal_lm import memory, weights
from trainers.models.causal_lm.architecture import Architecture, Sized, leaf_table
from trainers.models.causal_lm.tokenizer import ByteTokenizer, PretrainedTokenizer
from trainers.models.causal_lm.weights import Pretrained
from trainers.models.generation import GeneratingSpec, Plan, Reference, Sampler, TextTokenizer
from trainers.models.interface import Family
from trainers.models.layouts import Export, Layout, Wishes
from trainers.models.plain_weights import PlainWeights
from trainers.system import assets

log = logging.getLogger(__name__)

_ON_TORCH = "trainers.models.causal_lm.on_torch"


@attrs.frozen(kw_only=True, slots=False)
class CausalSpec(GeneratingSpec):
    """A language model as an algorithm sees it."""

    config: Any
    start: Pretrained | None = None
    architecture: Architecture

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        table = leaf_table(self.architecture, self.config.model)
        return [attrs.evolve(leaf, trained=leaf.adapter) for leaf in table] if self.is_served else table

    @property
    def title(self) -> str:
        return self.architecture.family

    @property
    def start_digest(self) -> str | None:
        return self.start.digest() if self.start else None

    @property
    def attachments(self) -> dict[str, bytes]:
        assert self.tokenizer is not None
        files = {**self.tokenizer.files, "config.json": self.architecture.config_json.encode()}
        return {f"{MODEL_FILES}/{name}": content for name, content in files.items()}

    def blueprint(self, options: RunOptions) -> Blueprint[Sized]:
        model = self.config.model
        return Blueprint(
            leaves=self.leaves,
            builder=f"{_ON_TORCH}.model:LanguageModel",
            architecture=Sized(size=self.architecture, lora_scale=model.lora_scale, max_length=self.max_length),
            dtype=model.dtype,
            options=options,
            compile_mode=model.pytorch_compile_mode,
        )

    def plan(self, device: Device, mesh: Mesh | None, settings: GRPO) -> Plan:
        return memory.plan(self, self.architecture, settings, device, mesh)

    def sampler(self, learner: Learner, placement: Placement) -> Sampler:
        if self.config.algorithm.sampler == "vllm":
            return resolve(f"{_ON_TORCH}.vllm_sampler:VLLMSampler")(learner, placement, self.config)
        return resolve(f"{_ON_TORCH}.sampler:TorchSampler")(learner)

    def reference(self, blueprint: Blueprint) -> Reference:
        assert self.start is not None
        return resolve(f"{_ON_TORCH}.reference:TorchReference")(blueprint, self.start.source())


class ForTransformers(Layout):
    """The folder that transformers' `from_pretrained` opens."""

    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        spec = CausalLanguageModel().restore(checkpoint, checkpoint.config)
        plain = PlainWeights.of_transformers(checkpoint, spec.leaves, spec.config.model.lora_scale, wishes.dtype)
        files = {file.name: file.read_bytes() for file in checkpoint.model_files.iterdir()}
        settings = {key: value for key, value in json.loads(files["config.json"]).items() if key != "torch_dtype"}
        return Export(
            plain, files | {"config.json": json.dumps(settings | {"dtype": plain.widest.name}, indent=2).encode()}
        )


class CausalLanguageModel(Family):
    """Qwen2, Qwen3 and Llama. Their sizes come with their weights."""

    title = "a language model"
    layouts = {"hf": ForTransformers()}  # noqa: RUF012

    def prepare(
        self, search: Search, config: Any, data: DataSpec | None, resumed: Checkpoint | None
    ) -> CausalSpec | None:
        """The spec has no tokenizer while that is pending. A resumed run has a `start` if it needs a reference."""
        if not importlib.util.find_spec("transformers"):
            search.findings.add("Language models need transformers. Run `pip install '.[llm]'` in trainbook's clone.")
            return None
        start = None
        if not resumed or config.algorithm.needs_reference:
            search.before_large_download()
            find = functools.partial(_pretrained, config, fetch=search.fetch)
            if (start := search.find("the model", find, config.weight_loader.params_path)) is None:
                search.pending.append("the prompts' lengths")
                return None
        spec = self.restore(resumed, config) if resumed else CausalSpec(config=config, architecture=start.architecture)  # type: ignore[union-attr]
        tokenizer = search.find("the prompts' lengths", lambda: _tokenizer(config, resumed, start, fetch=search.fetch))
        if tokenizer and tokenizer.vocab_size > spec.architecture.vocab_size:
            search.findings.add(
                f"The tokenizer has {tokenizer.vocab_size} tokens, and the model {spec.architecture.vocab_size}. Pass "
                "--model.tokenizer-path with the model's own."
            )
        return attrs.evolve(spec, start=start, tokenizer=tokenizer)

    def restore(self, checkpoint: Checkpoint, config: Any | None) -> CausalSpec:
        return CausalSpec(
            config=config or checkpoint.config, architecture=weights.read_architecture(checkpoint.model_files)
        )

    def fetch(self, config: Any, findings: Findings) -> None:
        if config.model.tokenizer_path:
            with findings.check():
                log.info(
                    "Tokenizer: %s", assets.resolve(config.model.tokenizer_path, fetch=True, only=weights.SMALL_FILES)
                )
        if config.weight_loader.params_path:
            with findings.check():
                log.info("Weights: %s", weights.locate(config, fetch=True))


def _pretrained(config: Any, *, fetch: bool) -> Pretrained | None:
    if config.weight_loader.params_path is None:
        return Pretrained(
            architecture=Architecture.tiny(config.model.tiny_family, ByteTokenizer.vocab_size), seed=config.seed
        )
    folder = weights.locate(config, fetch=fetch)
    return weights.find(folder, config.weight_loader, config.model, config.seed) if folder else None


def _tokenizer(
    config: Any, resumed: Checkpoint | None, start: Pretrained | None, *, fetch: bool
) -> TextTokenizer | None:
    """Find the model's tokenizer.

    Loading a real one imports a framework, so that waits for the pass that may `fetch`.
    """
    folder = resumed.model_files if resumed else start.folder if start else None
    own = None if resumed else config.model.tokenizer_path
    if own is None and (folder is None or (folder.match(MODEL_FILES) and len(list(folder.iterdir())) == 1)):
        return ByteTokenizer()  # of a tiny model, or of a checkpoint of one
    found = assets.resolve(own, fetch=fetch, only=weights.SMALL_FILES) if own else folder
    return PretrainedTokenizer(found, folder, as_stored=bool(resumed)) if found and fetch else None
