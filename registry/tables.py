"""Tables as HTML, Markdown and CSV, in which a user's text stays text."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

Rows = Iterable[Sequence[Any]]


def as_html(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "".join(f'<{tag} style="text-align: left">{html.escape(str(cell))}</{tag}>' for cell in cells)

    body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in rows)
    return f"<table><thead><tr>{line(header, 'th')}</tr></thead><tbody>{body}</tbody></table>"


def as_markdown(header: Sequence[str], rows: Rows) -> str:
    lines = [[*map(in_markdown, header)], ["---"] * len(header), *([*map(in_markdown, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def in_markdown(text: Any) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$@#!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))


def as_csv(header: Sequence[str], rows: Rows) -> str:
    """A text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    csv.writer(file := io.StringIO(), lineterminator="\n").writerows([*map(cell, row)] for row in (header, *rows))
    return file.getvalue()
