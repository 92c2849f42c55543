"""The command `trainbook fetch`."""

from registry.command_line import Request


def main(request: Request) -> None:
    """Download all that an entry needs, for use without a network."""
    from trainers.launch.staging import fetch

    fetch(request.config())
