"""The command `trainbook new`."""

from typing import Annotated

import attrs
import tyro

import registry
from registry.codegen import literal, variant_source
from registry.command_line import read_request
from trainers.cli.parameters import EntryName, Words


def main(
    name: str,
    /,
    *,
    from_: Annotated[EntryName, tyro.conf.arg(name="from")],
    description: str | None = None,
    overrides: Words,
) -> None:
    """Print a variant of an entry as Python.

    Any override of `train` may follow. Append the output to your config file.

    Args:
        name: The new entry's name.
        from_: The entry that it is a variant of.
        description: One line for `trainbook list`.
    """
    if name in registry.names():
        raise registry.ConfigError(f"A config named {name!r} exists already. Choose another name.")
    base, expression = registry.get(from_), f"registry.get({literal(from_)})"
    request = read_request([from_, *overrides], "trainbook new")
    if request.is_on("tiny"):
        base, expression = registry.tiny(base), f"registry.tiny({expression})"
    variant = attrs.evolve(request.config(), name=name, description=description or base.description)
    print(f"\n{variant_source(base, variant, expression)}")  # the file that it is appended to may lack a last newline
