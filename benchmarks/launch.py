"""Launch `train pi05_libero` twice at batch 32, and time the second: until its first step, and from then on.

    python benchmarks/launch.py /scratch --backend jax

The folder gets the stand-ins of `stand_ins.py`, and TMPDIR must have room for a checkpoint, though none is written. The
frame cache is off, so every picture is decoded from video. Any override of `train` is accepted.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stand_ins

from robots.files import new_folder
from trainers.runs.run import METRICS

UNTIMED, TIMED, BATCH = 4, 30, 32


def rows_of_launch(arguments: list[str], count: int) -> list[dict]:
    """The first rows of metrics of `train`, with the seconds since the launch at which they appeared."""
    with tempfile.TemporaryDirectory() as scratch:
        run, rows, start = Path(scratch) / "run", [], time.perf_counter()
        command = [sys.executable, "-m", "trainers.cli", "train", *arguments, f"--run-dir={run}", "--no-wandb-enabled"]
        process = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
        try:
            while len(rows) < count:
                if process.poll() is not None:
                    sys.exit(f"The launch ended with status {process.returncode}.")
                lines = (run / METRICS).read_text().split("\n")[:-1] if (run / METRICS).exists() else []
                rows += [json.loads(line) | {"at": time.perf_counter() - start} for line in lines[len(rows) :]]
                time.sleep(0.02)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # any other signal would have it save
                process.wait()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    options, overrides = parser.parse_known_args()
    folder = options.folder.absolute() / "stand-ins"
    os.environ |= {"OPENPI_DATA_HOME": str(folder / "openpi"), "HF_LEROBOT_HOME": str(folder / "lerobot")}
    if not folder.exists():
        with new_folder(folder) as draft:
            stand_ins.write_all(draft / "openpi", draft / "lerobot")

    arguments = ["pi05_libero", f"--batch-size={BATCH}", "--log-interval=1", "--frame-cache-gb=0"]
    arguments += ["--num-train-steps=1000", f"--assets-base-dir={folder / 'assets'}", *overrides]
    rows_of_launch(arguments, 2)
    rows = rows_of_launch(arguments, UNTIMED + TIMED)
    seconds = rows[-1]["at"] - rows[UNTIMED - 1]["at"]
    report = {
        "seconds_to_first_step": rows[0]["at"],
        "samples_per_second": BATCH * TIMED / seconds,
        "share_waiting": sum(row["data_wait_seconds"] for row in rows[UNTIMED:]) / seconds,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
