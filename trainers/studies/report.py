"""Writes a comparison, with all that a colleague needs to check it, as one HTML file that needs no network."""

import base64
import datetime
import html
import mimetypes
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from robots.errors import UserError
from robots.files import write_bytes
from trainers.checkpoint import lineage
from trainers.runs.run import EVALUATIONS
from trainers.studies.comparison import Comparison
from trainers.studies.listing import RESULTS, Runs, Summary, shown
from trainers.studies.plots import COLOURS
from trainers.system import extras

_MEDIA_BYTES = 2**25  # of videos and plots in one report


def write(comparison: Comparison, file: Path, title: str) -> None:
    jinja, plotly = extras.load("jinja2", "studies"), extras.load("plotly.offline", "studies")
    groups, room = comparison.members, [_MEDIA_BYTES]
    runs = Runs([own for group in groups for own in group.runs])
    metrics = list(dict.fromkeys((comparison.metric, *RESULTS)))
    curves = [group.curves(metrics) for group in groups]
    colours = {group.label: COLOURS[number % len(COLOURS)] for number, group in enumerate(groups)}
    # Plotly reads a trace's name as HTML.
    charts: list[dict[str, Any]] = [
        {
            "metric": metric,
            "lines": [
                {
                    "name": html.escape(group.label, quote=False),
                    "colour": colours[group.label],
                    "steps": list(own[metric]),
                    "values": list(own[metric].values()),
                }
                for group, own in zip(groups, curves, strict=True)
                if own[metric]
            ],
        }
        for metric in metrics
        if any(own[metric] for own in curves)
    ]
    environment = jinja.Environment(autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        title=title,
        date=datetime.date.today().isoformat(),
        comparison=comparison,
        warnings=dict.fromkeys((*comparison.warnings, *runs.warnings([chart["metric"] for chart in charts]))),
        colours=colours,
        charts=charts,
        runs=[_run(own, group.label, comparison.metric, room) for group in groups for own in group.runs],
        shown=shown,
        plotly=plotly.get_plotlyjs(),
    )
    write_bytes(file, page.encode(errors="backslashreplace"))


def _run(own: Summary, label: str, metric: str, room: list[int]) -> dict[str, Any]:
    try:
        links = lineage.of(own.run.checkpoint) if own.run.checkpoint else []
    except UserError:
        links = []
    files = sorted((own.run.path / EVALUATIONS).rglob("*"))
    films = [file for file in files if file.suffix == ".mp4"] or list(own.run.path.glob("rollouts.mp4"))
    run_dir = ["--run-dir=None"] * bool(own.values["run_dir"])
    code = [
        f"--{path.replace('_', '-')}={own.values[path]}" for path in ["algorithm.reward_file"] if own.values.get(path)
    ]
    return {
        "summary": own,
        "group": label,
        "result": own.result(metric),
        "lineage": links,
        "media": list(_media([*films, *(file for file in files if file.suffix == ".png")], own.run.path, room)),
        "command": shlex.join(
            ["train", str(own.run.path / "config.json"), f"--exp-name={own.run.path.name}-again", *run_dir, *code]
        ),
    }


def _media(files: Sequence[Path], root: Path, room: list[int]) -> Iterator[dict[str, Any]]:
    """Each file as a data URL. Once the report has no `room` left, a file is only named."""
    for file in files:
        url = None
        if (size := file.stat().st_size) <= room[0]:
            room[0] -= size
            url = f"data:{mimetypes.guess_type(file)[0]};base64,{base64.b64encode(file.read_bytes()).decode()}"
        yield {"name": file.relative_to(root).as_posix(), "url": url, "is_video": file.suffix == ".mp4"}
