"""Samples groups of responses to prompts, and scores them."""

import json
import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from trainers.algorithms.grpo.ingredients import LanguageIngredients, PromptSet
from trainers.algorithms.rl.rewards import is_own
from trainers.algorithms.rl.scoring import Score, Scorer
from trainers.backends.placement import Placement
from trainers.core.batch import Metrics
from trainers.errors import StepAbandoned
from trainers.models.generation import MOST_SLOTS, Completion, Plan, Sampler, Sampling
from trainers.system import signals, watchdog

log = logging.getLogger(__name__)


class Group(NamedTuple):
    """The scored responses to one prompt. The whole team has the arrays [responses], and their `owner` the rest.

    Attributes:
        owner: The rank of the process that has sampled them.
        scores: The scores with the reward's other numbers.
    """

    prompt: np.ndarray
    name: str
    owner: int
    rewards: np.ndarray
    outcomes: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    completions: Sequence[Completion]
    scores: Sequence[Score]


class Answers(NamedTuple):
    """Groups, with a few responses to show. `crash` says where and why the reward first crashed in this process."""

    groups: list[Group]
    shown: list[dict[str, Any]]
    sampling_seconds: float
    crash: str


def table(groups: Sequence[Group], field: str) -> np.ndarray:
    """One field of all groups, as an array."""
    return np.array([getattr(group, field) for group in groups])


@attrs.frozen(kw_only=True)
class Answerer:
    """Answers prompts with a sampler. All processes of a team call it together."""

    ingredients: LanguageIngredients
    placement: Placement
    plan: Plan
    sampler: Sampler
    scorer: Scorer

    def answer(
        self,
        prompts: PromptSet,
        own: Sequence[int],
        rng: np.random.Generator,
        group: int,
        temperature: float,
        *,
        may_stop: bool = False,
    ) -> Answers:
        """Sample and score a group for each of the `own` prompts, and exchange the results with the team."""
        algorithm, tokenizer, start = (
            self.ingredients.config.algorithm,
            self.ingredients.model.tokenizer,
            time.perf_counter(),
        )
        assert tokenizer is not None
        keys = rng.integers(0, 2**32, (len(prompts.tokens), group))
        settings = Sampling(
            temperature=temperature,
            top_k=algorithm.top_k,
            top_p=algorithm.top_p,
            max_tokens=algorithm.max_response_tokens,
            min_tokens=algorithm.min_response_tokens,
            end_ids=tokenizer.end_ids,
            slots=max(group, algorithm.responses_at_once or MOST_SLOTS),
            cache_tokens=self.plan.cache_tokens,
        )

        def go_on() -> bool:
            watchdog.progress()
            return not (may_stop and signals.stopping.is_set())

        with watchdog.phase("sampling"):
            sampled = self.sampler.sample([prompts.tokens[place] for place in own], keys[list(own)], settings, go_on)
            if self.placement.total(np.array([sampled is None], float))[0] or sampled is None:
                raise StepAbandoned
        seconds = time.perf_counter() - start

        flat = [completion for completions in sampled for completion in completions]
        examples = [prompts.examples[place] for place in own for _ in range(group)]
        texts = tokenizer.decode([completion.tokens.tolist() for completion in flat])
        with watchdog.phase("scoring the responses"):
            scores = self.scorer.score(texts, examples)
        if causes := [
            f"{example.place}: {score.cause}" for example, score in zip(examples, scores, strict=True) if score.cause
        ]:
            log.warning("The reward crashed on %d response(s), first for %s.", len(causes), causes[0])

        numbers = np.zeros((*keys.shape, 5))
        numbers[list(own)] = np.reshape(
            [
                (
                    self.placement.team.rank,
                    score.reward,
                    score.outcome,
                    len(tokens),
                    tokens[-1] not in tokenizer.end_ids,
                )
                for score, (tokens, _) in zip(scores, flat, strict=True)
            ],
            (len(own), group, 5),
        )
        kept = {place: (sampled[index], scores[index * group :][:group]) for index, place in enumerate(own)}
        groups = [
            Group(
                tokens,
                example.place,
                int(owner[0]),
                rewards,
                outcomes,
                lengths.astype(int),
                cut,
                *kept.get(place, ((), ())),
            )
            for place, (tokens, example, (owner, rewards, outcomes, lengths, cut)) in enumerate(
                zip(prompts.tokens, prompts.examples, self.placement.total(numbers).swapaxes(1, 2), strict=True)
            )
        ]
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
        return Answers(groups, shown, seconds, next(iter(causes), ""))

    def parts(self, groups: Sequence[Group]) -> Metrics:
        """The team's means of the reward's other numbers, by name."""
        scores = [score for group in groups for score in group.scores]
        return mean_parts(scores, self.placement) if is_own(self.ingredients.config.algorithm) else {}


def mean_parts(scores: Sequence[Score], placement: Placement) -> Metrics:
    """The mean of each part of the reward, over those of the team's responses that have it."""
    own: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            own.setdefault(name, []).append(value)
    if not (
        names := sorted({name for text in placement.gather_text(json.dumps(list(own))) for name in json.loads(text)})
    ):
        return {}
    totals = placement.total(np.array([(sum(own.get(name, ())), len(own.get(name, ()))) for name in names], float))
    return {name: float(total / count) for name, (total, count) in zip(names, totals, strict=True)}
