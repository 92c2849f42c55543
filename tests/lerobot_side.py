"""What LeRobot makes of a case. It runs in LeRobot's own environment: `python lerobot_side.py WHAT IN OUT`."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

RENAMED = {"top": "c", "wrist": "b"}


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


def answer(folder):
    """The actions of the policy in a folder for the raw observation in `request.npz`, through its own processors."""
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

    act = ACTPolicy.from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(act.config, pretrained_path=folder)
    request = {key: torch.from_numpy(array) for key, array in np.load("request.npz").items()}
    seen = {key: own.permute(2, 0, 1) / 255 if own.ndim == 3 else own.float() for key, own in request.items()}
    return {"actions": after(act.predict_action_chunk(before(seen)))[0]}


def written(folder):
    """Write a small policy with LeRobot's own code, and answer with it."""
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

    inputs = {"observation.state": PolicyFeature(FeatureType.STATE, (3,))}
    inputs |= {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, 32, 48)) for name in ("top", "arm")}
    sizes = {"chunk_size": 4, "n_action_steps": 4, "dim_model": 32, "n_heads": 2, "dim_feedforward": 32}
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (3,))}
    config = ACTConfig(input_features=inputs, output_features=outputs, pretrained_backbone_weights=None, **sizes)
    config.normalization_mapping["ACTION"] = NormalizationMode.MIN_MAX
    pixels = {"mean": torch.tensor([0.485, 0.456, 0.406]), "std": torch.tensor([0.229, 0.224, 0.225])}
    stats = {key: {name: own.view(3, 1, 1) for name, own in pixels.items()} for key in inputs}
    stats["observation.state"] = {"mean": torch.tensor([5.0, 0, -3]), "std": torch.tensor([4.0, 2e-3, 9])}
    stats["action"] = {"min": torch.tensor([-2.0, 1, 0]), "max": torch.tensor([9.0, 2, 0.1])}
    torch.manual_seed(0)
    for part in (ACTPolicy(config), *make_pre_post_processors(config, dataset_stats=stats)):
        part.save_pretrained(folder)
    return answer(folder)


def _shrunk(kind):
    """LeRobot's pi0 or pi05 policy, at the sizes that trainbook calls tiny."""
    module = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")
    whole = module.PaliGemmaForConditionalGenerationWithPiGemma

    def paligemma(config):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 4}
        config.vision_config.update(sizes | {"projection_dim": 64})
        return whole(config=config)

    module.get_gemma_config = lambda _: module.GemmaConfig(64, 2, 128, 2, 1, 16)
    module.PaliGemmaForConditionalGenerationWithPiGemma = paligemma
    return getattr(module, f"{kind.upper()}Policy")


def pi_answers(parent):
    """For each pi0 and pi05 in a folder, its actions for `request.npz`, which also holds the task and the noise."""
    from lerobot.policies.factory import make_pre_post_processors

    policies, given, found = {kind: _shrunk(kind) for kind in ("pi0", "pi05")}, dict(np.load("request.npz")), {}
    task, noise = given.pop("task").item(), torch.from_numpy(given.pop("noise"))[None]
    seen = {key: torch.from_numpy(own) for key, own in given.items()}
    seen = {key: own.permute(2, 0, 1) / 255 if own.ndim == 3 else own.float() for key, own in seen.items()}
    for folder in sorted(Path(parent).iterdir()):
        policy = policies[json.loads((folder / "config.json").read_text())["type"]].from_pretrained(folder)
        before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
        found[folder.name] = after(policy.predict_action_chunk(before(seen | {"task": task}), noise=noise))[0]
    return found


def pi_written(parent):
    """Write a pi0 and a pi05 with LeRobot's own code, and answer with them. The tokenizer is in `tokenizer`."""
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.factory import make_policy_config, make_pre_post_processors

    inputs = {"observation.state": PolicyFeature(FeatureType.STATE, (3,))}
    inputs |= {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, 56, 56)) for name in "cab"}
    own = {"mean": [5.0, 0, -3], "std": [4.0, 2, 9], "q01": [-2.0, 1, -4], "q99": [9.0, 1, 5]}
    stats = {key: {name: torch.tensor(row) for name, row in own.items()} for key in ("observation.state", "action")}
    settings = {"chunk_size": 4, "n_action_steps": 4, "image_resolution": (56, 56), "tokenizer_max_length": 120}
    settings |= {"use_relative_actions": True, "action_feature_names": ["x", "Left_Gripper", "z"], "empty_cameras": 1}
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (3,))}
    for kind in ("pi0", "pi05"):
        torch.manual_seed(0)
        tokenizer = {"text_tokenizer_name": "tokenizer"}
        config = make_policy_config(kind, input_features=dict(inputs), output_features=outputs, **settings, **tokenizer)
        policy, (before, after) = _shrunk(kind)(config), make_pre_post_processors(config, dataset_stats=stats)
        for parameter in policy.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        before.steps[0].rename_map = {f"observation.images.{a}": f"observation.images.{b}" for a, b in RENAMED.items()}
        for part in (policy, before, after):
            part.save_pretrained(Path(parent, kind))
    return pi_answers(parent)


def steered(file):
    """The guided velocity at each of ten Euler steps, under each mask, for a model that always gives `velocity`."""
    from lerobot.configs.types import RTCAttentionSchedule
    from lerobot.policies.rtc.configuration_rtc import RTCConfig
    from lerobot.policies.rtc.modeling_rtc import RTCProcessor

    (x, velocity, left), found = map(torch.from_numpy, np.load(file).values()), {}
    for mask in RTCAttentionSchedule:
        guide = RTCProcessor(RTCConfig(enabled=True, prefix_attention_schedule=mask, execution_horizon=left.shape[1]))
        steps = [guide.denoise_step(x, left, 2, 1 - step / 10, lambda _: velocity) for step in range(10)]
        found[mask.name.lower()] = torch.stack(steps).detach()
    return found


if __name__ == "__main__":
    np.savez(sys.argv[3], **globals()[sys.argv[1]](sys.argv[2]))
