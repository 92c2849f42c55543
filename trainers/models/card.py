"""What a policy says of itself: to a client, and in the model card of a converted folder."""

import json
from collections.abc import Sequence
from typing import Any

import registry
from trainers.checkpoint.manifest import Link
from trainers.models.interface import PolicySpec


def description(spec: PolicySpec, links: Sequence[Link]) -> dict[str, Any]:
    """`cameras` has each camera that the model reads, with the size to which a client may shrink its pictures."""
    config, robot = spec.config, spec.config.data.robot
    assert robot is not None
    may_crop = bool(config.data.transforms)
    sizes = {slot: None if may_crop else spec.picture_shape(slot) for slot in spec.shape.cameras}
    return {
        "robot": robot.name,
        "joints": [joint.name for joint in robot.actions],
        "state_keys": list(robot.state_keys),
        "state_joints": [joint.name for joint in robot.state],
        "cameras": {own.key: sizes[str(own.slot)] for own in robot.cameras if own.slot in sizes},
        "action_horizon": config.model.action_horizon,
        "fps": robot.control_hz,
        "step": links[-1].get("step") if links else None,
        "fingerprint": registry.fingerprint(config),
    }


def model_card(spec: PolicySpec, links: Sequence[Link]) -> bytes:
    """A README for the Hub. Names stand in JSON, where none can be taken for markup."""
    sections = {"The robot and its requests": description(spec, links), "The runs behind it": links}
    blocks = [f"## {title}\n\n```json\n{json.dumps(own, indent=2)}\n```\n" for title, own in sections.items()]
    return "\n".join(
        ["---\npipeline_tag: robotics\n---\n", "# A robot policy, trained with trainbook\n", *blocks]
    ).encode()
