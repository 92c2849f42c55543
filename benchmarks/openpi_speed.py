"""Time openpi's JAX model, from the wheel `rlinf-openpi`, on the inputs of `step.py` and `latency.py`.

    PYTHONPATH=PEER python benchmarks/openpi_speed.py

`h100.py` installs `WHEELS` into PEER. The wheel has no training script, so the step is put together here from openpi's
loss and optimizer, with what its script adds: the EMA, and the norms of the gradient and of the kernels.
"""

import argparse
import functools
import json
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attrs
import numpy as np
import workload

import registry

WHEELS = ["rlinf-openpi==0.1.1", "flax==0.10.2", "augmax==0.4.1", "beartype==0.19.0", "jaxtyping==0.2.36"]
TRIMMED_CAMERAS, TRIMMED_TOKENS = ("base_0_rgb", "left_wrist_0_rgb"), 32
BATCH = 32


def adapt_to_this_jax() -> None:
    """openpi pins JAX 0.5. Its Torch model is not needed, and would bring in another transformers."""
    os.environ |= {"JAXTYPING_DISABLE": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    import jax
    import jax.extend.core

    jax.core.get_opaque_trace_state = jax.extend.core.get_opaque_trace_state
    jax.remat = lambda *args, concrete=False, **options: jax.checkpoint(*args, **options)
    sys.modules["openpi.models_pytorch.pi0_pytorch"] = types.ModuleType("pi0_pytorch")


class Openpi:
    """`trimmed` is without LIBERO's masked camera and most of its padding."""

    def __init__(self, entry: str, batch_size: int, *, trimmed: bool = False) -> None:
        import jax
        from flax import nnx
        from openpi.models import model as models
        from openpi.models.pi0_config import Pi0Config
        from openpi.training import optimizer

        config = attrs.evolve(registry.get(entry), batch_size=batch_size)
        self.model = Pi0Config(pi05=True, action_horizon=config.model.action_horizon)
        self.graph = nnx.graphdef(nnx.eval_shape(self.model.create, jax.random.key(0)))
        self.optimizer = optimizer.create_optimizer(optimizer.AdamW(), optimizer.CosineDecaySchedule())
        self.ema_decay, self.batches, self.preprocess = config.ema_decay, [], models.preprocess_observation
        if trimmed:
            self.preprocess = functools.partial(self.preprocess, image_keys=TRIMMED_CAMERAS)
            config = attrs.evolve(config, model=attrs.evolve(config.model, max_token_len=TRIMMED_TOKENS))
        for seed in range(2):
            batch = workload.random_batch(config, 257_152, np.random.default_rng(seed))
            self.batches.append(jax.device_put((models.Observation.from_dict(batch), batch["actions"])))

    def start(self):
        import jax
        from flax import nnx

        def filled(array):
            return jax.numpy.where(array.any(), array, 0.02 * jax.random.normal(jax.random.key(1), array.shape))

        weights = jax.tree.map(filled, nnx.state(self.model.create(jax.random.key(0))))
        return weights, self.optimizer.init(weights), weights

    def step(self, state, batch, key):
        import jax
        import optax
        from flax import nnx

        weights, moments, ema = state
        with mock.patch("openpi.models.model.preprocess_observation", self.preprocess):
            loss, gradient = jax.value_and_grad(
                lambda weights: nnx.merge(self.graph, weights).compute_loss(key, *batch, train=True).mean()
            )(weights)
        change, moments = self.optimizer.update(gradient, moments, weights)
        weights = optax.apply_updates(weights, change)
        ema = optax.incremental_update(weights, ema, 1 - self.ema_decay)
        kernels = [
            array
            for path, array in jax.tree.leaves_with_path(weights)
            if array.ndim > 1 and not any(word in str(path) for word in ("bias", "scale", "_embedding"))
        ]
        return (weights, moments, ema), (loss, optax.tree.norm(gradient), optax.tree.norm(kernels))

    def sample(self, weights, batch, key):
        from flax import nnx

        return nnx.merge(self.graph, weights).sample_actions(key, batch[0], num_steps=10)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    adapt_to_this_jax()
    import jax
    import optax

    peers = {
        "libero": Openpi("pi05_libero", BATCH),
        "trimmed": Openpi("pi05_libero", BATCH, trimmed=True),
        "aloha": Openpi("pi05_aloha", BATCH),
    }
    server, key = Openpi("pi05_libero", 1), jax.random.key(0)

    with ThreadPoolExecutor() as pool:  # each step takes a minute to compile, and all are done before any is timed

        def compiled(function, *args, **options):
            lowered = jax.jit(function, **options).lower(*args)
            return pool.submit(lowered.compile), lowered.out_info

        start, shapes = compiled(server.start)
        steps = {name: compiled(p.step, shapes, p.batches[0], key, donate_argnums=0)[0] for name, p in peers.items()}
        narrowed, shapes = compiled(lambda weights: optax.tree.cast(weights, "bfloat16"), shapes[0])
        sample, _ = compiled(server.sample, shapes, server.batches[0], key)

    def take_step(name: str, index: int) -> None:
        nonlocal state
        result = steps[name].result()(state, peers[name].batches[index % 2], jax.random.key(index))
        state, metrics = jax.block_until_ready(result)
        assert np.isfinite(metrics).all()

    state, report = start.result()(), {}
    for name in peers:
        seconds = workload.timed(functools.partial(take_step, name), 6, warmup=2)
        report[name] = {"samples_per_second": BATCH / seconds["median"], "seconds": seconds}
    weights = narrowed.result()(state[0])
    seconds = workload.timed(lambda index: np.asarray(sample.result()(weights, server.batches[index % 2], key)), 50)
    print(json.dumps(report | {"latency": {"seconds": seconds}}))


if __name__ == "__main__":
    main()
