"""Hold the fast path's gradient against float32, leaf by leaf, beside that of plain bfloat16.

    python benchmarks/gradients.py

The model is `pi05_libero` at full size, with noise in place of zeros. "Plain" is Torch's own autograd on float32
parameters, uncompiled. The fast path is each backend's learner as `train` sets it up, over two micro-batches. One
sample has a masked camera and the prompts differ in length, which exercises the fused kernels' masks.
"""

import argparse
import gc
import json
import os
import sys
from collections.abc import Callable

import attrs
import numpy as np
import torch
import workload

import registry
from trainers.backends import interface as backends
from trainers.backends.on_torch.device import copy_to_host, precision_for, to_device
from trainers.backends.on_torch.network import build_model, load_tensors
from trainers.core.batch import BatchShape, split
from trainers.core.leaves import Leaf, Source, fresh_weights
from trainers.models import memory
from trainers.models.pi0.inputs import FlowBatch, flow_batch
from trainers.system.threads import map_ahead

Gradient = Callable[[Leaf, int | None], np.ndarray]
SAMPLES, MOST_RATIO = 16, 2


def plain_gradient(config: registry.TrainConfig, dtype: str, weights: Source, batch: FlowBatch) -> Gradient:
    blueprint = attrs.evolve(backends.Blueprint.from_config(config), dtype=dtype, compile_mode=None)
    tensors = load_tensors(blueprint, blueprint.leaves, weights)
    parameters = {key: torch.nn.Parameter(tensor) for key, tensor in tensors.items()}
    model = build_model(parameters, blueprint)
    for rows in split(batch, 4):
        with precision_for(blueprint):
            (model.loss(to_device(rows)).mean() * 4 / SAMPLES).backward()

    def gradient(leaf: Leaf, layer: int | None) -> np.ndarray:
        parameter = parameters[leaf.name, layer]
        return np.zeros(leaf.slice_shape, np.float32) if parameter.grad is None else copy_to_host(parameter.grad)

    return gradient


def fast_gradient(config: registry.TrainConfig, shape: BatchShape, weights: Source, batch: FlowBatch) -> Gradient:
    backend = backends.load(config.backend)
    fit = memory.fit(config, shape, backend.device(), at_most=SAMPLES // 2)
    blueprint = backends.Blueprint.from_config(config, recompute=fit.recompute)
    learner = backend.learner(blueprint, config.optimizer, None, {"params": weights}, 0)
    for rows in split(batch, fit.micro_batch_size):
        learner.accumulate(rows, fit.micro_batch_size / SAMPLES)
    return lambda leaf, layer: learner.fetch("gradient", leaf, layer)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch", "jax"], help="JAX last: it keeps its memory")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    config = attrs.evolve(registry.get("pi05_libero"), ema_decay=None)
    config = registry.override(
        registry.tiny(config) if options.tiny else config, [f"batch_size={SAMPLES}", "model.dtype=bfloat16"]
    )
    blueprint, rng = backends.Blueprint.from_config(config), np.random.default_rng(0)
    leaves, draw = blueprint.leaves, fresh_weights(0, noise_for_zeros=True)
    weights = dict(zip(leaves, map_ahead(lambda leaf: list(draw(leaf)), leaves), strict=True)).__getitem__

    raw = workload.random_batch(config, blueprint.architecture.vocab_size, rng)
    raw["image_mask"]["left_wrist_0_rgb"][1] = False
    shape, noise = BatchShape.covering(raw, config.model.action_horizon), rng.standard_normal(raw["actions"].shape)
    batch = flow_batch(raw, noise, rng.uniform(size=SAMPLES), shape, blueprint.architecture)

    def by_leaf(measure: Callable[[Leaf], object]) -> dict:
        return dict(zip(leaves, map_ahead(measure, leaves, 16), strict=True))

    def on_host(gradient: Gradient) -> dict[Leaf, list[np.ndarray]]:
        return by_leaf(lambda leaf: [gradient(leaf, layer) for layer in leaf.layers])

    def distances(gradient: Gradient) -> np.ndarray:
        def distance(leaf: Leaf) -> float:
            pairs = zip(leaf.layers, exact[leaf], strict=True)
            return np.linalg.norm([np.linalg.norm(gradient(leaf, layer) - piece) for layer, piece in pairs])

        return np.array(list(by_leaf(distance).values()), np.float64)

    def release() -> None:
        gc.collect()
        torch.cuda.empty_cache()

    exact = on_host(plain_gradient(config, "float32", weights, batch))
    sizes = distances(lambda *_: np.float32(0))
    plain, report = distances(plain_gradient(config, "bfloat16", weights, batch)), {}
    for backend in options.backends:
        release()
        errors = distances(fast_gradient(attrs.evolve(config, backend=backend), shape, weights, batch))
        ratios = errors / np.maximum(plain, np.finfo(np.float32).tiny)  # a leaf without a gradient must have no error
        worst = np.argmax(ratios)
        report[backend] = {
            "median_error": np.median(errors[sizes > 0] / sizes[sizes > 0]),
            "median_plain_error": np.median(plain[sizes > 0] / sizes[sizes > 0]),
            "median_ratio": np.median(ratios),
            "worst_ratio": ratios[worst],
            "worst_leaf": leaves[worst].name,
        }
    print(json.dumps(report))
    sys.exit(not all(each["worst_ratio"] <= MOST_RATIO for each in report.values()))


if __name__ == "__main__":
    main()
