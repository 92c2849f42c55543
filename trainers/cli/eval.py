"""The command `trainbook eval`."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from registry.overrides import flag
from robots.errors import UserError, did_you_mean
from trainers.cli import eval_prompts, eval_replay, eval_sim
from trainers.cli.output import print_json
from trainers.cli.parameters import Format, Overrides
from trainers.cli.policy_options import PolicyOptions
from trainers.system import console


def main(
    *,
    policy: PolicyOptions,
    replay: eval_replay.ReplayOptions,
    simulator: eval_sim.SimOptions,
    language: eval_prompts.PromptOptions,
    format: Format = "text",
    overrides: Overrides,
) -> int:
    """Report a policy's error in each joint on a recording, its success in a simulator, or a language model's pass@k.

    After CKPT, overrides of the entry work as in `train`, such as --model.tokenizer FILE or --data.robot aloha.
    """
    report = _measure(policy, replay, simulator, language, overrides)
    if format == "json":
        print_json({key: value for key, value in report.items() if key != "folder"})
    else:
        (eval_prompts if "passes" in report else eval_replay if simulator.sim is None else eval_sim).show(report)
    return int("failed_chunks" in report and report["failed_chunks"] == report["chunks"])


def evaluate(
    checkpoint: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, **options: Any
) -> dict[str, Any]:
    """Do what `trainbook eval` does, and return its report. The result is kept with the checkpoint's run.

    Args:
        overrides: Values of the policy's config, by dotted path.
        options: The command's flags by their names, such as `sim="reach"`, `trials=10` or `backend="torch"`.
    """
    values, kinds = (
        dict(overrides or {}),
        (PolicyOptions, eval_replay.ReplayOptions, eval_sim.SimOptions, eval_prompts.PromptOptions),
    )
    if options.pop("allow_changed_code", False):
        values["allow_changed_code"] = True
    known = [name for kind in kinds for name in attrs.fields_dict(kind)]
    if unknown := sorted(options.keys() - set(known)):
        raise UserError(f"evaluate takes no {unknown[0]}.{did_you_mean(unknown[0], known)}")
    options |= {name: Path(options[name]) for name in ("plot", "out", "norm_stats") if options.get(name)}
    options["source"] = os.fspath(checkpoint)
    parts: Any = [
        kind(**{name: options[name] for name in attrs.fields_dict(kind) if name in options}) for kind in kinds
    ]
    return _measure(parts[0], parts[1], parts[2], parts[3], values)


def _measure(
    policy: PolicyOptions,
    replay: eval_replay.ReplayOptions,
    simulator: eval_sim.SimOptions,
    language: eval_prompts.PromptOptions,
    values: Mapping[str, Any],
) -> dict[str, Any]:
    if simulator.sim is not None:
        _refuse_any(replay, "replaying a dataset. Leave out those, or --sim")
        _refuse_any(language, "a language model")
        return eval_sim.evaluate(simulator, policy, values)
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        _refuse_any(attrs.evolve(simulator, seed=eval_sim.SimOptions().seed), "a simulator. Pass --sim SUITE too")
        _, entry = policy.found
    if entry and "generate" in entry.model.offers:
        _refuse_any(replay, "a robot policy")
        return eval_prompts.evaluate(language, policy, values, simulator.seed)
    _refuse_any(simulator, "a simulator. Pass --sim SUITE too")
    _refuse_any(language, "a language model. Pass --config with its entry if trainbook has not trained it")
    return eval_replay.evaluate(replay, policy, values)


def _refuse_any(unused: attrs.AttrsInstance, purpose: str) -> None:
    """Refuse options that were given for the other way of evaluating, as they would have no effect."""
    fields = attrs.fields(type(unused))
    if given := [flag(field.name) for field in fields if getattr(unused, field.name) != field.default]:
        raise UserError(f"{', '.join(given)}: only for {purpose}.")
