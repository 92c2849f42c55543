"""Time one action chunk of an entry at batch 1, in 10 steps, from arrays on the host to actions on the host.

python benchmarks/latency.py --backend torch

`--entry pi05_aloha --whole-prompt` is flash-vla's shape: three cameras, 200 prompt positions and a chunk of 50.
"""

import argparse
import json
from collections.abc import Callable

import attrs
import numpy as np
import workload

import registry
from trainers.backends import interface as backends


def sampler(config: registry.TrainConfig, whole_prompt: bool = False) -> Callable[[int], np.ndarray]:
    """With the model held as `load_model` holds it."""
    spec, batches = workload.random_batches(config, 2, np.random.default_rng(0))
    if whole_prompt:
        spec = attrs.evolve(spec, shape=attrs.evolve(spec.shape, prompt_length=config.model.max_token_len))
    blueprint = spec.blueprint(backends.RunOptions(backend=config.backend, served=True))
    model = spec.loaded(backends.load(config.backend).network(blueprint, workload.random_weights))
    return lambda index: model.sample_actions(batches[index % 2], noise=batches[index % 2]["actions"], shape=spec.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--entry", default="pi05_libero")
    parser.add_argument("--whole-prompt", action="store_true")
    options, overrides = parser.parse_known_args()
    config = registry.get(options.entry)
    config = registry.override(registry.tiny(config) if options.tiny else config, ["--batch-size=1", *overrides])
    sample = sampler(config, options.whole_prompt)
    actions = []
    seconds = workload.timed(lambda index: actions.append(sample(index)), 50)
    np.testing.assert_array_equal(actions[0], actions[2])  # a replayed graph repeats the first run, on its own input
    assert np.isfinite(actions).all()
    assert not np.array_equal(actions[0], actions[1])
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
