"""The command `trainbook show`."""

import registry
from registry.command_line import Request
from registry.serialization import DERIVED
from trainers.cli.output import print_json, styled, value_text
from trainers.cli.parameters import Format


def main(request: Request, *, format: Format = "text") -> None:
    """Show an entry's values, and the sizes that follow from them.

    Args:
        format: Either text, or json for a file that `train` can read.
    """
    from trainers.launch.summary import summarize

    config = request.config()
    derived = summarize(config)
    if format == "json":
        print_json(registry.to_dict(config) | {DERIVED: derived.values})
        return
    print(*(f"{path}: {value_text(value)}" for path, value in registry.flatten(config).items()), sep="\n")
    print(styled("\nWhat follows", "bold"))
    for label, text in derived.lines.items():
        print(f"{label + ':':20}{text}")
