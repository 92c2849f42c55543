"""GRPO on a language model: a step samples a group of responses to each prompt, scores them, and updates."""

import json
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from robots.randomness import generator
from trainers.algorithms.grpo.ingredients import LanguageIngredients, PromptSet
from trainers.algorithms.grpo.sizes import describe_sizes
from trainers.algorithms.grpo.updates import Rollout, Updater
from trainers.algorithms.rl.advantages import group_advantages, is_flat, whitened
from trainers.algorithms.rl.rewards import is_own, title
from trainers.algorithms.rl.scoring import Outcome, Score, Scorer
from trainers.algorithms.training import LearnerTraining
from trainers.backends.placement import Placement
from trainers.checkpoint.manifest import Facts, StoredPlan, stored
from trainers.core.batch import Metrics
from trainers.core.leaves import count
from trainers.data.order import Order
from trainers.errors import NoBatchError, StepAbandoned
from trainers.models.generation import Completion, Plan, Sampling
from trainers.system import signals, watchdog

log = logging.getLogger(__name__)

_CRASHED_ROLLOUTS = 3  # in a row, at which a run fails
_VERDICTS = ("accuracy", "wrong_responses", "val_accuracy", "val_sampled_accuracy")


class _Answers(NamedTuple):
    """Scored responses: arrays [prompts, group] that the whole team has, and this process's completions by prompt.

    Attributes:
        parts: The team's means of the reward's other numbers, by name.
        crash: Where and why the reward first crashed in this process.
    """

    rewards: np.ndarray
    outcomes: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    completions: dict[int, list[Completion]]
    shown: list[dict[str, Any]]
    sampling_seconds: float
    parts: Metrics
    crash: str


class GRPOTraining(LearnerTraining):
    """GRPO on a language model in progress. Sampling and updating take turns with the device's memory."""

    _ingredients: LanguageIngredients

    def __init__(self, ingredients: LanguageIngredients, placement: Placement) -> None:
        config, algorithm, model = ingredients.config, ingredients.config.algorithm, ingredients.model
        self._plan = _as_before(model.plan(placement.device, placement.mesh, algorithm), ingredients)
        facts: Facts = {
            "reference_sha256": ingredients.reference_digest,
            "prompt_rules": ingredients.prompt_rules,
            "plan": stored(StoredPlan, self._plan),
        }
        super().__init__(ingredients, placement, facts)
        self._order = Order([np.arange(len(ingredients.training.examples))], np.ones(1), config.seed)
        self._samples: list[dict[str, Any]] = []
        self._crashed_rollouts = 0
        self._describe()

        self.load(recompute=self._plan.recompute, updates_per_step=algorithm.updates_per_step)
        self.sampler = model.sampler(self.learner)
        with watchdog.phase("loading the weights"):
            reference = model.reference(self.learner.blueprint) if algorithm.needs_reference else None
        self._scorer = Scorer(ingredients.reward, algorithm, config.num_workers)
        self.resources.callback(self._scorer.close)
        self._updater = Updater(training=self, reference=reference, micro_batch_tokens=self._plan.micro_batch_tokens)

    def step(self, step: int) -> Metrics:
        algorithm, start = self.config.algorithm, time.perf_counter()
        training, in_order = self._ingredients.training, algorithm.shuffle_prompts is False
        numbers = range(step * algorithm.prompts_per_step, (step + 1) * algorithm.prompts_per_step)
        rows = [number % len(training.examples) if in_order else self._order.row(number) for number in numbers]
        prompts = PromptSet([training.examples[row] for row in rows], [training.tokens[row] for row in rows])
        own = [place for share in self._updater.own_prompts() for place in share]
        rng = generator(self.config.seed, "responses", step)
        answers = self._answer(prompts, own, rng, algorithm.responses_per_prompt, algorithm.temperature, may_stop=True)
        self._check_reward(answers)
        self._samples = [{"split": "training", **sample} for sample in answers.shown]
        scored = time.perf_counter()

        rewards = answers.rewards + algorithm.reward_noise * rng.standard_normal(answers.rewards.shape)
        advantages = group_advantages(rewards, divide_by_std=algorithm.divide_by_std)
        rollout = Rollout(
            prompts=prompts.tokens,
            names=[example.place for example in prompts.examples],
            completions=answers.completions,
            lengths=answers.lengths,
            advantages=whitened(advantages, answers.lengths) if algorithm.whiten_advantages else advantages,
        )
        metrics = {
            "reward": float(answers.rewards.mean()),
            **{f"reward/{name}": mean for name, mean in answers.parts.items()},
            "accuracy": float(np.mean(answers.outcomes == Outcome.RIGHT)),
            **{f"{kind.name.lower()}_responses": int(np.sum(answers.outcomes == kind)) for kind in list(Outcome)[1:]},
            "response_tokens": float(answers.lengths.mean()),
            "truncated_share": float(answers.truncated.mean()),
            "flat_group_share": float(is_flat(rewards).mean()),
            **self._updater.run(rollout, step),
            "sampling_seconds": answers.sampling_seconds,
            "scoring_seconds": scored - start - answers.sampling_seconds,
        }
        return self._meaningful(metrics)

    def evaluate(self) -> Metrics:
        prompts, algorithm = self._ingredients.validation, self.config.algorithm
        if not prompts.examples:
            return {}
        own, rng = self.placement.team.share(len(prompts.examples)), generator(self.config.seed, "validation responses")
        greedy = self._answer(prompts, own, rng, 1, temperature=0)
        self._samples += [{"split": "validation", **sample} for sample in greedy.shown]
        metrics = {"val_reward": greedy.rewards.mean(), "val_accuracy": np.mean(greedy.outcomes == Outcome.RIGHT)}
        metrics |= {f"val_reward/{name}": mean for name, mean in greedy.parts.items()}
        if algorithm.val_responses_per_prompt:
            sampled = self._answer(prompts, own, rng, algorithm.val_responses_per_prompt, algorithm.temperature)
            metrics["val_sampled_accuracy"] = np.mean(sampled.outcomes == Outcome.RIGHT)
        return self._meaningful({name: float(value) for name, value in metrics.items()})

    def take_samples(self) -> list[dict[str, Any]]:
        samples, self._samples = self._samples, []
        return samples

    def _meaningful(self, metrics: Metrics) -> Metrics:
        """The metrics, without those of right and wrong if the reward only grades."""
        return {name: own for name, own in metrics.items() if not (self._ingredients.are_graded and name in _VERDICTS)}

    def _answer(
        self,
        prompts: PromptSet,
        own: Sequence[int],
        rng: np.random.Generator,
        group: int,
        temperature: float,
        *,
        may_stop: bool = False,
    ) -> _Answers:
        """Sample and score a group for each of the `own` prompts, and exchange the results with the team."""
        algorithm, tokenizer, start = self.config.algorithm, self._ingredients.model.tokenizer, time.perf_counter()
        assert tokenizer is not None
        keys = rng.integers(0, 2**32, (len(prompts.tokens), group))
        length = max(map(len, prompts.tokens)) + algorithm.max_response_tokens
        settings = Sampling(
            temperature=temperature,
            max_tokens=algorithm.max_response_tokens,
            min_tokens=algorithm.min_response_tokens,
            end_ids=tokenizer.end_ids,
            slots=self._plan.slots(algorithm, length, group),
        )

        def go_on() -> bool:
            watchdog.progress()
            return not (may_stop and signals.stopping.is_set())

        with watchdog.phase("sampling"):
            groups = self.sampler.sample([prompts.tokens[place] for place in own], keys[list(own)], settings, go_on)
            if self.placement.total(np.array([groups is None], float))[0] or groups is None:
                raise StepAbandoned
        seconds = time.perf_counter() - start

        flat = [completion for completions in groups for completion in completions]
        examples = [prompts.examples[place] for place in own for _ in range(group)]
        texts = tokenizer.decode([completion.tokens.tolist() for completion in flat])
        with watchdog.phase("scoring the responses"):
            scores = self._scorer.score(texts, examples)
        if causes := [
            f"{example.place}: {score.cause}" for example, score in zip(examples, scores, strict=True) if score.cause
        ]:
            log.warning("The reward crashed on %d response(s), first for %s.", len(causes), causes[0])

        table = np.zeros((*keys.shape, 4))
        table[list(own)] = np.reshape(
            [
                (score.reward, score.outcome, len(tokens), tokens[-1] not in tokenizer.end_ids)
                for score, (tokens, _) in zip(scores, flat, strict=True)
            ],
            (len(own), group, 4),
        )
        shown = [
            {
                "prompt": tokenizer.decode([prompts.tokens[own[index // group]].tolist()])[0],
                "response": texts[index],
                "answer": next(iter(examples[index].answers), ""),
                "outcome": scores[index].outcome.name.lower(),
                "reward": scores[index].reward,
            }
            for index in range(0, len(flat), group)[: algorithm.logged_responses]
        ]
        rewards, outcomes, lengths, truncated = np.moveaxis(self.placement.total(table), -1, 0)
        return _Answers(
            rewards=rewards,
            outcomes=outcomes,
            lengths=lengths.astype(int),
            truncated=truncated,
            completions=dict(zip(own, groups, strict=True)),
            shown=shown,
            sampling_seconds=seconds,
            parts=mean_parts(scores, self.placement) if is_own(algorithm) else {},
            crash=next(iter(causes), ""),
        )

    def _check_reward(self, answers: _Answers) -> None:
        """Fail if the reward has crashed on everything for several rollouts, or for all that this launch had left."""
        self._crashed_rollouts = self._crashed_rollouts + 1 if np.all(answers.outcomes == Outcome.CRASHED) else 0
        steps = self.config.num_train_steps - self._ingredients.first_step
        if self._crashed_rollouts >= min(_CRASHED_ROLLOUTS, steps):
            raise NoBatchError(
                f"The reward {title(self.config.algorithm)!r} crashed on every response of the last "
                f"{self._crashed_rollouts} step(s), as for {answers.crash}. Mend it, and pass --resume."
            )

    def _describe(self) -> None:
        config, found = self.config, self._ingredients
        log.info(
            "Data: %d prompts to train on, %d for validation.", len(found.training.tokens), len(found.validation.tokens)
        )
        log.info("A step: %s.", describe_sizes(config.algorithm))
        log.info(
            "%s on %s in %s; at most %d tokens a micro-batch; activations %s. Training %s.",
            found.model.title,
            self.placement.describe(),
            config.model.dtype,
            self._plan.micro_batch_tokens,
            "recomputed" if self._plan.recompute else "kept",
            count([leaf for leaf in found.model.leaves if leaf.trained]),
        )
        if config.algorithm.reward_noise:
            log.info("Seeded noise of deviation %g is added to the rewards.", config.algorithm.reward_noise)


def mean_parts(scores: Sequence[Score], placement: Placement) -> Metrics:
    """The mean of each part of the reward, over those of the team's responses that have it."""
    own: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            own.setdefault(name, []).append(value)
    # Processes may have met different names, and only numbers pass between them.
    text = json.dumps(list(own)).encode()
    width = int(max(placement.gather([len(text)])))
    texts = np.reshape(placement.gather(list(text.ljust(width))), (-1, width)).astype(np.uint8)
    if not (names := sorted({name for theirs in texts for name in json.loads(theirs.tobytes())})):
        return {}
    totals = placement.total(np.array([(sum(own.get(name, ())), len(own.get(name, ()))) for name in names], float))
    return {name: float(total / count) for name, (total, count) in zip(names, totals, strict=True)}


def _as_before(plan: Plan, ingredients: LanguageIngredients) -> Plan:
    """The plan to use. A resumed run keeps its earlier plan if that still fits, as another would round differently."""
    if "plan" not in ingredients.earlier or ingredients.config.algorithm.micro_batch_tokens:
        return plan
    before = Plan(**ingredients.earlier["plan"])
    fits = (
        before.cache_tokens <= 1.02 * plan.cache_tokens and before.micro_batch_tokens <= 1.02 * plan.micro_batch_tokens
    )
    return before if fits and before.recompute == plan.recompute else plan
