"""GRPO on a language model: a step samples a group of responses to each prompt, scores them, and updates."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from robots.randomness import generator
from trainers.algorithms.grpo.preflight import LanguageIngredients, PromptSet
from trainers.algorithms.grpo.sizes import describe_sizes
from trainers.algorithms.grpo.updates import Rollout, Updater
from trainers.algorithms.rl.advantages import group_advantages, is_flat, whitened
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.backends.interface import Group
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import MODEL_FILES
from trainers.checkpoint.state import Attachments, saved_state, write_arrays
from trainers.checkpoint.store import Written
from trainers.core.leaves import Source, count
from trainers.data.order import Order
from trainers.errors import StepAbandoned
from trainers.models.causal_lm import backend as backends
from trainers.models.causal_lm import memory
from trainers.models.causal_lm.backend import Completion, LanguageBlueprint, Sampling
from trainers.models.memory import report_peak
from trainers.runs.run import Run
from trainers.runs.tally import Metrics
from trainers.system import signals, watchdog

log = logging.getLogger(__name__)


class _Answers(NamedTuple):
    """Arrays [prompts, group] that the whole team has, and this process's own completions by prompt."""

    rewards: np.ndarray
    outcomes: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    completions: dict[int, list[Completion]]
    shown: list[dict[str, Any]]
    sampling_seconds: float


class GRPOTraining:
    def __init__(self, ingredients: LanguageIngredients, placement: Placement) -> None:
        config, algorithm = ingredients.config, ingredients.config.algorithm
        self._config, self._ingredients, self._team = config, ingredients, placement.team
        self._total = placement.total
        self._backend, self.devices = backends.load(), [placement.device]

        longest = max(map(len, (*ingredients.training.tokens, *ingredients.validation.tokens)))
        blueprint = LanguageBlueprint(
            architecture=ingredients.architecture,
            model=config.model,
            max_length=longest + algorithm.max_response_tokens,
            deterministic=config.deterministic,
            mesh=placement.mesh,
        )
        self._plan = self._as_before(memory.plan(blueprint, algorithm, placement.device))
        self._leaves = blueprint.leaves
        self._order = Order([np.arange(len(ingredients.training.examples))], np.ones(1), config.seed)
        self._samples: list[dict[str, Any]] = []
        self.attachments = self._attachments()
        self._describe(placement)

        pretrained = ingredients.pretrained
        with watchdog.phase("loading the weights"):
            self.learner = self._backend.learner(
                attrs.evolve(blueprint, recompute=self._plan.recompute),
                config.optimizer,
                algorithm,
                self._starting_state(),
                ingredients.first_step * algorithm.updates_per_step,
                pretrained.source if pretrained and algorithm.kl_coef else None,
            )
        log.debug("Holding %d bytes of weights.", self.learner.weight_bytes())
        self._scorer = Scorer(ingredients.reward, algorithm, config.num_workers)
        self._updater = Updater(
            learner=self.learner,
            trained=[leaf for leaf in self._leaves if leaf.trained],
            config=config,
            team=self._team,
            micro_batch_tokens=self._plan.micro_batch_tokens,
            total=self._total,
        )

    def step(self, step: int) -> Metrics:
        algorithm, start = self._config.algorithm, time.perf_counter()
        rows = [
            self._order.row(step * algorithm.prompts_per_step + place) for place in range(algorithm.prompts_per_step)
        ]
        training = self._ingredients.training
        prompts = PromptSet([training.examples[row] for row in rows], [training.tokens[row] for row in rows])
        own = [place for share in self._updater.own_prompts() for place in share]
        rng = generator(self._config.seed, "responses", step)
        answers = self._answer(prompts, own, rng, algorithm.responses_per_prompt, algorithm.temperature, may_stop=True)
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
        return {
            "reward": float(answers.rewards.mean()),
            "accuracy": float(np.mean(answers.outcomes == Outcome.RIGHT)),
            **{f"{kind.name.lower()}_responses": int(np.sum(answers.outcomes == kind)) for kind in list(Outcome)[1:]},
            "response_tokens": float(answers.lengths.mean()),
            "truncated_share": float(answers.truncated.mean()),
            "flat_group_share": float(is_flat(rewards).mean()),
            **self._updater.run(rollout, self._config.lr_schedule.learning_rate(step)),
            "sampling_seconds": answers.sampling_seconds,
            "scoring_seconds": scored - start - answers.sampling_seconds,
        }

    def inspect(self, step: int) -> Metrics:
        return {
            "learning_rate": self._config.lr_schedule.learning_rate(step - 1),
            "param_norm": self.learner.norm("params", [leaf for leaf in self._leaves if len(leaf.shape) > 1]),
        }

    def evaluate(self) -> Metrics:
        prompts, algorithm = self._ingredients.validation, self._config.algorithm
        if not prompts.examples:
            return {}
        own, rng = self._team.share(len(prompts.examples)), generator(self._config.seed, "validation responses")
        greedy = self._answer(prompts, own, rng, 1, temperature=0)
        self._samples += [{"split": "validation", **sample} for sample in greedy.shown]
        metrics = {"val_reward": greedy.rewards.mean(), "val_accuracy": np.mean(greedy.outcomes == Outcome.RIGHT)}
        if algorithm.val_responses_per_prompt:
            sampled = self._answer(prompts, own, rng, algorithm.val_responses_per_prompt, algorithm.temperature)
            metrics["val_sampled_accuracy"] = np.mean(sampled.outcomes == Outcome.RIGHT)
        return {name: float(value) for name, value in metrics.items()}

    def take_samples(self) -> list[dict[str, Any]]:
        samples, self._samples = self._samples, []
        return samples

    def save(self, folder: Path) -> Future[list[Written]]:
        return write_arrays(folder, self.learner, self._leaves, self._config, self._team)

    def finish(self, run: Run) -> None:
        report_peak(self.learner)

    def close(self) -> None:
        self._scorer.close()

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
        algorithm, tokenizer, start = self._config.algorithm, self._ingredients.tokenizer, time.perf_counter()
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
            groups = self.learner.sampler.sample(
                [prompts.tokens[place] for place in own], keys[list(own)], settings, go_on
            )
            if self._total(np.array([groups is None], float))[0] or groups is None:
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
                "answer": examples[index].answers[0],
                "outcome": scores[index].outcome.name.lower(),
                "reward": scores[index].reward,
            }
            for index in range(0, len(flat), group)[: algorithm.logged_responses]
        ]
        rewards, outcomes, lengths, truncated = np.moveaxis(self._total(table), -1, 0)
        return _Answers(
            rewards, outcomes, lengths.astype(int), truncated, dict(zip(own, groups, strict=True)), shown, seconds
        )

    def _as_before(self, plan: memory.Plan) -> memory.Plan:
        """A resumed run keeps its sizes if they still fit: others would round in another way."""
        resumed = self._ingredients.resumed
        if not (resumed and resumed.manifest) or self._config.algorithm.micro_batch_tokens:
            return plan
        before = memory.Plan(**resumed.manifest["plan"])
        fits = (
            before.cache_tokens <= 1.02 * plan.cache_tokens
            and before.micro_batch_tokens <= 1.02 * plan.micro_batch_tokens
        )
        return before if fits and before.recompute == plan.recompute else plan

    def _starting_state(self) -> Mapping[Group, Source]:
        resumed, pretrained = self._ingredients.resumed, self._ingredients.pretrained
        if resumed:
            log.info("Resuming from %s.", resumed.folder)
            return saved_state(resumed, self._leaves, with_ema=False)
        assert pretrained is not None
        log.info("Weights: %s.", pretrained.describe())
        return {"params": pretrained.source}

    def _attachments(self) -> Attachments:
        found = self._ingredients
        files = {**found.tokenizer.files, "config.json": found.architecture.config_json.encode()}
        facts = {
            "data_fingerprint": found.fingerprint,
            "reference_sha256": found.reference_digest,
            "plan": attrs.asdict(self._plan),
        }
        return Attachments(files={f"{MODEL_FILES}/{name}": content for name, content in files.items()}, facts=facts)

    def _describe(self, placement: Placement) -> None:
        config, found = self._config, self._ingredients
        log.info(
            "Data: %d prompts to train on, %d for validation.", len(found.training.tokens), len(found.validation.tokens)
        )
        log.info("A step: %s.", describe_sizes(config.algorithm))
        log.info(
            "%s on %s in %s; at most %d tokens a micro-batch; activations %s. Training %s.",
            found.architecture.family,
            placement.describe(),
            config.model.dtype,
            self._plan.micro_batch_tokens,
            "recomputed" if self._plan.recompute else "kept",
            count([leaf for leaf in self._leaves if leaf.trained]),
        )
        if config.algorithm.reward_noise:
            log.info("Seeded noise of deviation %g is added to the rewards.", config.algorithm.reward_noise)
