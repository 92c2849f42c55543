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
from trainers.backends.placement import Placement
from trainers.backends.update import update
from trainers.core.batch import split
from trainers.core.sharding import Meeting, Team
from trainers.launch.checks import misfits
from trainers.launch.cluster.node import LOOPBACK, free_port
from trainers.models import memory
from trainers.models.pi0.inputs import FlowBatch


class Training:
    def __init__(self, config: registry.TrainConfig, card_bytes: int | None = None) -> None:
        self.config, self.rng, team = config, np.random.default_rng(0), None
        if config.cluster.workers == 1:  # the path of a Ray worker, without Ray
            meeting = Meeting(LOOPBACK, free_port(LOOPBACK), None)
            backends.load(config.backend).join(meeting, team := Team())
        self.placement = Placement.of(config, misfits, team)
        self.device = self.placement.device
        if card_bytes:
            self.device = limited(self.device, config.backend, card_bytes)
        model, _ = workload.random_batches(config, 1, self.rng)
        self.fit = memory.fit(model, self.device, uneven=True)
        options = self.placement.options(config, recompute=self.fit.recompute, mirrored=self.fit.mirrored)
        blueprint = model.blueprint(options)
        state = {"params": workload.random_weights}
        self.learner = self.placement.backend.learner(blueprint, config.optimizer, config.ema_decay, state, 0)
        self.objective = backends.Objective(config.algorithm.code_on(config.backend), config.algorithm, replayable=True)
        self.updates = []

    def batches(self, batch_size: int) -> list[list[FlowBatch]]:
        model, batches = workload.random_batches(attrs.evolve(self.config, batch_size=batch_size), 2, self.rng)
        return [split(model.collate(batch), self.fit.sizes(batch_size)) for batch in batches]

    def step(self, batches: list[list[FlowBatch]], index: int, *, wait: bool = True) -> None:
        """Unless it waits, it returns while the optimizer runs, and the host prepares the next step as in `train`."""
        rate, clip = self.config.lr_schedule.learning_rate(index), self.config.optimizer.clip_gradient_norm
        parts = batches[index % 2]
        rows = [len(part.velocity) for part in parts]
        how = {"weight": [own / sum(rows) for own in rows], "learning_rate": rate, "max_norm": clip}
        self.updates.append(update(self.learner, self.objective, parts, self.placement, **how))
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
    assert all(result.was_applied for result in training.updates)
    losses = [result.loss for result in training.updates]
    print(json.dumps(report | {"peak_bytes": training.learner.peak_memory_bytes(), "losses": losses}))


if __name__ == "__main__":
    main()
