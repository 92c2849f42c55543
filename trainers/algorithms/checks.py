"""Preflight's single checks. Each yields its problems, with their fixes."""

import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

import registry
from registry.overrides import flag
from registry.schema import OpenVLAOFTConfig, Pi0Config, Pi0FASTConfig, RobotConfig, TrainConfig
from registry.schema.sizes import OPENVLA_SIZES
from robots.datasets import Mixture
from robots.files import nearest_existing
from robots.suites import suite
from robots.tokenizers import Tokenizer
from trainers.core import cluster, sharding
from trainers.data.chain import model_prompts, prompt_step
from trainers.inference.simulation.setup import setup_of
from trainers.models import memory
from trainers.models.families import leaves_of
from trainers.models.pi0.architecture import Architecture
from trainers.runs.run import Run
from trainers.system import host

log = logging.getLogger(__name__)

PLACEHOLDER = re.compile(r"(^|/)path/to(/|$)|^your_hf_username/")
_WORKER_BYTES = 2**28  # an interpreter with its libraries and decoders


def settings(config: TrainConfig) -> Iterator[str]:
    for path, value in registry.flatten(config).items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and path != "description" and PLACEHOLDER.search(text):
                yield f"{path} is still the placeholder {text}. Pass --{path.replace('_', '-')} with the real one."


def devices(config: TrainConfig) -> Iterator[str]:
    """Where their number is not known yet, the config must at least fit the fewest that it could run on."""
    yield from cluster.problems(config)
    if config.backend == "torch" and config.fsdp_devices > 1 and not cluster.is_wanted(config):
        yield (
            f"Torch drives one device a process, and fsdp_devices={config.fsdp_devices}. Pass --cluster.workers "
            f"{config.fsdp_devices}, or --fsdp-devices 1."
        )
    yield from sharding.misfits(config, config.cluster.workers or config.fsdp_devices)


def grpo_settings(config: TrainConfig) -> Iterator[str]:
    if config.backend != "torch":
        yield "GRPO runs on Torch only. Pass --backend torch."
    if config.ema_decay is not None:
        yield "GRPO keeps no moving average of the weights. Pass --ema-decay None."


def robot_and_model(config: RobotConfig) -> Iterator[str]:
    robot, model, simulator = config.data.robot, config.model, config.algorithm.simulator
    if isinstance(model, Pi0FASTConfig):
        for field in ("mask_padded_steps", "mask_padded_dimensions"):
            if getattr(config.algorithm, field):
                yield f"pi0-FAST's tokens each stand for many values. Pass {flag(f'algorithm.no_{field}')}."
    if robot is None:
        return
    if not isinstance(model, Pi0Config):
        if (width := len(robot.actions)) != model.action_dim:
            fix = f"--model.action-dim {width}"
            yield f"{model.title} does not pad, and {robot.name} has {width} action joints. Pass {fix}."
    elif (width := max(len(robot.state), len(robot.actions))) > model.action_dim:
        # Pre-trained projections have the old width, so a wider model could not load them.
        fix = f"--data.state-joints and --data.action-joints with at most {model.action_dim} each"
        fix = fix if config.weight_loader.params_path else f"--model.action-dim {width}"
        yield f"The robot {robot.name} has {width} joints, and the model takes {model.action_dim}. Pass {fix}."
    if simulator and (simulated := suite(simulator).robot) != robot:
        yield (
            f"The simulator {simulator} has the robot {simulated.name}, not {robot.name}. "
            f"Pass --data.robot {simulated.name}, or another --algorithm.simulator."
        )


def episodes_and_prompts(config: RobotConfig, data: Mixture, tokenizer: Tokenizer | None) -> Iterator[str]:
    if config.data.val_fraction and all(len(dataset.metadata.episodes) == 1 for dataset in data.datasets):
        yield "The dataset has one episode, so none can be held out. Pass --data.val-fraction 0."
    prompts = model_prompts(config.data, data)
    if "" in prompts:
        yield "Some of the dataset's frames have no task. Pass --data.default-prompt with the instruction."
    if tokenizer:
        yield from prompts_fit(config, prompts, tokenizer)


def prompts_fit(config: RobotConfig, prompts: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    model, robot = config.model, config.data.robot
    assert robot is not None
    size = (
        OPENVLA_SIZES[model.variant].llama if isinstance(model, OpenVLAOFTConfig) else Architecture.from_config(model)
    )
    if tokenizer.vocab_size > (known := size.vocab_size):
        yield f"The tokenizer has {tokenizer.vocab_size} tokens, and the model {known}. Pass another --model.tokenizer."
    step, state = prompt_step(config.model, tokenizer), np.ones(len(robot.state))
    length, longest = max((len(step.encode(prompt, state)), prompt) for prompt in prompts)
    if length > step.length:
        yield (
            f"The prompt {longest[:200]!r} takes {length} tokens{' with the state' * step.with_state}, and the limit "
            f"is {step.length}. Pass --model.max-token-len {length}."
        )


def writable(config: TrainConfig, run: Run) -> Iterator[str]:
    existing, folder_flag = nearest_existing(run.path), _folder_flag(config)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield f"Cannot create {run.path}: {existing} is not a writable folder. Pass another {folder_flag}."


def room(config: TrainConfig, each: int, *, validates: bool) -> Iterator[str]:
    """For checkpoints of `each` bytes."""
    run = Run.of(attrs.evolve(config, exp_name=config.exp_name or "unnamed"))
    existing, folder_flag = nearest_existing(run.path), _folder_flag(config)
    free = shutil.disk_usage(existing).free
    saves = range(config.save_interval, config.num_train_steps, config.save_interval)
    # The newest checkpoint goes only once the next is whole.
    evaluations = range(config.eval_interval, config.num_train_steps, config.eval_interval)
    at_once = 1 + min(config.keep_last, len(saves)) + bool(config.keep_best and validates and evaluations)
    room = free // each + len(run.steps)
    if room < at_once or (config.resume and free < each and config.num_train_steps not in run.steps):
        yield (
            f"A checkpoint takes {each / 1e9:.1f} GB, the run needs room for {at_once} at once, and {existing} has "
            f"{free / 1e9:.1f} GB free. Make room, or pass another {folder_flag}."
        )
    elif config.keep_period and room < (kept := at_once + (saves.stop - 1) // math.lcm(config.keep_period, saves.step)):
        log.warning(
            "The run keeps up to %d checkpoints of %.1f GB, and %s has room for %d. Make room in time, or pass "
            "--keep-period None.",
            *(kept, each / 1e9, existing, room),
        )


def host_memory(config: RobotConfig, data: Mixture | None) -> Iterator[str]:
    """Each worker holds the dataset's numbers; some batches are in flight; weights pass through a leaf at a time."""
    numbers = sum(dataset.state.nbytes + dataset.actions.nbytes for dataset in data.datasets) if data else 0
    batch = config.batch_size * (len(data.slots) if data else 3) * 3 * config.model.image_size**2
    weights = 2 * 4 * max(leaf.size for leaf in leaves_of(config.model))
    needed = config.num_workers * (_WORKER_BYTES + numbers) + 6 * batch + weights
    if (setup := setup_of(config)) and not cluster.spans_machines(config):
        needed += setup.memory_bytes
    if needed > (available := host.available_memory()):
        yield (
            f"The run needs about {needed / memory.GIB:.1f} GiB of host memory, and this machine or its container has "
            f"{available / memory.GIB:.1f} GiB. Raise that, or pass a smaller --num-workers or --batch-size"
            f"{', or fewer --algorithm.parallel-episodes' * bool(setup)}."
        )


def _folder_flag(config: TrainConfig) -> str:
    return "--run-dir" if config.run_dir else "--checkpoint-base-dir"
