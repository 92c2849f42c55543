"""The command `trainbook train`."""

from registry import ConfigError, overrides
from registry.command_line import Request
from robots.errors import Findings


def main(request: Request, *, dry_run: bool = False) -> None:
    """Train an entry.

    Args:
        dry_run: Only check the config against what is on this machine. Nothing is written.
    """
    from trainers.runs import wandb_agent

    findings = Findings(ConfigError)
    swept = overrides.read_values(wandb_agent.swept_values(), findings, request.switches, request.base)
    config = request.config_to_train(swept)
    findings.raise_if_any()
    from trainers import launch

    if dry_run:
        launch.dry_run(config)
    else:
        launch.train(config)
