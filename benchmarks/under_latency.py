"""Trains a small pi0 in `latency_task.py`, and prints its success under latency with each way of chunking.

python benchmarks/under_latency.py /scratch/latency
"""

import contextlib
import os
from pathlib import Path

import tyro

import registry
import trainers

WAYS = {
    "Waiting": ("plain", {"chunking": "wait"}),
    "Switching": ("plain", {"chunking": "switch"}),
    "Guidance": ("plain", {"chunking": "real-time"}),
    "Guidance without the Jacobian": ("plain", {"chunking": "real-time", "guidance_without_jacobian": True}),
    "Trained with prefixes": ("prefixes", {"chunking": "real-time"}),
}


def main(folder: Path, /, delays: tuple[int, ...] = (0, 2, 4, 6), episodes: int = 200) -> None:
    """Each cell has the success with its 95% interval, the seconds that a success takes, and the mean jump."""
    os.environ["TRAINBOOK_CONFIGS"] = str(Path(__file__).absolute().with_name("latency_task.py"))
    folder.mkdir(parents=True, exist_ok=True)
    lines = [["", *(f"Delay {delay}" for delay in delays)], ["---"] * (1 + len(delays))]
    with contextlib.chdir(folder):
        for name, delay in (("plain", None), ("prefixes", max(delays))):
            flags = [f"--exp-name={name}", f"--model.max-delay={delay}", "--resume-or-start"]
            trainers.train(registry.override(registry.get("swerve"), flags))
        for title, (name, options) in WAYS.items():
            shared = {"sim": "swerve", "backend": "torch", "trials": episodes, "videos": 0, "actions_per_call": 6}
            reports = [trainers.evaluate(f"swerve/{name}", delay_steps=own, **shared, **options) for own in delays]
            lines.append([title, *map(cell, reports)])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def cell(report: dict) -> str:
    (low, high), seconds = report["interval"], report["seconds_to_success"] or float("nan")
    rate = f"{report['success_rate']:.0%} ({100 * low:.0f} to {100 * high:.0f})"
    return f"{rate}, {seconds:.1f} s, {report['mean_jump']:.3f}"


if __name__ == "__main__":
    tyro.cli(main)
