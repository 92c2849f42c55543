"""The command `trainbook submit`."""

import contextlib
import sys

from registry.command_line import Request
from robots.errors import UserError, printable
from trainers.studies.launchers import Resources


def main(request: Request, *, resources: Resources, print: bool = False) -> None:
    """Check an entry here, freeze its config and your code, and queue it on Slurm.

    Args:
        print: Show the job's script, and submit nothing.
    """
    from trainers.studies import jobs
    from trainers.studies.launchers.slurm import Slurm
    from trainers.system import console

    if (resources := resources.resolved("slurm")).launcher != "slurm":
        raise UserError("Only Slurm keeps a job once this command has ended. Use `train`, or pass --launcher slurm.")
    config, launcher = jobs.for_devices(request.config_to_train(), resources), Slurm(resources)
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        jobs.check(config, launcher)
    if print:
        sys.stdout.write(launcher.script(jobs.training(config, {})))
        return
    launcher.check(jobs.training(config, {}))
    job = jobs.training(config, jobs.freeze_code([config]))
    sys.stdout.write(printable(f"Submitted job {jobs.submit(launcher, job, config)}. Its output: {job.log}") + "\n")
