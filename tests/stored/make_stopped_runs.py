"""Makes `stopped_runs.tar.xz`, and in `finished/` the record of each of its runs once it has gone on to the end.

The archive stands for what users of release 0.1.0 (commit 82262ef) have on their disks, so only that release may make
it. In its checkout, with `tests/golden` and this file copied in, run `python -m tests.stored.make_stopped_runs`.
"""

import contextlib
import json
import os
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import tests.conftest  # noqa: F401  # for the environment in which the tests run
import trainers
from tests.golden.records import one_thread, write_record
from tests.helpers import outcome, tiny
from trainers.errors import Stopped
from trainers.loop import Loop

HERE = Path(__file__).parent

# Most weights are frozen, which keeps Adam's moments small and lets the archive hold those weights once.
FROZEN = ("--model.freeze", "vision", "language_model", "action_expert")
IMITATE = ("--batch-size=4", "--model.action-horizon=4", "--data.val-fraction=0.2", "--algorithm.val-samples=4")
PI05 = ("libero_sft_lora", *IMITATE, *FROZEN, "--model.action-dim=8", "--ema-decay=0.9")
ADAPTERS = ("--model.paligemma-variant=tiny_lora", "--model.action-expert-variant=tiny_lora")
RUNS = {
    "pi05_jax": (*PI05, "--backend=jax"),
    "pi05_torch": PI05,
    "pi0_fast": ("pi0_fast_libero_low_mem_finetune", *IMITATE, *FROZEN[:-1]),
    "grpo": ("qwen3_4b_grpo_gsm8k", "--model.lora-rank=4", "--algorithm.kl-coef=0.1"),
    "robot_grpo": ("libero_spatial_grpo_pi05", *ADAPTERS, *FROZEN, "--model.action-dim=8"),
}
# The stop comes between two rows of metrics, so the checkpoint holds the sums of an unfinished row.
STEPS, STOP = ("--num-train-steps=6", "--log-interval=2"), 3


def stop_halfway(config):
    take_step = Loop._take_step

    def signalled(loop):
        metrics = take_step(loop)
        if loop.step == STOP:
            signal.raise_signal(signal.SIGTERM)
        return metrics

    with mock.patch.object(Loop, "_take_step", signalled), contextlib.suppress(Stopped):
        trainers.train(config)
    run = trainers.Run(config.run_dir)
    assert (run.state, run.steps) == ("stopped", [STOP])
    return run


def scrub(run):
    """Leaves out what describes the machine."""
    shutil.rmtree(run.path / "tensorboard")
    (run.path / "train.log").unlink()
    (run.path / ".lock").write_text("")
    file = run.path / "provenance.json"
    provenance = json.loads(file.read_text().replace(str(Path.cwd()), "."))
    provenance["launches"][0] |= {"command": ["train"], "host": "host", "platform": "Linux", "packages": {}}
    file.write_text(json.dumps(provenance, indent=2))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tarfile.open(HERE / "stopped_runs.tar.xz", "w:xz", preset=9) as archive:
        for name, flags in RUNS.items():
            straight = trainers.train(tiny(*flags, *STEPS, f"--run-dir={name}_straight"))
            stopped = stop_halfway(tiny(*flags, *STEPS, f"--run-dir={name}"))
            scrub(stopped)
            archive.add(name, filter=without_owner)
            resumed = trainers.train(tiny(*flags, *STEPS, f"--run-dir={name}", "--resume"))
            assert outcome(resumed) == outcome(straight)
            write_record(resumed, HERE / "finished" / f"{name}.json")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), one_thread():
        os.environ["XDG_CACHE_HOME"] = str(Path.cwd() / "cache")
        main()
