"""Runs that were never trained, for tests of what reads many of them."""

import json

import registry
import trainers


def write_run(name, value, *flags, state="finished", steps=3, entry="demo"):
    """A run whose val_loss falls to `value`."""
    config = registry.override(
        registry.get(entry), [f"--exp-name={name}", f"--num-train-steps={steps}", *map(str, flags)]
    )
    run = trainers.Run.of(config)
    run.path.mkdir(parents=True)
    (run.path / "config.json").write_text(registry.to_json(config))
    (run.path / "status.json").write_text(json.dumps({"state": state, "step": steps, "updated": ""}))
    rows = [{"step": step, "loss": 1 / (1 + step), "val_loss": value + steps - step} for step in range(steps + 1)]
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run


def write_group(name, values, *flags, seeds=None):
    return [
        write_run(f"{name}{seed}", value, f"--seed={seed}", "--data.split-seed=0", *flags)
        for seed, value in zip(seeds or range(len(values)), values, strict=True)
    ]
