"""What a policy says of itself: to a client, and in the model card of a converted folder."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import registry
from registry.schema import RobotConfig
from trainers.checkpoint.manifest import Link


def description(
    config: RobotConfig, sizes: Mapping[str, tuple[int, int] | None], links: Sequence[Link]
) -> dict[str, Any]:
    """`sizes` has each camera slot that the model reads, with the size to which a client may shrink its pictures."""
    robot = config.data.robot
    assert robot is not None
    is_plain = not config.data.transforms  # which may crop a picture first
    return {
        "robot": robot.name,
        "joints": [joint.name for joint in robot.actions],
        "state_keys": list(robot.state_keys),
        "state_joints": [joint.name for joint in robot.state],
        "cameras": {own.key: sizes[str(own.slot)] if is_plain else None for own in robot.cameras if own.slot in sizes},
        "action_horizon": config.model.action_horizon,
        "fps": robot.control_hz,
        "step": links[-1].get("step") if links else None,
        "fingerprint": registry.fingerprint(config),
    }


def model_card(origin: Mapping[str, Any], links: Sequence[Link]) -> bytes:
    """A README for the Hub. Names stand in JSON, where none can be taken for markup."""
    config: Any = registry.from_dict(origin["config"])
    side = getattr(config.model, "image_size", None)
    sizes = dict.fromkeys(origin["batch_shape"]["cameras"], side and (side, side))
    sections = {"The robot and its requests": description(config, sizes, links), "The runs behind it": links}
    blocks = [f"## {title}\n\n```json\n{json.dumps(own, indent=2)}\n```\n" for title, own in sections.items()]
    return "\n".join(
        ["---\npipeline_tag: robotics\n---\n", "# A robot policy, trained with trainbook\n", *blocks]
    ).encode()
