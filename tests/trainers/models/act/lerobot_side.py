"""What LeRobot makes of a case. It runs in LeRobot's own environment: `python lerobot_side.py WHAT IN OUT`."""

import json
import sys
from unittest import mock

import numpy as np
import torch


def policy(file):
    """The loss, the gradients and the actions of `ACTPolicy`, for the weights and the batch in the file."""
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    given = dict(np.load(file))
    settings = json.loads(given.pop("settings").item())
    given = {name: torch.from_numpy(array) for name, array in given.items()}
    batch = {name: array for name, array in given.items() if not name.startswith("model.")}
    types = {name: FeatureType.VISUAL if "images" in name else FeatureType.STATE for name in batch if "obs" in name}
    # LeRobot divides the L1 error by the steps that count, and the paper by all. These two factors undo that.
    share = 1 - batch["action_is_pad"].float().mean().item()
    config = ACTConfig(
        input_features={name: PolicyFeature(kind, tuple(batch[name].shape[1:])) for name, kind in types.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, tuple(batch["action"].shape[2:]))},
        **settings | {"kl_weight": 10 / share, "pretrained_backbone_weights": None, "device": "cpu", "dropout": 0.0},
    )
    act = ACTPolicy(config)
    missing, unexpected = act.load_state_dict({name: given[name] for name in given.keys() - batch.keys()}, strict=False)
    assert (missing, unexpected) == (["model.vae_encoder_pos_enc"], [])
    with mock.patch("torch.randn_like", return_value=batch["noise"]):
        loss = share * act.train()(batch)[0]
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in act.model.named_parameters()}
    return gradients | {"loss": loss.detach(), "actions": act.predict_action_chunk(batch)}


def dataset(folder):
    """Every seventh frame of a dataset, and its statistics of the actions."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    opened = LeRobotDataset("local/recorded", root=folder, video_backend="pyav")
    frames = [opened[row] for row in range(0, len(opened), 7)]
    return {name: np.stack([frame[name] for frame in frames]) for name in frames[0]} | opened.meta.stats["action"]


if __name__ == "__main__":
    np.savez(sys.argv[3], **{"policy": policy, "dataset": dataset}[sys.argv[1]](sys.argv[2]))
