"""GRPO on a language model: what its run needs, and the reasons why it could not start."""

import importlib.util
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np

from registry.overrides import flag
from registry.schema import LanguageConfig, Prompts, TrainConfig
from robots.errors import DataError, UserError, abridged
from trainers.algorithms import checks
from trainers.algorithms.grpo import continuity
from trainers.algorithms.grpo.examples import try_gold, unusable
from trainers.algorithms.grpo.ingredients import LanguageIngredients, PromptSet
from trainers.algorithms.grpo.sizes import describe_sizes, sizes
from trainers.algorithms.grpo.targets import STATISTICS
from trainers.algorithms.grpo.training import GRPOTraining
from trainers.algorithms.interface import Algorithm, Description
from trainers.algorithms.rl import rewards
from trainers.algorithms.training import LEARNER_METRICS
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.core.search import Search
from trainers.data.interface import Example, Examples, source_of
from trainers.data.split import held_out
from trainers.models.generation import GeneratingSpec, TextTokenizer

log = logging.getLogger(__name__)

_METRICS = (
    *LEARNER_METRICS,
    *("reward", "accuracy", "wrong_responses", "unparsed_responses", "crashed_responses"),
    *("response_tokens", "truncated_share", "flat_group_share", "trained_tokens", "*_seconds"),
)
_NEEDS = {
    "prompts_per_round": "sampling_rounds",
    "overlong_penalty": "overlong_tokens",
    "importance_cap": "importance_weights",
    **dict.fromkeys(("vllm_python", "vllm_url", "vllm_devices"), "sampler"),
}


class LanguageGRPO(Algorithm):
    """Trains a language model towards the better responses of each group."""

    def prepare(self, search: Search, config: LanguageConfig, resumed: Checkpoint | None) -> LanguageIngredients | None:
        findings = search.findings
        findings.problems += _settings(config)
        if not importlib.util.find_spec("math_verify"):
            findings.add("Language models need math_verify. Run `pip install '.[llm]'` in trainbook's clone.")
            return None
        reward, rules = None, continuity.rules_of(resumed)
        with findings.check():
            reward = rewards.of(config.algorithm)
        examples = _examples(search, config, reward, rules)
        parts = _split(examples, config) if examples else ((), ())
        # Estimates need the run's length before a tokenizer has told which prompts are too long.
        estimated, validates = _within_epochs(config, len(parts[0])), config.data.val_files or config.data.val_fraction
        model: GeneratingSpec | None = checks.prepare_model(search, estimated, None, resumed, validates=bool(validates))
        if examples is None or reward is None:
            return None
        findings.raise_if_any()
        fingerprint = continuity.fingerprint(examples)
        changes = continuity.changes(resumed, config, examples, fingerprint) if resumed else []
        if not (model and model.tokenizer):
            return None

        training, validation = (
            _tokenized(part, name, config, model.tokenizer)
            for part, name in zip(parts, ("training", "validation"), strict=True)
        )
        if (ending := _within_epochs(config, len(training.examples))) is not config:
            log.info("The run ends after %d epochs, at step %d.", config.algorithm.max_epochs, ending.num_train_steps)
        if resumed and resumed.step > ending.num_train_steps:
            raise UserError(f"The run is at step {resumed.step} already. Pass a larger --algorithm.max-epochs.")
        longest = max(map(len, (*training.tokens, *validation.tokens)))
        return LanguageIngredients(
            config=ending,
            model=attrs.evolve(model, config=ending, max_length=longest + config.algorithm.max_response_tokens),
            resumed=resumed,
            fingerprint=fingerprint,
            datasets=examples.files,
            changes=changes,
            training=training,
            validation=validation,
            reference_digest=_reference_digest(resumed, model),
            reward=reward,
            prompt_rules=rules,
            are_graded=examples.are_graded,
        )

    def start(self, ingredients: LanguageIngredients, placement: Placement) -> GRPOTraining:
        return GRPOTraining(ingredients, placement)

    def misfits(self, config: LanguageConfig, devices: int) -> Iterator[str]:
        """Why the prompts of an update cannot be split over the workers. Their shares need not be equal."""
        if (prompts := config.algorithm.update_prompts) < devices:
            yield f"An update has {prompts} prompts for {devices} workers. Raise --algorithm.prompts-per-update."

    def metrics(self, config: LanguageConfig) -> list[str]:
        algorithm, validates = config.algorithm, bool(config.data.val_files or config.data.val_fraction)
        names = [*_METRICS, *(name for name in STATISTICS if name != "kl" or algorithm.kl_coef)]
        names += ["val_reward", "val_accuracy"] * validates + ["sampled_prompts"] * bool(algorithm.sampling_rounds)
        names += ["overlong_penalty"] * bool(algorithm.overlong_tokens)
        names += ["val_sampled_accuracy"] * (validates and algorithm.val_responses_per_prompt > 0)
        return names + ["reward/*", *["val_reward/*"] * validates] * rewards.is_own(algorithm)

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
    if (algorithm.overlong_tokens or 0) > algorithm.max_response_tokens:
        yield f"--algorithm.overlong-tokens must be at most max_response_tokens, {algorithm.max_response_tokens}."
    if algorithm.round_prompts * (algorithm.sampling_rounds or 1) < algorithm.prompts_per_step:
        yield "The rounds of sampling have fewer prompts than a step. Raise --algorithm.prompts-per-round."
    for field, needs in _NEEDS.items():
        if getattr(algorithm, field) is not None and getattr(algorithm, needs) is None:
            yield f"{flag(f'algorithm.{field}')} does nothing without {flag(f'algorithm.{needs}')}. Pass both."
    if algorithm.sampler and not algorithm.vllm_url and (problem := _lacks_vllm(algorithm.vllm_python)):
        yield f"{problem} Install vLLM in an environment of its own, and pass its Python as --algorithm.vllm-python."
    if algorithm.responses_per_prompt == 1:
        log.warning("A group of one has no baseline, so its advantage is its reward.")


def _lacks_vllm(python: str | None) -> str | None:
    if python is None:
        return None if importlib.util.find_spec("vllm") else "This environment has no vLLM."
    return (
        None
        if os.access(Path(python).expanduser(), os.X_OK) and Path(python).expanduser().is_file()
        else f"{python} is no program."
    )


def _examples(search: Search, config: LanguageConfig, reward: rewards.Reward | None, rules: int) -> Examples | None:
    """Open the data and check it against the reward, unless an earlier pass has."""
    if search.data is not None:
        return search.data
    sources = " ".join((*config.data.train_files, *config.data.val_files)).split()
    examples = search.find("the prompts", lambda: source_of(config).open(search, config), *sources)
    if not isinstance(examples, Examples):
        return None
    problems = list(unusable(config.algorithm, examples.all))
    if rules == continuity.FIRST_RULES:  # the run began with these rows
        for problem in problems:
            log.warning("%s", problem)
        problems = []
        examples = continuity.by_first_rules(examples, config) if isinstance(config.data, Prompts) else examples
    search.findings.problems += problems
    if reward is not None and not problems:
        with search.findings.check():
            examples = attrs.evolve(examples, are_graded=try_gold(config.algorithm, reward, examples.all))
    search.data = examples
    return examples


def _split(examples: Examples, config: LanguageConfig) -> tuple[Sequence[Example], Sequence[Example]]:
    if examples.validation:
        return examples.training, examples.validation
    rows, data = range(len(examples.training)), config.data
    chosen = set(held_out(rows, data.val_fraction, config.seed, data.split_seed))
    if data.split_seed is not None and data.val_fraction and len(chosen) in (0, len(rows)):
        raise DataError("The split holds out no prompt, or all. Pass another --data.val-fraction or --data.split-seed.")
    return [examples.training[row] for row in rows if row not in chosen], [
        examples.training[row] for row in sorted(chosen)
    ]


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
    epochs, per_epoch = config.algorithm.max_epochs, max(1, prompts // config.algorithm.round_prompts)
    if epochs is None or epochs * per_epoch >= config.num_train_steps:
        return config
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
