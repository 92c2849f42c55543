"""The command `trainbook list`."""

import attrs

import registry
from robots import catalog
from trainers.cli.output import print_json, print_table
from trainers.cli.parameters import Format


def main(*, robots: bool = False, format: Format = "text") -> None:
    """List the entries.

    Args:
        robots: List the robots instead.
    """
    if robots:
        _list_robots(format)
        return
    rows = [_row(registry.get(name)) for name in registry.names()]
    if format == "json":
        print_json(rows)
    else:
        print_table(
            list(rows[0]),
            [
                [(text or "(the dataset's)" * (key == "robot")).partition("\n")[0] for key, text in row.items()]
                for row in rows
            ],
        )


def _list_robots(format: str) -> None:
    registry.lookup.load_user_configs()
    robots = [catalog.get(name) for name in catalog.names()]
    if format == "json":
        print_json([attrs.asdict(robot) for robot in robots])
        return
    print_table(
        ["name", "asset id", "Hz", "state", "actions", "action joints"],
        [
            [
                robot.name,
                robot.asset_id or "-",
                f"{robot.control_hz:g}",
                str(len(robot.state)),
                str(len(robot.actions)),
                " ".join(joint.name for joint in robot.actions),
            ]
            for robot in robots
        ],
    )


def _row(config: registry.TrainConfig) -> dict[str, str | None]:
    model, robot = config.model, getattr(config.data, "robot", None)
    return {
        "name": config.name,
        "model": model.title + " LoRA" * model.has_adapters,
        "robot": robot.name if robot else "-" if config.trains_language else None,
        "backend": config.backend,
        "description": config.description,
    }
