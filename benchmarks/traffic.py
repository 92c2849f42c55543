"""Count the bytes that each of two Torch ranks sends in a step of a tiny `libero_sft` in bfloat16.

    python benchmarks/traffic.py --micro-batches 1 4

The count is that of a ring: half of what is gathered or scattered, and all of what is reduced. It needs no GPU.
"""

import argparse
import contextlib
import functools
import os
import tempfile

import attrs
import numpy as np
import torch
import workload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import registry
from trainers.backends import interface as backends
from trainers.core.sharding import Meeting, Mesh, Team
from trainers.system.workers import Workers


class Sent(TorchDispatchMode):
    """Adds up the collectives that run within it."""

    bytes = 0.0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            largest = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            self.bytes += largest if "allreduce" in operation.name() else largest / 2
        return operation(*args, **(kwargs or {}))


def count(meeting: Meeting, micro_batches: list[int], rank: int) -> dict[tuple[str, int], float]:
    """Bytes for each parameter, by way of gathering and number of micro-batches."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    backend, found = backends.load("torch"), {}
    backend.join(meeting, Team(rank=rank, size=2))
    config = registry.override(registry.tiny(registry.get("libero_sft")), ["--model.dtype=bfloat16", "--batch-size=2"])
    spec, (batch,) = workload.random_batches(config, 1, np.random.default_rng(0))
    objective = backends.Objective(config.algorithm.code_on("torch"), config.algorithm)
    for way in ("layer", "step"):
        options = backends.RunOptions(backend="torch", mesh=Mesh(1, 2), mirrored=way == "step")
        blueprint = attrs.evolve(spec.blueprint(options), compile_mode=None)
        learner = backend.learner(blueprint, config.optimizer, None, {"params": workload.random_weights}, 0)
        for passes in micro_batches:
            with Sent() as sent:
                for _ in range(passes):
                    learner.accumulate(objective, spec.collate(batch), 1 / passes)
                learner.descend(1e-4, 1)
            found[way, passes] = sent.bytes / sum(leaf.size for leaf in blueprint.trained)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 4])
    counts = parser.parse_args().micro_batches
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(count, Meeting("127.0.0.1", 0, f"{folder}/meeting"), counts)
        with contextlib.closing(Workers(work, 2)) as ranks:
            found, _ = (call.result() for call in [ranks.submit(0), ranks.submit(1)])
    print("| Micro-batches | `layer`, bytes a parameter | `step` | Share |\n| --- | --- | --- | --- |")
    for passes in counts:
        layer, step = found["layer", passes], found["step", passes]
        print(f"| {passes} | {layer:.2f} | {step:.2f} | {step / layer:.0%} |")


if __name__ == "__main__":
    main()
