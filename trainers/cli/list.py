from collections.abc import Sequence

import registry
from trainers.cli.arguments import Parser
from trainers.cli.output import print_json, print_table


def parser() -> Parser:
    return Parser("list", formats=["json"])


def main(args: Sequence[str]) -> None:
    options = parser().parse_args(args)
    rows = [_row(registry.get(name)) for name in registry.names()]
    if options.format == "json":
        print_json(rows)
    else:
        print_table(
            list(rows[0]),
            [
                [(text or "(the dataset's)" * (key == "robot")).partition("\n")[0] for key, text in row.items()]
                for row in rows
            ],
        )


def _row(config: registry.TrainConfig) -> dict[str, str | None]:
    lora = "lora" in config.model.paligemma_variant + config.model.action_expert_variant
    return {
        "name": config.name,
        "model": ("pi0.5" if config.model.pi05 else "pi0") + " LoRA" * lora,
        "robot": config.data.robot.name if config.data.robot else None,
        "backend": config.backend,
        "description": config.description,
    }
