from collections.abc import Sequence

import registry
from registry.schema import for_robot_grpo
from registry.serialization import DERIVED
from trainers.algorithms.grpo.sizes import describe_sizes
from trainers.cli.arguments import Parser, read_request
from trainers.cli.output import print_json, styled, value_text


def parser() -> Parser:
    return Parser("show", formats=["json"], add_help=False)


def main(args: Sequence[str]) -> None:
    options, rest = parser().parse_known_args(args)
    config = read_request(rest, "show", usage="[--format json]").config()
    from trainers.algorithms.robot_grpo import sizes as robot_sizes
    from trainers.launch.summary import summarize

    derived = summarize(config)
    if options.format == "json":
        print_json(registry.to_dict(config) | {DERIVED: derived})
        return
    print(*(f"{path}: {value_text(value)}" for path, value in registry.flatten(config).items()), sep="\n")
    print(styled("\nWhat follows", "bold"), f"fingerprint:        {derived['fingerprint']}", sep="\n")
    if isinstance(config.algorithm, registry.GRPO):
        print(f"a step:             {describe_sizes(config.algorithm)}")
        return
    tokens, memory = derived["tokens_per_sample"], derived["device_memory_bytes"]
    print(
        f"parameters:         {derived['parameters']:,}, of which {derived['trainable_parameters']:,} are trained",
        f"tokens per sample:  at most {tokens['total']} ({tokens['pictures']} for pictures, {tokens['prompt']} for the "
        f"prompt, {tokens['actions']} for the actions)",
        f"device memory:      about {memory['step'] / 2**30:.3g} GiB at a micro-batch of "
        f"{memory['at_micro_batch_size']}, of which {memory['state'] / 2**30:.3g} for weights, gradients and "
        "optimizer state",
        f"checkpoint size:    {derived['checkpoint_bytes'] / 1e9:.3g} GB",
        sep="\n",
    )
    if isinstance(config.algorithm, registry.RobotGRPO):
        print(f"a step:             {robot_sizes.describe(for_robot_grpo(config))}")
        print(f"a rollout:          at most {derived['rollout_bytes'] / 1e9:.3g} GB of host memory")
