"""Time how long a save holds up training, beside the bare copy of the state to the host.

    python benchmarks/save.py --backend jax --run-dir /dev/shm/save

It trains `pi05_libero` at batch 32 from random weights on generated data, and removes its folder afterwards. Any
override of `train` is accepted.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from stand_ins import write_tokenizer

import registry
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.backends.placement import Placement
from trainers.launch.checks import misfits
from trainers.launch.preflight import Preflight
from trainers.runs.run import Run
from trainers.runs.saver import Saver
from trainers.system.threads import map_ahead

STAND_INS = [
    *("--weight-loader.params-path=None", "--weight-loader.allow-random", "--num-train-steps=999"),
    *("--data.repo-id=builtin:generated", "--batch-size=32", "--num-workers=4", "--exp-name=save"),
]


def seconds_of(function, *args, **options) -> float:
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true")
    options, overrides = parser.parse_known_args()
    config = registry.get("pi05_libero")
    config = registry.tiny(config) if options.tiny else config
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(tokenizer := Path(scratch) / "tokenizer.model")  # the byte tokenizer would shrink the embedding
        config = registry.override(config, [*STAND_INS, f"--model.tokenizer={tokenizer}", *overrides])
        ingredients = Preflight(config, fetch=True).ingredients
    config, run = ingredients.config, Run.of(ingredients.config)

    algorithm = SupervisedTraining(ingredients, Placement.of(config, misfits))
    with contextlib.closing(algorithm), run.locked() as lock:
        run.begin(config, 0)
        learner, saver, step = algorithm.learner, Saver(run, config, lock.check), itertools.count()
        slices = [
            (group, leaf, layer)
            for group in ("params", "ema", "adam_mu", "adam_nu")
            for leaf in learner.blueprint.leaves
            for layer in leaf.layers
        ]

        def copy() -> float:
            held = []  # so that giving the memory back is not timed
            return seconds_of(held.extend, map_ahead(lambda fetch: fetch(), itertools.starmap(learner.fetch, slices)))

        alone = [seconds_of(algorithm.step, next(step)) for _ in range(8)][3:]
        learner.peak_memory_bytes()  # waits for the device
        copies = [copy()]

        start = time.perf_counter()
        stall, meanwhile = seconds_of(saver.save, algorithm, 8, {}, prune=False), []
        while not (meanwhile and run.steps):
            meanwhile.append(seconds_of(algorithm.step, next(step)))
            saver.poll()
        saver.wait()
        whole = time.perf_counter() - start
        size = sum(file.stat().st_size for file in run.checkpoint.rglob("*") if file.is_file())
        shutil.rmtree(run.checkpoint)
        copies.append(copy())
    shutil.rmtree(run.path)

    report = {
        "backend": config.backend,
        "device": algorithm.devices[0].name,
        "checkpoint_gb": round(size / 1e9, 1),
        "copy_seconds": [round(seconds, 2) for seconds in copies],
        "stall_seconds": round(stall, 2),
        "whole_save_seconds": round(whole, 1),
        "step_seconds": round(statistics.median(alone), 3),
        "step_seconds_while_writing": round(statistics.mean(meanwhile), 3),
        "steps_while_writing": len(meanwhile),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
