from collections.abc import Sequence

from registry import ConfigError, overrides
from robots.errors import Findings
from trainers.cli.arguments import read_request
from trainers.runs import wandb_agent

SWITCHES = {"dry_run": "Only check the config against what is on this machine. Nothing is written."}


def main(args: Sequence[str]) -> None:
    request, findings = read_request(args, "train", SWITCHES), Findings(ConfigError)
    swept = overrides.read_values(wandb_agent.swept_values(), findings, request.switches)
    config = request.config(swept)
    findings.raise_if_any()
    from trainers import launch

    if request.is_on("dry_run"):
        launch.dry_run(config)
    else:
        launch.train(config)
