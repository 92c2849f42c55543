"""Time the optimizer step of an entry at full size, with random weights and batches in host memory.

    python benchmarks/step.py --backend jax
    python benchmarks/step.py --backend torch --batch-sizes 32 256

Any override of `train` is accepted. docs/performance.md has the method and the figures.
"""

import argparse
import functools
import json
import os
import time

import attrs
import numpy as np
import workload

import registry
from trainers.backends import interface as backends
from trainers.backends.update import update
from trainers.core.batch import BatchShape, split
from trainers.models import memory
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import FlowBatch, flow_batch


def random_flow_batch(config: registry.TrainConfig, rng: np.random.Generator) -> tuple[FlowBatch, BatchShape]:
    architecture = Architecture.from_config(config.model)
    batch = workload.random_batch(config, architecture.vocab_size, rng)
    shape = BatchShape.covering(batch, config.model.action_horizon)
    noise, times = rng.standard_normal(batch["actions"].shape), rng.uniform(size=config.batch_size)
    return flow_batch(batch, noise, times, shape, architecture), shape


class Training:
    def __init__(self, config: registry.TrainConfig, card_bytes: int | None = None) -> None:
        self.config, self.rng, backend = config, np.random.default_rng(0), backends.load(config.backend)
        self.device = backend.device()
        if card_bytes:
            self.device = limited(self.device, config.backend, card_bytes)
        self.fit = memory.fit(config, random_flow_batch(config, self.rng)[1], self.device)
        blueprint = backends.Blueprint.from_config(config, recompute=self.fit.recompute)
        state = {"params": workload.random_weights}
        self.learner = backend.learner(blueprint, config.optimizer, config.ema_decay, state, 0)
        self.updates = []

    def batches(self, batch_size: int) -> list[list[FlowBatch]]:
        config = attrs.evolve(self.config, batch_size=batch_size)
        return [split(random_flow_batch(config, self.rng)[0], self.fit.micro_batch_size) for _ in range(2)]

    def step(self, batches: list[list[FlowBatch]], index: int, *, wait: bool = True) -> None:
        """Unless it waits, it returns while the optimizer runs, and the host prepares the next step as in `train`."""
        rate, clip = self.config.lr_schedule.learning_rate(index), self.config.optimizer.clip_gradient_norm
        self.updates.append(update(self.learner, batches[index % 2], rate, clip))
        if wait:
            self.learner.peak_memory_bytes()


def limited(device: backends.Device, backend: str, card_bytes: int) -> backends.Device:
    """A smaller card. JAX's allocator has been told through the environment."""
    if backend == "torch" and device.is_accelerator:
        import torch

        torch.cuda.set_per_process_memory_fraction(card_bytes / torch.cuda.mem_get_info()[1])
    return attrs.evolve(device, memory_bytes=min(card_bytes, device.memory_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--entry", default="pi05_libero")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32], help="multiples of the first")
    parser.add_argument("--card-gb", type=float, help="let the allocator take no more than this, of an 80 GB H100")
    parser.add_argument("--samples", type=int, default=384, help="that are timed, in at least 3 steps")
    options, overrides = parser.parse_known_args()
    config = registry.get(options.entry)
    config = registry.tiny(config) if options.tiny else config
    config = registry.override(config, [f"--batch-size={options.batch_sizes[0]}", *overrides])
    if options.card_gb:
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(options.card_gb / 85.1)

    start = time.perf_counter()
    training = Training(config, options.card_gb and int(options.card_gb * 1e9))
    report = {
        "entry": config.name,
        "backend": config.backend,
        "device": training.device.name,
        **attrs.asdict(training.fit),
        "build_seconds": time.perf_counter() - start,
        "batches": {},
    }
    for size in options.batch_sizes:
        step, warmup = functools.partial(training.step, training.batches(size)), 1 if training.updates else 3
        seconds = workload.timed(step, max(3, options.samples // size), warmup)
        report["batches"][size] = {"samples_per_second": size / seconds["median"], "seconds": seconds}
        if size == config.batch_size:
            report["back_to_back"] = size / workload.timed(functools.partial(step, wait=False), 7, 1)["median"]
    assert all(result.is_finite for result in training.updates)
    losses = [result.loss for result in training.updates]
    print(json.dumps(report | {"peak_bytes": training.learner.peak_memory_bytes(), "losses": losses}))


if __name__ == "__main__":
    main()
