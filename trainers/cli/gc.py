"""The command `trainbook gc`."""

import re
from pathlib import Path
from typing import Literal

from robots.errors import UserError
from trainers.cli.output import print_json, print_table, size_text
from trainers.cli.parameters import Format

_UNITS = {"s": 1, "h": 3600, "d": 86400, "": 86400, "w": 7 * 86400}


def main(
    patterns: tuple[str, ...] = (),
    /,
    *,
    older_than: str = "30d",
    drop: Literal["optimizer", "checkpoints"] = "optimizer",
    unfinished: bool = False,
    yes: bool = False,
    checkpoint_base_dir: Path = Path("checkpoints"),
    format: Format = "text",
) -> None:
    """Plan which old checkpoints lose their optimizer state or go, and do that with --yes.

    It never touches a live run, a tagged, best or parent checkpoint, or a folder with files that are not trainbook's.

    Args:
        patterns: The runs, as for `trainbook runs`. The default is all.
        older_than: The least age of a checkpoint, such as 12h, 30d or 8w.
        drop: Without its optimizer state a checkpoint can be served and fine-tuned, and not resumed.
        unfinished: Take even the newest checkpoint of a run that could be resumed.
        yes: Carry the plan out.
        checkpoint_base_dir: The folder in which runs are looked for.
    """
    from trainers.studies import cleaning, listing

    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?)([shdw]?)", older_than)):
        raise UserError(f"--older-than cannot be {older_than!r}. Write it as 12h, 30d or 8w.")
    chosen, every = (listing.runs(*own, checkpoint_base_dir=checkpoint_base_dir).summaries for own in (patterns, ()))
    whole = drop == "checkpoints"
    items = cleaning.plan(chosen, every, float(age[1]) * _UNITS[age[2]], whole=whole, unfinished=unfinished)
    going = [item for item in items if not item.kept]
    if format == "text" and items:
        action = "remove" if whole else "drop the optimizer state"
        print_table(
            ["checkpoint", "size", "plan"],
            [
                [
                    f"{own.summary.name}/{own.folder.name}",
                    size_text(own.bytes),
                    f"keep: {own.kept}" if own.kept else action,
                ]
                for own in items
            ],
        )
    for item in going if yes else ():
        cleaning.carry_out(item, whole=whole)
    freed = sum(item.bytes for item in going)
    if format == "json":
        plan = [{"path": str(item.folder), "bytes": item.bytes, "kept": item.kept} for item in items]
        print_json({"drop": drop, "done": yes, "bytes": freed, "checkpoints": plan})
    elif going:
        print(f"Freed {size_text(freed)}." if yes else f"This would free {size_text(freed)}. Pass --yes to do it.")
    else:
        print(f"Nothing that is older than {older_than} can go.")
