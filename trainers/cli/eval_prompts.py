"""`trainbook eval` for a language model: pass@k on a file of prompts."""

import contextlib
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

import registry
from robots.errors import UserError, printable
from trainers.cli.output import print_table
from trainers.cli.parameters import Positive
from trainers.cli.policy_options import PolicyOptions


@attrs.frozen
class PromptOptions:
    """For a language model.

    Attributes:
        prompts: A file of prompts with their answers. Without it, the run's validation files are answered.
        samples: The answers that are sampled for each prompt, which is the largest k of pass@k.
    """

    prompts: str | None = None
    samples: Positive = 8


def evaluate(options: PromptOptions, source: PolicyOptions, values: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Measure pass@k, keep that with the checkpoint's run, and return it."""
    from trainers.core.pointers import resolve
    from trainers.runs import evaluations
    from trainers.studies.intervals import of_mean
    from trainers.system import console

    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        checkpoint, entry = source.found
        assert entry is not None
        own_sampler = {f"algorithm.{name}": None for name in ("sampler", "vllm_python", "vllm_url", "vllm_devices")}
        dtype = {"model.dtype": source.dtype} if source.dtype else {}
        config: Any = registry.with_values(entry, {**own_sampler, **values, **dtype})
        if not (files := (options.prompts,) if options.prompts else config.data.val_files):
            raise UserError(f"{config.name} has no validation files. Pass --prompts FILE.")
        if (
            config.algorithm.reward_file
            and checkpoint.config
            and not (source.config or "algorithm.reward_file" in values)
        ):
            raise UserError(
                f"A checkpoint never runs a file. Pass --algorithm.reward-file {config.algorithm.reward_file}."
            )
        own: dict[str, Any] = {"data.train_files": files, "data.val_files": files, "data.sha256": ()}
        own |= {"data.revision": None} if options.prompts else {}
        own |= {"weight_loader": {"params_path": str(checkpoint.folder)}}
        measure = resolve("trainers.algorithms.grpo.exam:right_answers")
        counts = measure(registry.with_values(config, own), options.samples, seed).sum(axis=1).tolist()
    passes = {}
    for k in sorted({*(2**power for power in range(options.samples.bit_length())), options.samples}):
        mean, *limits = of_mean([pass_at(k, right, options.samples) for right in counts])
        passes[f"pass@{k}"] = {"value": mean, "interval": [own and min(max(own, 0), 1) for own in limits]}
    sampling = {
        name: getattr(config.algorithm, name) for name in ("temperature", "top_k", "top_p", "max_response_tokens")
    }
    where = [str(Path(file).absolute()) if Path(file).exists() else file for file in files]
    conditions = {"prompts": where, "samples": options.samples, "seed": seed, **sampling}
    report = {"checkpoint": str(checkpoint.folder), **conditions, "answered": len(counts), "passes": passes}
    record = {"metric": "pass@1", "value": passes["pass@1"]["value"], "conditions": conditions, "report": report}
    if folder := evaluations.store(checkpoint, "prompts", record | {"overrides": dict(values)}, {}):
        print(printable(f"Kept with the run: {folder}"), file=sys.stderr)
    return report


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of a prompt's samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def show(report: Mapping[str, Any]) -> None:
    def interval(low: float | None, high: float | None) -> str:
        return "" if low is None else f"{low:.1%} to {high:.1%}"

    print(
        f"{report['answered']} prompts, with {report['samples']} samples each at temperature {report['temperature']:g}."
    )
    rows = [[name, f"{own['value']:.1%}", interval(*own["interval"])] for name, own in report["passes"].items()]
    print_table(["metric", "value", "95% interval"], rows)
