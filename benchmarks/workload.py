"""What trainbook and openpi are both timed on, and how."""

import statistics
import time
from collections.abc import Callable

import attrs
import numpy as np

import registry
from robots import SLOTS
from trainers.core.batch import BatchShape
from trainers.core.leaves import Leaf, fresh_weights
from trainers.models.interface import family_of
from trainers.models.pi0.spec import FlowSpec

WARMUP = 3


def random_batch(config: registry.TrainConfig, vocab_size: int, rng: np.random.Generator) -> dict:
    """A batch as openpi feeds it.

    LIBERO's third camera is masked, and 16 to 24 of its tokens are real. An entry that writes the state into the prompt
    has ALOHA's three cameras, and 64 more tokens for its 14 joints.
    """
    model, size = config.model, config.batch_size
    shown, longest = (SLOTS, 88) if model.discrete_state_input else (SLOTS[:2], 24)
    picture = (size, model.image_size, model.image_size, 3)
    return {
        "image": {slot: rng.integers(0, 256, picture, np.uint8) for slot in SLOTS},
        "image_mask": {slot: np.full(size, slot in shown) for slot in SLOTS},
        "tokenized_prompt": rng.integers(0, vocab_size, (size, model.max_token_len), np.int32),
        "tokenized_prompt_mask": np.arange(model.max_token_len) < np.linspace(longest, longest - 8, size)[:, None],
        "state": rng.standard_normal((size, model.action_dim), np.float32),
        "actions": rng.standard_normal((size, model.action_horizon, model.action_dim), np.float32),
    }


def random_batches(config: registry.TrainConfig, count: int, rng: np.random.Generator) -> tuple[FlowSpec, list[dict]]:
    """Batches with their noise and times, and the model at the shape that they need."""
    model = family_of(config.model).outline(config)
    batches = []
    for _ in range(count):
        batch = random_batch(config, model.vocab_size, rng)
        draws = [several] if (several := config.algorithm.noise_draws or 1) > 1 else []
        noise = rng.standard_normal((config.batch_size, *draws, *batch["actions"].shape[1:]))
        times = rng.uniform(size=(config.batch_size, *draws))
        batches.append(batch | {"noise": noise, "time": times})
    return attrs.evolve(model, shape=BatchShape.covering(batches[0], config.model.action_horizon)), batches


def random_weights(leaf: Leaf) -> list[np.ndarray]:
    """With noise in place of zeros. Layers and the embedding's rows repeat, as drawing them all takes half a minute."""
    drawn = attrs.evolve(leaf, num_layers=None, slice_shape=(min(leaf.slice_shape[0], 16384), *leaf.slice_shape[1:]))
    (piece,) = fresh_weights(0, noise_for_zeros=True)(drawn)
    return [np.resize(piece, leaf.slice_shape)] * len(leaf.layers)


def timed(call: Callable[[int], object], count: int, warmup: int = WARMUP) -> dict[str, float]:
    """Seconds of `call(index)`, which must wait for the device."""
    seconds = []
    for index in range(warmup + count):
        start = time.perf_counter()
        call(index)
        seconds.append(time.perf_counter() - start)
    steady = seconds[warmup:]
    return {"first": seconds[0], "min": min(steady), "median": statistics.median(steady), "max": max(steady)}
