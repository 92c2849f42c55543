"""The rates of GRPO or PPO on a full-size robot policy, and the host memory of a rollout.

    python benchmarks/robot_grpo.py rates libero_spatial_grpo_pi05
    python benchmarks/robot_grpo.py rates libero_spatial_ppo_pi05
    python benchmarks/robot_grpo.py rates libero_90_grpo_openvlaoft --model.lora-rank 32
    python benchmarks/robot_grpo.py memory libero_90_grpo_openvlaoft

Weights are random, and returns are seeded noise, so that no group is flat. The built-in simulator stands in for LIBERO.
`memory` keeps pictures of the real size under a tiny model, measures one real LIBERO worker apart, and scales both to
the entry's rollout with every episode at its step limit. Any override of `train` is accepted.
"""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

import attrs
import numpy as np
import psutil
from stand_ins import write_tokenizer

import registry
from registry.schema.models.sizes import OPENVLA_SIZES
from trainers.algorithms.interface import algorithm_of
from trainers.algorithms.robot_grpo.sizes import sizes
from trainers.backends.placement import Placement
from trainers.inference.simulation.pool import Pool, Start
from trainers.inference.simulation.setup import setup_of
from trainers.launch.checks import misfits
from trainers.launch.preflight import Preflight

TASKS = 8  # that the LIBERO worker loads, one after another


def training_for(config: registry.TrainConfig, folder: Path, overrides: list[str]) -> contextlib.closing:
    write_tokenizer(folder / "tokenizer.model")
    values = {
        "run_dir": str(folder / "run"),
        "num_train_steps": 1,
        "model.tokenizer": str(folder / "tokenizer.model"),
        "weight_loader": {"params_path": None, "allow_random": True},
        "algorithm.simulator": "reach_as_libero",
        "algorithm.reward_noise": 1.0,
    }
    if config.algorithm.type == "robot_grpo":
        values |= {"algorithm.min_group_reward": None, "algorithm.max_group_reward": None}
    config = registry.override(registry.with_values(config, values), overrides)
    ingredients = Preflight(config, fetch=True).ingredients
    return contextlib.closing(algorithm_of(config).start(ingredients, Placement.of(config, misfits)))


def rates(entry: registry.TrainConfig, folder: Path, overrides: list[str]) -> dict:
    """Of the second step: the first compiles."""
    steps = 8 * entry.algorithm.actions_per_call
    small = ["algorithm.episodes_per_step=64", f"algorithm.max_episode_steps={steps}", "batch_size=256"]
    with training_for(entry, folder, [*small, *overrides]) as training:
        watched = [leaf for leaf in training.learner.blueprint.trained if leaf.size < 2**27][::7]

        def weights() -> list[np.ndarray]:
            return [training.learner.fetch("params", leaf, leaf.layers[0])() for leaf in watched]

        before = weights()
        first, second = training.step(0), training.step(1)
        peak = training.learner.peak_memory_bytes()
        changed = [np.mean(old != new) for old, new in zip(before, weights(), strict=True)]
    return {
        "device": training.devices[0].name,
        "sampled_chunks_per_second": round(second["trained_chunks"] / second["sampling_seconds"], 1),
        "updated_chunks_per_second": round(second["trained_chunks"] / second["update_seconds"], 1),
        "peak_gib": peak and round(peak / 2**30, 1),
        "tensors_changed": f"{np.count_nonzero(changed)} of {len(changed)}",
        "median_share_changed": np.median(changed),
        "steps": [first, second],
    }


def memory(entry: registry.TrainConfig, folder: Path, overrides: list[str]) -> dict:
    OPENVLA_SIZES["tiny"] = attrs.evolve(OPENVLA_SIZES["tiny"], image_size=OPENVLA_SIZES["7b"].image_size)
    small = ["algorithm.episodes_per_step=512", "algorithm.max_episode_steps=64", "algorithm.parallel_episodes=16"]
    small += [f"model.image_size={entry.model.image_size}"] * isinstance(entry.model, registry.Pi0Config)
    with training_for(registry.tiny(entry), folder, [*small, *overrides]) as training:
        training.evaluate()  # so that what the model needs to run is there already
        trainer = own_bytes(psutil.Process())
        rollout = training._collector.collect(0)
        chunks = sum(map(len, rollout.chunks.values()))
        chunk = (own_bytes(psutil.Process()) - trainer) / chunks

    setup, held = setup_of(entry), []
    with contextlib.closing(Pool(setup.make, 1, 1, setup.seconds)) as pool:
        for task in np.linspace(0, setup.suite.num_tasks - 1, TASKS).astype(int):
            for command in (Start(task=int(task), state=0, seed=0), np.zeros((8, 7))):
                pool.send({0: command})
                pool.receive(wait_for_resets=True)
            held.append(max(map(own_bytes, psutil.Process().children())))
    most_chunks = sizes(entry)["most_chunks_per_step"]
    return {
        "measured_chunks": chunks,
        "chunk_kb": round(chunk / 1e3, 1),
        "simulator_gb": [round(size / 1e9, 2) for size in held],
        "trainer_gb": round(trainer / 1e9, 2),
        "rollout_gb": round(most_chunks * chunk / 1e9, 1),
        "scaled_gb": round((most_chunks * chunk + setup.slots * max(held) + trainer) / 1e9, 1),
    }


def own_bytes(process: psutil.Process) -> int:
    """Without the libraries, which all processes share."""
    info = process.memory_info()
    return info.rss - info.shared


def main() -> None:
    measures = {function.__name__: function for function in (rates, memory)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("entry")
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measures[options.measure](registry.get(options.entry), Path(folder), overrides)))


if __name__ == "__main__":
    main()
