"""Submits jobs to Slurm. A job saves before its time limit, and queues itself again until its run is finished.

The script is plain shell that `--print` shows. submitit would need a pickle of the job.
"""

import re
import shlex
import shutil
import subprocess
import sys
import time

from robots.errors import UserError
from trainers.studies.launchers.interface import COMMAND, Job, JobState, Launcher
from trainers.studies.launchers.resources import Resources

_SAVE_SECONDS = 300  # before the limit, or a quarter of it if that is less
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED")

_ON_EACH_NODE = """\
export MASTER_ADDR=$(scontrol show hostnames | head -1) WORLD_SIZE=$SLURM_NNODES
command=(srun --cpus-per-task="$SLURM_CPUS_ON_NODE" bash -c 'RANK=$SLURM_NODEID exec "$@"' bash "${command[@]}")"""

_RUN = """\
saved() { ls "$job/.." | grep -x '[0-9]*'; }
before=$(saved)
"${command[@]}" &
child=$!
trap 'late=1; kill -USR1 $child' USR1
trap 'cancelled=1; kill -TERM $child' TERM
while kill -0 $child 2>/dev/null; do wait $child; done
wait $child
status=$?

# The time limit is near, and the run has saved. Other nodes pass any signal on as SIGTERM, which gives 143.
if [[ $late && ! $cancelled && $status =~ ^(138|143)$ ]]; then
  if [[ $(saved) == "$before" ]]; then echo >>"$job/fruitless"; else : >"$job/fruitless"; fi
  if (($(wc -l <"$job/fruitless") < 3)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Three jobs in a row have saved no step. Submit the run again with a longer --time."
  fi
fi
exit $status
"""


class Slurm(Launcher):
    """Jobs go on when the submitting process ends. Its environment travels with them."""

    detaches = True
    poll_seconds = 2.0

    def __init__(self, resources: Resources, parallel: int = 1) -> None:
        super().__init__(resources, parallel)
        self._queue: dict[str, str] = {}
        self._asked_at = -float("inf")

    def script(self, job: Job) -> str:
        own, margin = self.resources, min(_SAVE_SECONDS, (self.resources.seconds or 10**6) // 4)
        options = {
            "job-name": job.name,
            "output": str(job.log).replace("%", "%%"),
            "open-mode": "append",
            "signal": f"B:USR1@{max(1, margin)}",
            "nodes": own.nodes or 1,
            "ntasks-per-node": 1,
            "gpus-per-node": own.gpus or None,
            "cpus-per-task": own.cpus,
            "mem": own.memory,
            "time": own.time,
            "partition": own.partition,
            "account": own.account,
        }
        extra = [text.removeprefix("--").partition("=") for text in own.sbatch]
        lines = [
            "#!/bin/bash",
            "#SBATCH --requeue",
            *(_directive(name, str(value)) for name, value in options.items() if value is not None),
            *(_directive(name, value if equals else None) for name, equals, value in extra),
            "",
            "set -e",
            *own.setup,
            f"cd {shlex.quote(str(job.directory))}",
            "set +eu",
            *(f"export {name}={shlex.quote(value)}" for name, value in job.environment.items()),
            f"job={shlex.quote(str(job.folder))} late= cancelled=",
            f"command=({shlex.join([sys.executable, *COMMAND, *job.words])})",
            _ON_EACH_NODE if (own.nodes or 1) > 1 else "unset RANK WORLD_SIZE",
        ]
        return "\n".join([*lines, "", _RUN])

    def check(self, job: Job) -> None:
        _ask("sbatch", "--test-only", script=self.script(job))

    def submit(self, job: Job) -> str:
        (job.folder / "fruitless").unlink(missing_ok=True)
        (file := job.folder / "script.sh").write_text(self.script(job), errors="surrogateescape")
        job_id = _ask("sbatch", "--parsable", str(file)).strip().partition(";")[0]
        self._queue[job_id] = "PENDING"
        return job_id

    def state(self, job_id: str) -> JobState:
        if time.monotonic() - self._asked_at > self.poll_seconds:
            listed = _ask("squeue", "--noheader", "--all", "--format=%A %T").splitlines()
            self._queue, self._asked_at = dict(line.split()[:2] for line in listed), time.monotonic()
        return "ended" if job_id not in self._queue else "waiting" if self._queue[job_id] in _WAITING else "running"

    def cancel(self, job_id: str, signal: int) -> None:
        self._asked_at = -float("inf")
        if (state := self.state(job_id)) != "ended":
            is_busy = state == "running" and self._queue[job_id] == "RUNNING"
            _ask("scancel", *(("--batch", "--signal=TERM") if is_busy else ()), "--", job_id)


def _directive(name: str, value: str | None) -> str:
    if not re.fullmatch(r"[a-z][a-z-]*", name) or not (value or "").isprintable():
        raise UserError(
            f"Slurm cannot be given the option {name!r} with {value!r}. Write it on one line, as NAME=VALUE."
        )
    if value is not None and not re.fullmatch(r"[\w.,:@%/+=-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH --{name}" + ("" if value is None else f"={value}")


def _ask(program: str, *arguments: str, script: str = "") -> str:
    if not shutil.which(program):
        raise UserError(f"{program} is not installed here. Run this on a machine of the Slurm cluster.")
    done = subprocess.run([program, *arguments], input=script, capture_output=True, errors="surrogateescape")
    if done.returncode:
        raise UserError(f"{program} has failed: {' '.join(done.stderr.split())}")
    return done.stdout
