"""The command `trainbook show`."""

from collections.abc import Iterator
from typing import Any

import registry
from registry.command_line import Request
from registry.schema import for_robot_grpo
from registry.serialization import DERIVED
from trainers.cli.output import print_json, styled, value_text
from trainers.cli.parameters import Format


def main(request: Request, *, format: Format = "text") -> None:
    """Show an entry's values, and the sizes that follow from them.

    Args:
        format: Either text, or json for a file that `train` can read.
    """
    from trainers.launch.summary import summarize

    config = request.config()
    derived = summarize(config)
    if format == "json":
        print_json(registry.to_dict(config) | {DERIVED: derived})
        return
    print(*(f"{path}: {value_text(value)}" for path, value in registry.flatten(config).items()), sep="\n")
    print(styled("\nWhat follows", "bold"))
    for label, text in _sizes(config, derived):
        print(f"{label + ':':20}{text}")


def _sizes(config: registry.TrainConfig, derived: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Put each size that `derived` has into words, with a label."""
    from trainers.algorithms.grpo.sizes import describe_sizes
    from trainers.algorithms.robot_grpo.sizes import describe

    yield "fingerprint", derived["fingerprint"]
    if "parameters" in derived:
        yield "parameters", "{parameters:,}, of which {trainable_parameters:,} are trained".format_map(derived)
    if tokens := derived.get("tokens_per_sample"):
        text = "at most {total} ({pictures} for pictures, {prompt} for the prompt, {actions} for the actions)"
        yield "tokens per sample", text.format_map(tokens)
    if memory := derived.get("device_memory_bytes"):
        step = f"about {memory['step'] / 2**30:.3g} GiB at a micro-batch of {memory['at_micro_batch_size']}"
        state = f"{memory['state'] / 2**30:.3g} for weights, gradients and optimizer state"
        yield "device memory", f"{step}, of which {state}"
    if "checkpoint_bytes" in derived:
        yield "checkpoint size", f"{derived['checkpoint_bytes'] / 1e9:.3g} GB"
    if isinstance(config.algorithm, registry.GRPO):
        yield "a step", describe_sizes(config.algorithm)
    if "rollout_bytes" in derived:
        yield "a step", describe(for_robot_grpo(config))
        yield "a rollout", f"at most {derived['rollout_bytes'] / 1e9:.3g} GB of host memory"
