"""GRPO on a language model: what its run needs, and the reasons why it could not start."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import logging
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from registry.schema import LanguageConfig, TrainConfig
from robots.errors import DataError, UserError, abridged
from trainers.algorithms import checks
from trainers.algorithms.grpo.ingredients import LanguageIngredients, PromptSet
from trainers.algorithms.grpo.sizes import describe_sizes, sizes
from trainers.algorithms.grpo.training import GRPOTraining
from trainers.algorithms.interface import Algorithm, Description
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.core.search import Search
from trainers.data.interface import Example, Examples, source_of
from trainers.data.order import held_out_episodes
from trainers.models.generation import GeneratingSpec, TextTokenizer
from trainers.runs import resuming

log = logging.getLogger(__name__)

_ANTLR = "antlr4-python3-runtime"
_GOLD_ROWS = 64  # on which a reward that may be slow is tried


class LanguageGRPO(Algorithm):
    """Trains a language model towards the better responses of each group."""

    def prepare(self, search: Search, config: LanguageConfig, resumed: Checkpoint | None) -> LanguageIngredients | None:
        findings = search.findings
        findings.problems += _settings(config)
        if not importlib.util.find_spec("math_verify"):
            findings.add("Language models need math_verify. Run `pip install '.[llm]'` in trainbook's clone.")
            return None
        reward = None
        with findings.check():
            reward = rewards.named(config.algorithm.reward)
        if search.data is None:
            sources = " ".join((*config.data.train_files, *config.data.val_files)).split()
            search.data = search.find("the prompts", lambda: source_of(config).open(search, config), *sources)
            if search.data and reward is not None:
                findings.problems += _gold_answers(config, reward, [*search.data.training, *search.data.validation])
        examples: Examples | None = search.data
        validates = bool(config.data.val_files or config.data.val_fraction)
        model: GeneratingSpec | None = checks.prepare_model(search, config, None, resumed, validates=validates)
        if not (examples and model and model.tokenizer) or reward is None:
            return None

        findings.raise_if_any()
        training, validation = (
            _tokenized(part, name, config, model.tokenizer)
            for part, name in zip(_split(examples, config), ("training", "validation"), strict=True)
        )
        config = _within_epochs(config, len(training.examples))
        content = [[example.prompt, example.answers] for example in examples.training]
        fingerprint = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:32]
        longest = max(map(len, (*training.tokens, *validation.tokens)))
        return LanguageIngredients(
            config=config,
            model=attrs.evolve(model, max_length=longest + config.algorithm.max_response_tokens),
            resumed=resumed,
            fingerprint=fingerprint,
            datasets=examples.files,
            changes=resuming.check_changes(resumed, config, fingerprint) if resumed else [],
            training=training,
            validation=validation,
            reference_digest=_reference_digest(resumed, model),
            reward=reward,
        )

    def start(self, ingredients: LanguageIngredients, placement: Placement) -> GRPOTraining:
        return GRPOTraining(ingredients, placement)

    def misfits(self, config: LanguageConfig, devices: int) -> Iterator[str]:
        """Why the prompts of an update cannot be split over the workers. Their shares need not be equal."""
        if (prompts := config.algorithm.update_prompts) < devices:
            yield f"An update has {prompts} prompts for {devices} workers. Raise --algorithm.prompts-per-update."

    def describe(self, config: LanguageConfig) -> Description:
        return Description(sizes(config.algorithm), {"a step": describe_sizes(config.algorithm)})


def _settings(config: LanguageConfig) -> Iterator[str]:
    algorithm = config.algorithm
    yield from checks.no_moving_average(config)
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


def _gold_answers(config: LanguageConfig, reward: rewards.Reward, examples: Sequence[Example]) -> Iterator[str]:
    """Try the reward on the data's own answers. A reward that refuses them would make every group flat."""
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


def _tokenized(examples: Sequence[Example], name: str, config: LanguageConfig, tokenizer: TextTokenizer) -> PromptSet:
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


def _reference_digest(resumed: Checkpoint | None, model: GeneratingSpec) -> str:
    recorded = resumed.facts.get("reference_sha256") if resumed else None
    digest = model.start_digest or recorded
    if recorded not in (None, digest):
        raise UserError(
            "The KL term needs the weights that the run started from, and these are others. Pass "
            "--weight-loader.params-path with those; provenance.json says where they were."
        )
    return str(digest)
