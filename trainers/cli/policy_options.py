"""The options with which `serve` and `eval` open a checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import registry
from registry import overrides
from registry.schema import RobotConfig, for_robots
from robots.errors import Findings, did_you_mean
from trainers.cli.arguments import Parser

if TYPE_CHECKING:
    from trainers.checkpoint.folder import Checkpoint
    from trainers.inference.policy import Policy

EPILOG = "After CKPT, overrides of the entry work as in train, such as --model.tokenizer FILE or --data.robot aloha."


def add_to(parser: Parser) -> None:
    parser.add_argument("source", metavar="CKPT", help="a checkpoint or run in any layout: a path, gs:// URL or Hub id")
    parser.add_argument("--config", metavar="NAME", help="the entry, for a checkpoint that trainbook did not train")
    parser.add_argument("--backend", choices=["jax", "torch"], help="default: the first that is installed")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the entry's")
    parser.add_argument("--norm-stats", type=Path, metavar="FILE", help="statistics in place of the checkpoint's")
    parser.add_argument("--default-prompt", metavar="TEXT", help="for requests that have none")


def parse(parser: Parser, args: Sequence[str]) -> argparse.Namespace:
    """The parser's own options, and the entry's overrides as `values`."""
    options, rest = parser.parse_known_args(args)
    findings = Findings(registry.ConfigError)
    for flag in (word.partition("=")[0] for word in rest if word.startswith("--") and "." not in word):
        if flag[2:].replace("-", "_") not in overrides.value_types():
            raise registry.ConfigError(f"{flag} is not a flag.{did_you_mean(flag, parser.choices)} See --help.")
    options.values = overrides.parse(rest, findings)
    findings.raise_if_any()
    if options.default_prompt is not None:
        options.values["data.default_prompt"] = options.default_prompt
    return options


def find(options: argparse.Namespace) -> tuple["Checkpoint", RobotConfig]:
    from trainers.checkpoint.folder import Checkpoint
    from trainers.inference.policy import entry_for
    from trainers.system import assets

    named = registry.load(options.config) if options.config else None  # before a download
    source = assets.resolve(options.source, fetch=True)
    assert source is not None
    checkpoint = Checkpoint(source)
    return checkpoint, for_robots(registry.with_values(entry_for(checkpoint, named), options.values))


def load(options: argparse.Namespace, checkpoint: "Checkpoint", config: RobotConfig) -> "Policy":
    from trainers.inference.policy import load_policy

    stats = options.norm_stats and options.norm_stats.expanduser()
    return load_policy(checkpoint.params_folder, options.backend, options.dtype, config=config, norm_stats=stats)
