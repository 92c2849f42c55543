"""Run the scripts of release 0.1.0 on two workloads for which they have no flag. `h100.py` calls it.

    PYTHONPATH=CHECKOUT python benchmarks/release.py team --backend torch    # libero_sft as a team of one
    PYTHONPATH=CHECKOUT python benchmarks/release.py wide --backend torch    # a chunk at flash-vla's shape

Every import below is the release's, so it is the release's code and clock that give the figure.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import attrs

import registry
from trainers import backend as backends
from trainers.cluster.node import LOOPBACK, free_port
from trainers.pi0.inputs import BatchShape
from trainers.sharding import Meeting, Mesh, Team


def team() -> None:
    import step

    alone = step.Training

    def as_worker(config: registry.TrainConfig, card_bytes: int | None) -> step.Training:
        backends.load(config.backend).join(Meeting(LOOPBACK, free_port(LOOPBACK), None), Team())
        on_mesh = functools.partial(backends.Blueprint.from_config, mesh=Mesh.of(config, 1))
        with mock.patch.object(backends.Blueprint, "from_config", on_mesh):
            return alone(config, card_bytes)

    sys.argv += ["--entry=libero_sft", "--cluster.workers=1"]
    with mock.patch.object(step, "Training", as_worker):
        step.main()


def wide() -> None:
    import latency

    config, covering = registry.get("pi05_aloha"), BatchShape.covering

    def whole_prompt(batch: dict, horizon: int) -> BatchShape:
        return attrs.evolve(covering(batch, horizon), prompt_length=batch["tokenized_prompt"].shape[1])

    with (
        mock.patch.object(registry, "get", return_value=config),
        mock.patch.object(BatchShape, "covering", whole_prompt),
    ):
        latency.main()


if __name__ == "__main__":
    sys.path[0] = str(Path(registry.__file__).parents[1] / "benchmarks")
    {"team": team, "wide": wide}[sys.argv.pop(1)]()
