"""A tiny language model with its sampler and its reference."""

from pathlib import Path

import attrs
import numpy as np

import registry
from trainers.algorithms.grpo.on_torch import objective
from trainers.backends import interface as backends
from trainers.models.causal_lm import weights
from trainers.models.causal_lm.family import CausalSpec
from trainers.models.generation import Sampling

PROMPTS = [np.random.default_rng(length).integers(2, 260, length) for length in (1, 9, 4, 17, 9, 30)]
ENDS = list(range(1, 260, 12))  # so many that responses end at all sorts of lengths


class Ours:
    """The model in the folder `model` as GRPO holds it, at a temperature of 0.7."""

    def __init__(self, *, recompute=False, dtype="float32", **settings):
        config = attrs.evolve(registry.get("qwen_grpo"), model=registry.CausalLM(dtype=dtype, **settings))
        start = weights.find(Path("model"), registry.WeightLoader(), config.model, seed=0)
        spec = CausalSpec(config=config, start=start, architecture=start.architecture, max_length=400)
        blueprint = spec.blueprint(backends.RunOptions(backend="torch", recompute=recompute))
        self.learner = backends.load("torch").learner(blueprint, registry.AdamW(), None, {"params": start.source()}, 0)
        self.leaves, self.sampler, self.reference = (
            spec.leaves,
            spec.sampler(self.learner, None),
            spec.reference(blueprint),
        )

    def sample(self, keys, slots, temperature=0.7, prompts=PROMPTS, **more):
        settings = Sampling(temperature=temperature, slots=slots, **{"max_tokens": 20, "end_ids": ENDS} | more)
        return self.sampler.sample(prompts, np.asarray(keys), settings, lambda: True)

    def log_probs(self, batch):
        return self.learner.served.call("log_probs", batch, temperature=0.7)

    def accumulate(self, batch, targets):
        self.learner.accumulate(backends.Objective(objective, registry.GRPO(temperature=0.7)), (batch, targets), 1)
