"""GRPO on a language model: a step samples a group of responses to each prompt, scores them, and updates."""

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from robots.randomness import generator
from trainers.algorithms.grpo.answers import Answerer, Answers, Group, table
from trainers.algorithms.grpo.ingredients import LanguageIngredients, PromptSet
from trainers.algorithms.grpo.sizes import describe_sizes
from trainers.algorithms.grpo.updates import Rollout, Updater
from trainers.algorithms.rl.advantages import group_advantages, is_flat, overlong_penalties, whitened
from trainers.algorithms.rl.rewards import title
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.algorithms.training import LearnerTraining
from trainers.backends.placement import Placement
from trainers.checkpoint.manifest import Facts, StoredPlan, stored
from trainers.core.batch import Metrics
from trainers.core.leaves import count
from trainers.data.order import Order
from trainers.errors import NoBatchError
from trainers.models.generation import Plan
from trainers.system import watchdog

log = logging.getLogger(__name__)

_CRASHED_ROLLOUTS = 3  # in a row, at which a run fails
_VERDICTS = ("accuracy", "wrong_responses", "val_accuracy", "val_sampled_accuracy")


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
        self.sampler = self.resources.enter_context(contextlib.closing(model.sampler(self.learner, placement)))
        with watchdog.phase("loading the weights"):
            reference = model.reference(self.learner.blueprint) if algorithm.needs_reference else None
        scorer = self.resources.enter_context(
            contextlib.closing(Scorer(ingredients.reward, algorithm, config.num_workers))
        )
        self._answerer = Answerer(
            ingredients=ingredients, placement=placement, plan=self._plan, sampler=self.sampler, scorer=scorer
        )
        self._updater = Updater(training=self, reference=reference, micro_batch_tokens=self._plan.micro_batch_tokens)

    def step(self, step: int) -> Metrics:
        algorithm, start, rng = (
            self.config.algorithm,
            time.perf_counter(),
            generator(self.config.seed, "responses", step),
        )
        first = self.progress.get("prompts", step * algorithm.prompts_per_step)
        rounds = self._rounds(first, rng)
        sampled, seconds = (
            [group for answers in rounds for group in answers.groups],
            sum(own.sampling_seconds for own in rounds),
        )
        self._check_reward(sampled, rounds[0].crash)
        self._samples = [{"split": "training", **sample} for sample in rounds[0].shown]
        groups, scored = sampled, time.perf_counter()
        if algorithm.sampling_rounds:
            self.progress = {"prompts": first + len(sampled)}
            groups = sorted(sampled, key=lambda group: not self._teaches(group))[: algorithm.prompts_per_step]

        lengths, outcomes = table(groups, "lengths"), table(sampled, "outcomes")
        rewards = table(groups, "rewards") - (penalties := overlong_penalties(lengths, algorithm))
        rewards += algorithm.reward_noise * rng.standard_normal(rewards.shape)
        advantages = group_advantages(rewards, divide_by_std=algorithm.divide_by_std)
        advantages = whitened(advantages, lengths) if algorithm.whiten_advantages else advantages
        metrics = {
            "reward": float(table(sampled, "rewards").mean()),
            **{f"reward/{name}": mean for name, mean in self._answerer.parts(sampled).items()},
            "accuracy": float(np.mean(outcomes == Outcome.RIGHT)),
            **{f"{kind.name.lower()}_responses": int(np.sum(outcomes == kind)) for kind in list(Outcome)[1:]},
            "response_tokens": float(table(sampled, "lengths").mean()),
            "truncated_share": float(table(sampled, "truncated").mean()),
            "flat_group_share": float(is_flat(rewards).mean()),
            **({"sampled_prompts": len(sampled)} if algorithm.sampling_rounds else {}),
            **({"overlong_penalty": float(penalties.mean())} if algorithm.overlong_tokens else {}),
            **self._updater.run(Rollout(groups=groups, lengths=lengths, advantages=advantages), step),
            "sampling_seconds": seconds,
            "scoring_seconds": scored - start - seconds,
        }
        return self._meaningful(metrics)

    def evaluate(self) -> Metrics:
        prompts, algorithm = self._ingredients.validation, self.config.algorithm
        if not prompts.examples:
            return {}
        own, rng = self.placement.team.share(len(prompts.examples)), generator(self.config.seed, "validation responses")
        greedy, shown, *_ = self._answerer.answer(prompts, own, rng, 1, temperature=0)
        self._samples += [{"split": "validation", **sample} for sample in shown]
        metrics = {
            "val_reward": table(greedy, "rewards").mean(),
            "val_accuracy": np.mean(table(greedy, "outcomes") == Outcome.RIGHT),
        }
        metrics |= {f"val_reward/{name}": mean for name, mean in self._answerer.parts(greedy).items()}
        if algorithm.val_responses_per_prompt:
            sampled = self._answerer.answer(
                prompts, own, rng, algorithm.val_responses_per_prompt, algorithm.temperature
            )
            metrics["val_sampled_accuracy"] = np.mean(table(sampled.groups, "outcomes") == Outcome.RIGHT)
        return self._meaningful({name: float(value) for name, value in metrics.items()})

    def take_samples(self) -> list[dict[str, Any]]:
        samples, self._samples = self._samples, []
        return samples

    def _meaningful(self, metrics: Metrics) -> Metrics:
        """The metrics, without those of right and wrong if the reward only grades."""
        return {name: own for name, own in metrics.items() if not (self._ingredients.are_graded and name in _VERDICTS)}

    def _rounds(self, first: int, rng: np.random.Generator) -> list[Answers]:
        """Answer the stream of prompts from its place `first` on, until a step has its groups."""
        algorithm, training, rounds, missing = (
            self.config.algorithm,
            self._ingredients.training,
            [],
            self.config.algorithm.prompts_per_step,
        )
        size, part = algorithm.round_prompts, min(algorithm.update_prompts, algorithm.round_prompts)
        own = [place for place in range(size) if place % part in self.placement.team.share(part)]
        for start in range(first, first + size * (algorithm.sampling_rounds or 1), size):
            numbers, in_order = range(start, start + size), algorithm.shuffle_prompts is False
            rows = [number % len(training.examples) if in_order else self._order.row(number) for number in numbers]
            prompts = PromptSet([training.examples[row] for row in rows], [training.tokens[row] for row in rows])
            rounds.append(
                self._answerer.answer(
                    prompts, own, rng, algorithm.responses_per_prompt, algorithm.temperature, may_stop=True
                )
            )
            if not algorithm.sampling_rounds or (missing := missing - sum(map(self._teaches, rounds[-1].groups))) <= 0:
                return rounds
        log.warning(
            "After %d rounds of sampling, %d of the step's groups are still all right or all wrong.",
            len(rounds),
            missing,
        )
        return rounds

    def _teaches(self, group: Group) -> bool:
        """Whether a group has both right and wrong responses, or under a reward that only grades, different grades."""
        return len(set(group.rewards if self._ingredients.are_graded else group.outcomes == Outcome.RIGHT)) > 1

    def _check_reward(self, groups: Sequence[Group], crash: str) -> None:
        """Fail if the reward has crashed on everything for several rollouts, or for all that this launch had left."""
        self._crashed_rollouts = (
            self._crashed_rollouts + 1 if np.all(table(groups, "outcomes") == Outcome.CRASHED) else 0
        )
        steps = self.config.num_train_steps - self._ingredients.first_step
        if self._crashed_rollouts >= min(_CRASHED_ROLLOUTS, steps):
            raise NoBatchError(
                f"The reward {title(self.config.algorithm)!r} crashed on every response of the last "
                f"{self._crashed_rollouts} step(s), as for {crash}. Mend it, and pass --resume."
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


def _as_before(plan: Plan, ingredients: LanguageIngredients) -> Plan:
    """The plan to use. A resumed run keeps its earlier plan if that still fits, as another would round differently."""
    if "plan" not in ingredients.earlier or ingredients.config.algorithm.micro_batch_tokens:
        return plan
    before = Plan(**ingredients.earlier["plan"])
    fits = (
        before.cache_tokens <= 1.02 * plan.cache_tokens and before.micro_batch_tokens <= 1.02 * plan.micro_batch_tokens
    )
    return before if fits and before.recompute == plan.recompute else plan
