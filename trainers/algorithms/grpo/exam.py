"""Has a trained language model answer a file of prompts, for `trainbook eval`."""

import contextlib
from typing import Any

import attrs
import numpy as np

import registry
from robots.errors import UserError
from robots.randomness import generator
from trainers.algorithms.grpo.answers import Answerer, table
from trainers.algorithms.interface import algorithm_of
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.backends.placement import Placement
from trainers.core.search import Search


def right_answers(config: Any, samples: int, seed: int) -> np.ndarray:
    """Whether each sampled answer of the config's starting weights is right, as [validation prompts, samples]."""
    values = {"algorithm.val_prompts": 10**9, "algorithm.kl_coef": 0, "data.overlong_prompts": "error"}
    config, search = registry.with_values(config, values | {"cluster.workers": None}), Search(fetch=True)
    found: Any = algorithm_of(config).prepare(search, config, None)
    search.findings.raise_if_any()
    if found.are_graded:
        raise UserError("The reward only grades, so no answer counts as right. Have it return a dict with 'acc'.")
    model, settings, prompts = attrs.evolve(found.model, is_served=True), config.algorithm, found.validation
    placement = Placement.of(config, lambda *_: iter(()))
    plan, state = model.plan(placement.device, None, settings), found.starting_state()
    learner = placement.backend.learner(
        model.blueprint(placement.options(config, recompute=False)), config.optimizer, None, state, 0
    )
    with (
        contextlib.closing(model.sampler(learner, placement)) as sampler,
        contextlib.closing(Scorer(found.reward, settings, config.num_workers)) as scorer,
    ):
        answerer = Answerer(ingredients=found, placement=placement, plan=plan, sampler=sampler, scorer=scorer)
        answers = answerer.answer(
            prompts, range(len(prompts.tokens)), generator(seed, "exam"), samples, settings.temperature
        )
    outcomes = table(answers.groups, "outcomes")
    if np.all(outcomes == Outcome.CRASHED):
        raise UserError(f"The reward crashed on every answer, as for {answers.crash}. Mend it.")
    return outcomes == Outcome.RIGHT
