"""What a GRPO run needs, and the reasons why it could not start."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from registry.schema import LanguageConfig, TrainConfig
from robots.errors import DataError, UserError, abridged
from trainers.algorithms import checks
from trainers.algorithms.ingredients import Ingredients, Search
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.checkpoint.folder import MODEL_FILES, Checkpoint
from trainers.checkpoint.state import saved_state
from trainers.data.order import held_out_episodes
from trainers.data.sources.prompts.files import Example, Examples, open_examples
from trainers.models.causal_lm import memory, weights
from trainers.models.causal_lm.architecture import Architecture, leaf_table
from trainers.models.causal_lm.tokenizer import ByteTokenizer, PretrainedTokenizer, Tokenizer
from trainers.models.causal_lm.weights import Pretrained
from trainers.runs import resuming
from trainers.system import assets

log = logging.getLogger(__name__)

_PACKAGES = ("transformers", "math_verify")
_ANTLR = "antlr4-python3-runtime"
_GOLD_ROWS = 64  # on which a reward that may be slow is tried


@attrs.frozen
class PromptSet:
    examples: Sequence[Example]
    tokens: Sequence[np.ndarray]


@attrs.frozen(kw_only=True)
class LanguageIngredients(Ingredients):
    """`pretrained` is None for a resumed run that needs no reference."""

    config: LanguageConfig
    architecture: Architecture
    pretrained: Pretrained | None
    tokenizer: Tokenizer
    training: PromptSet
    validation: PromptSet
    files: Sequence[Path]
    fingerprint: str
    reference_digest: str
    reward: rewards.Reward

    @property
    def folders(self) -> list[Path]:
        loaded = self.pretrained and self.pretrained.folder
        return [*super().folders, *([loaded] if loaded else [])]

    def identify(self) -> dict[str, Any]:
        found = self.pretrained
        return {
            "weights": {"path": found and found.folder and str(found.folder), "sha256": self.reference_digest},
            "datasets": [str(file) for file in self.files],
            "data": {"fingerprint": self.fingerprint},
        }


def gather(search: Search, config: LanguageConfig, resumed: Checkpoint | None) -> LanguageIngredients | None:
    findings, algorithm = search.findings, config.algorithm
    findings.problems += _settings(config)
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        findings.add(f"Language models need {', '.join(missing)}. Run `pip install '.[llm]'` in trainbook's clone.")
        return None
    reward = None
    with findings.check():
        reward = rewards.named(algorithm.reward)
    if search.data is None:
        sources = " ".join((*config.data.train_files, *config.data.val_files)).split()
        search.data = search.find(
            "the prompts", lambda: open_examples(config.data, findings, fetch=search.fetch), *sources
        )
        if search.data and reward is not None:
            findings.problems += _gold_answers(config, reward, [*search.data.training, *search.data.validation])
    examples: Examples | None = search.data
    if search.fetch:
        findings.raise_if_any()  # before the largest download

    pretrained = None
    if not resumed or algorithm.kl_coef:
        pretrained = search.find(
            "the model", lambda: _pretrained(config, search.fetch), config.weight_loader.params_path
        )
    architecture = (
        weights.read_architecture(resumed.folder / MODEL_FILES) if resumed else pretrained and pretrained.architecture
    )
    if architecture:
        leaves = leaf_table(architecture, config.model)
        validates = bool(config.data.val_files or config.data.val_fraction)
        findings.problems += checks.room(
            config, memory.checkpoint_bytes(leaves, config.model.dtype), validates=validates
        )
        with findings.check():
            saved_state(resumed, leaves, with_ema=False) if resumed else None
    tokenizer = search.find("the prompts' lengths", lambda: _tokenizer(config, resumed, pretrained, search.fetch))
    if not (examples and architecture and tokenizer) or reward is None or (algorithm.kl_coef and not pretrained):
        return None

    if tokenizer.vocab_size > architecture.vocab_size:
        findings.add(
            f"The tokenizer has {tokenizer.vocab_size} tokens, and the model {architecture.vocab_size}. Pass "
            "--model.tokenizer-path with the model's own."
        )
    findings.raise_if_any()
    training, validation = (
        _tokenized(part, name, config, tokenizer)
        for part, name in zip(_split(examples, config), ("training", "validation"), strict=True)
    )
    config = _within_epochs(config, len(training.examples))
    content = [[example.prompt, example.answers] for example in examples.training]
    fingerprint = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:32]
    return LanguageIngredients(
        config=config,
        resumed=resumed,
        changes=resuming.check_changes(resumed, config, fingerprint) if resumed else [],
        architecture=architecture,
        pretrained=pretrained,
        tokenizer=tokenizer,
        training=training,
        validation=validation,
        files=examples.files,
        fingerprint=fingerprint,
        reference_digest=_reference_digest(resumed, pretrained),
        reward=reward,
    )


def _settings(config: LanguageConfig) -> Iterator[str]:
    algorithm = config.algorithm
    yield from checks.grpo_settings(config)
    if config.batch_size != attrs.fields(TrainConfig).batch_size.default:
        yield "batch_size does not say whether it counts prompts or responses. Set algorithm.prompts_per_step."
    if algorithm.prompts_per_step % algorithm.update_prompts:
        nearest = max(size for size in range(1, algorithm.update_prompts) if algorithm.prompts_per_step % size == 0)
        yield (
            f"prompts_per_update={algorithm.update_prompts} does not divide prompts_per_step="
            f"{algorithm.prompts_per_step}. Pass a divisor, such as --algorithm.prompts-per-update {nearest}."
        )
    if algorithm.responses_per_prompt == 1:
        log.warning("A group of one has no baseline, so its advantage is its reward.")


def _pretrained(config: LanguageConfig, fetch: bool) -> Pretrained | None:
    if config.weight_loader.params_path is None:
        return Pretrained(
            architecture=Architecture.tiny(config.model.tiny_family, ByteTokenizer.vocab_size), seed=config.seed
        )
    folder = weights.locate(config.weight_loader, fetch=fetch)
    return weights.find(folder, config.weight_loader, config.model, config.seed) if folder else None


def _tokenizer(
    config: LanguageConfig, resumed: Checkpoint | None, pretrained: Pretrained | None, fetch: bool
) -> Tokenizer | None:
    """Loading a real one imports a framework, so that waits for the second pass."""
    if not (resumed or pretrained):
        return None
    folder = resumed.folder / MODEL_FILES if resumed else pretrained.folder if pretrained else None
    own = None if resumed else config.model.tokenizer_path
    if own is None and (folder is None or (folder.match(MODEL_FILES) and len(list(folder.iterdir())) == 1)):
        return ByteTokenizer()  # of a tiny model, or of a checkpoint of one
    found = assets.resolve(own, fetch=fetch, only=weights.SMALL_FILES) if own else folder
    return PretrainedTokenizer(found, folder) if found and fetch else None


def _gold_answers(config: LanguageConfig, reward: rewards.Reward, examples: Sequence[Example]) -> Iterator[str]:
    """A reward that refuses the data's own answers would make every group flat."""
    name, is_own = config.algorithm.reward, config.algorithm.reward not in ("auto", *rewards.BUILT_IN)
    is_boxed = any(name == "boxed_math" or example.reward == "boxed_math" for example in examples)
    if is_boxed and not is_own and importlib.metadata.version(_ANTLR).startswith("4.9."):
        yield (
            "math-verify misses right answers with ANTLR 4.9, which Hydra and so LIBERO install. Run "
            f"`pip install {_ANTLR}==4.13.2`; the simulator works with that too."
        )
    if is_own or is_boxed:
        examples = examples[:: max(1, len(examples) // _GOLD_ROWS)]
    with contextlib.closing(Scorer(reward, config.algorithm, 1)) as scorer:
        scores = scorer.score([rewards.gold_response(example) for example in examples], examples)
    pairs = list(zip(examples, scores, strict=True))
    if crashed := [f"{example.place}: {score.cause}" for example, score in pairs if score.outcome == Outcome.CRASHED]:
        yield f"The reward {name!r} crashes on the data's own answers, at {abridged(crashed, 2)}. Mend it."
    elif refused := [example.place for example, score in pairs if score.outcome != Outcome.RIGHT]:
        text = (
            f"The reward {name!r} does not accept {len(refused)} of {len(pairs)} gold answers: {abridged(refused, 3)}."
        )
        if is_own or len(refused) <= len(pairs) / 2:
            log.warning("%s", text)
        else:
            yield f"{text} Pass the --algorithm.reward that suits the data."


def _split(examples: Examples, config: LanguageConfig) -> tuple[Sequence[Example], Sequence[Example]]:
    if examples.validation:
        return examples.training, examples.validation
    held_out = set(held_out_episodes(len(examples.training), config.data.val_fraction, config.seed).tolist())
    kept = [example for index, example in enumerate(examples.training) if index not in held_out]
    return kept, [examples.training[index] for index in sorted(held_out)]


def _tokenized(examples: Sequence[Example], name: str, config: LanguageConfig, tokenizer: Tokenizer) -> PromptSet:
    if name == "validation" and len(examples) > (most := config.algorithm.val_prompts):
        examples = [examples[index * len(examples) // most] for index in range(most)]
    limit, tokens = config.data.max_prompt_tokens, []
    for start in range(0, len(examples), 4096):
        encoded = tokenizer.encode([example.prompt for example in examples[start : start + 4096]])
        tokens += [np.array(ids, np.int32) for ids in encoded]
    if long := [example.place for example, ids in zip(examples, tokens, strict=True) if len(ids) > limit]:
        text = f"{len(long)} of {len(examples)} {name} prompts are over {limit} tokens"
        if config.data.overlong_prompts == "error" or len(long) == len(examples):
            raise DataError(f"{text}: {abridged(long, 3)}. Pass --data.max-prompt-tokens {max(map(len, tokens))}.")
        log.warning("%s, and are dropped: %s.", text, abridged(long, 3))
    kept = [index for index, ids in enumerate(tokens) if len(ids) <= limit]
    return PromptSet([examples[index] for index in kept], [tokens[index] for index in kept])


def _within_epochs(config: LanguageConfig, prompts: int) -> LanguageConfig:
    epochs, per_epoch = config.algorithm.max_epochs, max(1, prompts // config.algorithm.prompts_per_step)
    if epochs is None or epochs * per_epoch >= config.num_train_steps:
        return config
    log.info("The run ends after %d epochs of %d steps.", epochs, per_epoch)
    return attrs.evolve(config, num_train_steps=epochs * per_epoch)


def _reference_digest(resumed: Checkpoint | None, pretrained: Pretrained | None) -> str:
    recorded = resumed.manifest["reference_sha256"] if resumed and resumed.manifest else None
    digest = pretrained.digest() if pretrained else recorded
    if recorded not in (None, digest):
        raise UserError(
            "The KL term needs the weights that the run started from, and these are others. Pass "
            "--weight-loader.params-path with those; provenance.json says where they were."
        )
    return str(digest)
