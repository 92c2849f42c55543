"""Hold the fast path's gradient against float32, leaf by leaf, beside that of plain bfloat16.

    python benchmarks/gradients.py

The model is `pi05_libero` at full size, with noise in place of zeros. "Plain" is Torch's own autograd on float32
parameters, uncompiled. The fast path is each backend's learner as `train` sets it up, over two micro-batches. One
sample has a masked camera and the prompts differ in length, which exercises the fused kernels' masks. FP8's
error is only reported.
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
from trainers.backends.on_torch.holding import as_parameters
from trainers.backends.on_torch.network import load_tensors
from trainers.core.batch import split
from trainers.core.leaves import Leaf, Source, fresh_weights
from trainers.models import memory
from trainers.models.pi0.inputs import FlowBatch
from trainers.models.pi0.on_torch import build
from trainers.models.pi0.spec import FlowSpec
from trainers.system.threads import map_ahead

Gradient = Callable[[Leaf, int | None], np.ndarray]
SAMPLES, MOST_RATIO = 16, 2
WAYS = {"torch": ["backend=torch"], "float8": ["backend=torch", "model.dtype=float8"], "jax": ["backend=jax"]}


def plain_gradient(spec: FlowSpec, dtype: str, weights: Source, batch: FlowBatch) -> Gradient:
    blueprint = attrs.evolve(spec.blueprint(backends.RunOptions(backend="torch")), dtype=dtype, compile_mode=None)
    parameters = as_parameters(load_tensors(blueprint, blueprint.leaves, weights), blueprint)
    model = build(parameters, blueprint)
    for rows in split(batch, 4):
        with precision_for(blueprint):
            (model.loss(to_device(rows)).mean() * 4 / SAMPLES).backward()

    def gradient(leaf: Leaf, layer: int | None) -> np.ndarray:
        parameter = parameters[leaf.name, layer]
        return np.zeros(leaf.slice_shape, np.float32) if parameter.grad is None else copy_to_host(parameter.grad)

    return gradient


def fast_gradient(spec: FlowSpec, way: str, weights: Source, batch: FlowBatch) -> Gradient:
    config = registry.override(spec.config, WAYS[way])
    spec, name, backend = attrs.evolve(spec, config=config), config.backend, backends.load(config.backend)
    fit = memory.fit(spec, backend.device(), at_most=SAMPLES // 2)
    blueprint = spec.blueprint(backends.RunOptions(backend=name, recompute=fit.recompute))
    learner = backend.learner(blueprint, config.optimizer, None, {"params": weights}, 0)
    objective = backends.Objective(config.algorithm.code_on(name), config.algorithm, replayable=True)
    for rows in split(batch, fit.micro_batch_size):
        learner.accumulate(objective, rows, fit.micro_batch_size / SAMPLES)
    return lambda leaf, layer: learner.fetch("gradient", leaf, layer)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=list(WAYS), help="JAX last: it keeps its memory")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    config = attrs.evolve(registry.get("pi05_libero"), ema_decay=None)
    config = registry.override(
        registry.tiny(config) if options.tiny else config, [f"batch_size={SAMPLES}", "model.dtype=bfloat16"]
    )
    spec, (raw,) = workload.random_batches(config, 1, np.random.default_rng(0))
    raw["image_mask"]["left_wrist_0_rgb"][1] = False
    batch, leaves, draw = spec.collate(raw), spec.leaves, fresh_weights(0, noise_for_zeros=True)
    weights = dict(zip(leaves, map_ahead(lambda leaf: list(draw(leaf)), leaves), strict=True)).__getitem__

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

    exact = on_host(plain_gradient(spec, "float32", weights, batch))
    sizes = distances(lambda *_: np.float32(0))
    plain, report = distances(plain_gradient(spec, "bfloat16", weights, batch)), {}
    for backend in options.backends:
        release()
        errors = distances(fast_gradient(spec, backend, weights, batch))
        ratios = errors / np.maximum(plain, np.finfo(np.float32).tiny)  # a leaf without a gradient must have no error
        worst = np.argmax(ratios)
        report[backend] = {
            "median_error": np.median(errors[sizes > 0] / sizes[sizes > 0]),
            "whole_error": np.linalg.norm(errors) / np.linalg.norm(sizes),
            "median_plain_error": np.median(plain[sizes > 0] / sizes[sizes > 0]),
            "median_ratio": np.median(ratios),
            "worst_ratio": ratios[worst],
            "worst_leaf": leaves[worst].name,
        }
    print(json.dumps(report))
    sys.exit(not all(each["worst_ratio"] <= MOST_RATIO for way, each in report.items() if way != "float8"))


if __name__ == "__main__":
    main()
