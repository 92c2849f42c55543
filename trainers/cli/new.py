"""The command `trainbook new`."""

from typing import Annotated

import attrs
import tyro

import registry
from registry.codegen import literal, variant_source
from registry.command_line import read_request
from trainers.cli.parameters import EntryName, Words

_OF_ONE_RUN = ("exp_name", "run_dir", "sweep", "resume_from", "tags", "notes")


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
        from_: The entry that it is a variant of, or a run or a JSON file whose values it takes.
        description: One line for `trainbook list`.
    """
    if name in registry.names():
        raise registry.ConfigError(f"A config named {name!r} exists already. Choose another name.")
    request = read_request([from_, *overrides], "trainbook new")
    entry, is_tiny = request.base.name, request.is_on("tiny")
    if entry not in registry.names() and entry.endswith(".tiny"):  # a run under --tiny
        entry, is_tiny = entry.removesuffix(".tiny"), True
    if entry in registry.names():
        base, expression = registry.get(entry), f"registry.get({literal(entry)})"
    else:
        base, expression = registry.TrainConfig(name=entry), f"registry.TrainConfig(name={literal(entry)})"
    if is_tiny:
        base, expression = registry.tiny(base), f"registry.tiny({expression})"
    variant = attrs.evolve(request.config(), name=name, description=description or request.base.description)
    if from_ != entry:
        variant = attrs.evolve(variant, **{own: getattr(base, own) for own in _OF_ONE_RUN if own not in request.values})
    print(f"\n{variant_source(base, variant, expression)}")  # the file that it is appended to may lack a last newline
