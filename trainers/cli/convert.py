from collections.abc import Sequence
from pathlib import Path

from trainers.cli.arguments import Parser


def parser() -> Parser:
    parser = Parser("convert")
    parser.add_argument("source", metavar="SRC", help="a checkpoint or run in any layout: a path, gs:// URL or Hub id")
    parser.add_argument("destination", type=Path, metavar="DST", help="a folder that does not exist yet")
    parser.add_argument("--to", required=True, choices=["trainbook", "openpi-torch", "rlinf", "hf"])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: each tensor keeps its own")
    parser.add_argument("--norm-stats", type=Path, metavar="FILE", help="statistics in place of the checkpoint's")
    parser.add_argument("--asset-id", help="the name under which those are kept")
    return parser


def main(args: Sequence[str]) -> None:
    options = parser().parse_args(args)
    from trainers.models.conversion.convert import convert
    from trainers.system import assets, console

    with console.transcript():
        source = assets.resolve(options.source, fetch=True)
        assert source is not None
        stats_file = options.norm_stats and options.norm_stats.expanduser()
        destination = options.destination.expanduser()
        convert(source, destination, options.to, dtype=options.dtype, stats_file=stats_file, asset_id=options.asset_id)
