from collections.abc import Sequence

import attrs

import registry
from registry.codegen import literal, variant_source
from trainers.cli.arguments import Parser, read_request


def parser() -> Parser:
    parser = Parser("new", epilog="Any override of `train` may follow. Append the output to your config file.")
    parser.add_argument("name", metavar="NAME", help="the new entry's name")
    parser.add_argument("--from", dest="base", metavar="ENTRY", required=True, help="the entry that it is a variant of")
    parser.add_argument("--description", help="one line for `trainbook list`")
    return parser


def main(args: Sequence[str]) -> None:
    options, rest = parser().parse_known_args(args)
    if options.name in registry.names():
        raise registry.ConfigError(f"A config named {options.name!r} exists already. Choose another name.")
    base, expression = registry.get(options.base), f"registry.get({literal(options.base)})"
    request = read_request([options.base, *rest], "new")
    if request.is_on("tiny"):
        base, expression = registry.tiny(base), f"registry.tiny({expression})"
    variant = attrs.evolve(request.config(), name=options.name, description=options.description or base.description)
    print(variant_source(base, variant, expression))
