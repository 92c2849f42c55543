"""Two layers of the action expert, for the tests of each backend's kernels."""

import attrs
import numpy as np

from tests.helpers import outline, tiny
from trainers.core.batch import BatchShape, map_arrays
from trainers.core.guidance import Guidance
from trainers.models.pi0.architecture import FUSED_EXPERT
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.model import Model


def with_expert(entry, **sizes):
    expert = attrs.evolve(FUSED_EXPERT, depth=2, **sizes)
    return attrs.evolve(
        outline(tiny(entry)).architecture, expert=expert, language=attrs.evolve(expert, width=32, mlp_dim=32)
    )


def actions_of(network, architecture, horizon, method):
    """For prompts of which one leaves a whole range of keys empty."""
    rng = np.random.default_rng(0)
    noise, given = rng.standard_normal((2, 2, horizon, architecture.action_dim))
    batch = {
        "image": {},
        "tokenized_prompt": rng.integers(0, architecture.vocab_size, (2, 72)),
        "tokenized_prompt_mask": (np.arange(72) < [[70], [3]]),
        "state": given[:, 0],
    }
    batch["guide"] = {"actions": given, "delay": np.array([2, 0]), "remaining": np.array([horizon, 3])}
    model, shape = Model(network, architecture, horizon), BatchShape((), 72, horizon)
    guidance = {"guided": Guidance(), "nudged": Guidance(jacobian=False)}.get(method)
    if method == "draws":  # of one sample
        first = map_arrays(lambda array: array[:1], batch | {"actions": given})
        return network.call("loss", flow_batch(first, noise[None], np.array([[0.2, 0.9]]), shape, architecture))
    return model.sample_actions(batch, noise=noise, num_steps=1, shape=shape, guidance=guidance)
