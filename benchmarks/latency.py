"""Time one action chunk of an entry at batch 1, in 10 steps, from arrays on the host to actions on the host.

python benchmarks/latency.py --backend torch

`--entry pi05_aloha --whole-prompt` is flash-vla's shape: three cameras, 200 prompt positions and a chunk of 50.
Where Torch replays a CUDA graph, `on_device` times that alone. flash-vla's clock leaves out the copies too.
"""

import argparse
import json
from collections.abc import Callable

import attrs
import numpy as np
import workload

import registry
from trainers.backends import interface as backends
from trainers.backends.interface import Network


def sampler(config: registry.TrainConfig, whole_prompt: bool = False) -> tuple[Callable[[int], np.ndarray], Network]:
    """With the model held as `load_model` holds it."""
    spec, batches = workload.random_batches(config, 2, np.random.default_rng(0))
    if whole_prompt:
        spec = attrs.evolve(spec, shape=attrs.evolve(spec.shape, prompt_length=config.model.max_token_len))
    blueprint = spec.blueprint(backends.RunOptions(backend=config.backend, served=True))
    model = spec.loaded(backends.load(config.backend).network(blueprint, workload.random_weights))

    def sample(index: int) -> np.ndarray:
        return model.sample_actions(batches[index % 2], noise=batches[index % 2]["actions"], shape=spec.shape)

    return sample, model.network


def on_device(network: Network) -> dict[str, float] | None:
    if not (recorded := getattr(network, "_recorded", None)):
        return None
    import torch

    (replayed,) = recorded.values()
    (recording,) = replayed._recordings.values()
    return workload.timed(lambda _: (recording.graph.replay(), torch.cuda.synchronize()), 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--entry", default="pi05_libero")
    parser.add_argument("--whole-prompt", action="store_true")
    options, overrides = parser.parse_known_args()
    config = registry.get(options.entry)
    config = registry.override(registry.tiny(config) if options.tiny else config, ["--batch-size=1", *overrides])
    sample, network = sampler(config, options.whole_prompt)
    actions = []
    seconds = workload.timed(lambda index: actions.append(sample(index)), 50)
    np.testing.assert_array_equal(actions[0], actions[2])  # a replayed graph repeats the first run, on its own input
    assert np.isfinite(actions).all()
    assert not np.array_equal(actions[0], actions[1])
    print(json.dumps({"seconds": seconds, "on_device": on_device(network)}))


if __name__ == "__main__":
    main()
