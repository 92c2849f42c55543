"""Time the optimizer step of an entry at full size, with random weights and batches in host memory.

    python benchmarks/step.py --backend jax
    python benchmarks/step.py --backend torch --batch-size 256

Any override of `train` is accepted. docs/performance.md has the method and the figures.
"""

import argparse
import json
import statistics
import time

import numpy as np

import registry
from robots import SLOTS
from trainers import backend as backends
from trainers import memory
from trainers.leaves import fresh_weights
from trainers.pi0.inputs import BatchShape, flow_batch, split
from trainers.update import update


def random_batch(config: registry.TrainConfig, vocab_size: int, rng: np.random.Generator) -> dict:
    """A batch as openpi feeds it: three cameras, those that the entry lacks masked, and 16 to 24 real tokens."""
    model, size = config.model, config.batch_size
    picture = (size, model.image_size, model.image_size, 3)
    return {
        "image": {slot: rng.integers(0, 256, picture, np.uint8) for slot in SLOTS},
        "image_mask": {slot: np.full(size, slot in config.data.cameras.by_slot()) for slot in SLOTS},
        "tokenized_prompt": rng.integers(0, vocab_size, (size, model.max_token_len)),
        "tokenized_prompt_mask": np.arange(model.max_token_len) < np.linspace(24, 16, size).round()[:, None],
        "state": rng.standard_normal((size, model.action_dim)),
        "actions": rng.standard_normal((size, model.action_horizon, model.action_dim)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--entry", default="pi05_libero")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--warmup", type=int, default=3, help="untimed steps")
    parser.add_argument("--steps", type=int, default=12, help="timed steps")
    options, overrides = parser.parse_known_args()
    config = registry.get(options.entry)
    config = registry.override(registry.tiny(config) if options.tiny else config, ["--batch-size=32", *overrides])

    rng, backend = np.random.default_rng(0), backends.load(config.backend)
    architecture = backends.Blueprint.from_config(config).architecture
    batches = [random_batch(config, architecture.vocab_size, rng) for _ in range(2)]
    shape = BatchShape.covering(batches[0], config.model.action_horizon)
    fit = memory.fit(config, shape, backend.device())
    blueprint = backends.Blueprint.from_config(config, recompute=fit.recompute)
    trained = [leaf for leaf in blueprint.leaves if leaf.trained]
    steps = []
    for batch in batches:
        noise, times = rng.standard_normal(batch["actions"].shape), rng.uniform(size=config.batch_size)
        steps.append(split(flow_batch(batch, noise, times, shape, architecture), fit.micro_batch_size))

    start = time.perf_counter()
    weights = fresh_weights(config.seed, noise_for_zeros=True)
    learner = backend.learner(blueprint, config.optimizer, config.ema_decay, {"params": weights}, 0)
    build_seconds = time.perf_counter() - start

    seconds, results = [], []
    for step in range(options.warmup + options.steps):
        start = time.perf_counter()
        rate = config.lr_schedule.learning_rate(step)
        results.append(update(learner, steps[step % 2], trained, rate, config.optimizer.clip_gradient_norm))
        peak = learner.peak_memory_bytes()  # waits for the device
        seconds.append(time.perf_counter() - start)

    timed = seconds[options.warmup :]
    report = {
        "entry": config.name,
        "backend": config.backend,
        "device": backend.device().name,
        "batch_size": config.batch_size,
        "micro_batch_size": fit.micro_batch_size,
        "recompute": fit.recompute,
        "samples_per_second": round(config.batch_size / statistics.median(timed), 1),
        "step_seconds": {
            name: round(f(timed), 4) for name, f in (("min", min), ("median", statistics.median), ("max", max))
        },
        "build_seconds": round(build_seconds, 1),
        "first_step_seconds": round(seconds[0], 1),
        "peak_gib": peak and round(peak / 2**30, 1),
        "estimated_gib": round(fit.estimated_bytes / 2**30, 1),
        "first_update": {"loss": results[0].loss, "grad_norm": results[0].grad_norm},
        "last_update": {"loss": results[-1].loss, "grad_norm": results[-1].grad_norm},
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
