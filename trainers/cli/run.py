"""The command `trainbook run`."""

import logging

from registry.command_line import Request
from trainers.studies.launchers import Resources, named

log = logging.getLogger(__name__)


def main(request: Request, *, resources: Resources, dry_run: bool = False) -> None:
    """Train an entry and the entries that it starts from, as far as they are missing or stale, and evaluate it.

    Args:
        dry_run: Only check the stages, and say what would be trained.
    """
    from trainers.runs import evaluations
    from trainers.studies import pipeline
    from trainers.system import console

    resources, configs = resources.resolved("local"), pipeline.stages(request)
    with console.transcript(), named(str(resources.launcher))(resources) as launcher:
        last = pipeline.run(configs, launcher, dry_run=dry_run)
        for record in evaluations.of(last):
            log.info("%s at step %d: %s", record["metric"], record["step"], record["value"])
