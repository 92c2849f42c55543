"""Samples groups of responses in the trainer's own process."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from trainers.backends.on_torch.device import precision_for
from trainers.backends.on_torch.learner import TorchLearner
from trainers.models.causal_lm.on_torch.decoder import Decoder
from trainers.models.causal_lm.on_torch.engine import TorchEngine
from trainers.models.causal_lm.pages import PAGE
from trainers.models.causal_lm.rollout import Rollout
from trainers.models.generation import Completion, Sampling


class TorchSampler:
    """Samples with a learner's present weights, in the memory that its gradients have between two steps."""

    def __init__(self, learner: TorchLearner) -> None:
        self._learner, self._blueprint = learner, learner.blueprint
        learner.free_gradients()

    def sample(
        self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
    ) -> list[list[Completion]] | None:
        self._learner.free_gradients()
        blueprint, size, rollout = self._blueprint, self._blueprint.architecture.size, Rollout(prompts, keys, settings)
        cached = 2 * size.depth * rollout.page_count * PAGE * size.kv_heads * size.head_dim
        values = sum(leaf.size for leaf in blueprint.leaves) + cached
        # Torch keeps freed memory in the sizes that it had, which suit the other phase badly. Returning it is slow.
        is_tight = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 2 * values + 2**33
        if is_tight:
            torch.cuda.empty_cache()
        with torch.no_grad(), precision_for(blueprint):
            # Even without prompts, as the team gathers the weights together.
            decoder = Decoder(blueprint, functools.partial(self._learner.whole, "params"))
            groups = rollout.run(TorchEngine(decoder, blueprint, settings, rollout), go_on)
        del decoder
        if is_tight:
            torch.cuda.empty_cache()
        return groups

    def close(self) -> None:
        pass
