import argparse
import os
from collections.abc import Sequence

from robots.errors import UserError
from trainers.cli import policy_options
from trainers.cli.arguments import Parser, positive

_KEY_VARIABLE = "TRAINBOOK_API_KEY"


def parser() -> Parser:
    parser = Parser("serve", epilog=policy_options.EPILOG)
    policy_options.add_to(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only; 0.0.0.0 is every network")
    parser.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--api-key", help=f"require this of clients; {_KEY_VARIABLE} keeps it out of `ps`")
    parser.add_argument("--max-message-mb", type=positive, default=64, metavar="N", help="default: 64")
    return parser


def main(args: Sequence[str]) -> None:
    options = policy_options.parse(parser(), args)
    key = os.environ.get(_KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise UserError(f"The API key must be printable ASCII, and not empty. Mend --api-key or {_KEY_VARIABLE}.")
    from trainers.inference.serving.server import Server, reserve
    from trainers.system import console

    with console.transcript(keep=False), reserve(options.host, options.port) as address:
        policy = policy_options.load(options, *policy_options.find(options))
        Server(policy, api_key=key, max_message_bytes=options.max_message_mb * 2**20).run(address)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)
