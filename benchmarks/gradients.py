"""Compare the gradient of the tuned bfloat16 step with that of plain float32, on this machine's device.

    python benchmarks/gradients.py --backend torch

The model has pi0.5's full widths, so that the same kernels run, and three layers, so that two learners fit. One sample
has a masked camera and the prompts differ in length, which exercises the fused kernels' masks.
"""

import argparse
import json

import attrs
import numpy as np
from step import random_batch

import registry
from trainers import backend as backends
from trainers.leaves import assemble, fresh_weights
from trainers.pi0.inputs import BatchShape, flow_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="jax")
    backend = backends.load(parser.parse_args().backend)

    config = attrs.evolve(registry.get("pi05_libero"), batch_size=4)
    tuned = backends.Blueprint.from_config(config, recompute=True)
    shallow = {
        part: attrs.evolve(getattr(tuned.architecture, part), depth=3) for part in ("vision", "language", "expert")
    }
    tuned = attrs.evolve(tuned, architecture=attrs.evolve(tuned.architecture, vocab_size=1024, **shallow))
    plain = attrs.evolve(tuned, dtype="float32", recompute=False, compile_mode=None)

    rng = np.random.default_rng(0)
    raw = random_batch(config, 1024, rng)
    raw["image_mask"]["left_wrist_0_rgb"][1] = False
    shape = BatchShape.covering(raw, config.model.action_horizon)
    batch = flow_batch(raw, rng.standard_normal(raw["actions"].shape), rng.uniform(size=4), shape, tuned.architecture)

    losses, gradients = [], []
    for blueprint in (plain, tuned):
        state = {"params": fresh_weights(0, noise_for_zeros=True)}
        learner = backend.learner(blueprint, config.optimizer, None, state, 0)
        losses.append(float(np.mean(learner.accumulate(batch, 1.0).tolist())))
        slices = {
            leaf: [learner.fetch("gradient", leaf, layer)() for layer in leaf.layers] for leaf in blueprint.leaves
        }
        gradients.append({leaf.name: assemble(leaf, pieces) for leaf, pieces in slices.items()})

    errors = {
        name: float(np.linalg.norm(gradients[1][name] - exact) / np.linalg.norm(exact))
        for name, exact in gradients[0].items()
        if exact.any() and not name.endswith("key/bias")  # whose true gradient is 0
    }
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    print(
        json.dumps(
            {"losses": losses, "median_error": np.median(list(errors.values())), "worst": [worst, errors[worst]]}
        )
    )


if __name__ == "__main__":
    main()
