"""Time `train act_aloha_sim_transfer_cube` beside LeRobot's ACT training step, at batch 8 with one camera of 480x640.

    python benchmarks/act.py trainbook lerobot lerobot-bfloat16 lerobot-compiled --peer-python PYTHON

Run that entry once before, so that its data and the frame cache are there. trainbook is timed as a whole command, from
its rows of metrics, and takes any override of `train`. LeRobot is spared its data path: its batches are on the device.
"""

import argparse
import json
import os
import subprocess
import time

PEERS = ("lerobot", "lerobot-bfloat16", "lerobot-compiled")
BATCH, STEPS_A_ROW, UNTIMED_ROWS, TIMED_ROWS = 8, 100, 2, 8


def trainbook(overrides: list[str]) -> dict:
    from launch import rows_of_launch

    flags = ["--algorithm.simulator=None", "--data.val-fraction=0", f"--log-interval={STEPS_A_ROW}", *overrides]
    first, *_, last = rows_of_launch(["act_aloha_sim_transfer_cube", *flags], UNTIMED_ROWS + TIMED_ROWS)[
        UNTIMED_ROWS - 1 :
    ]
    return {"steps_per_second": (last["step"] - first["step"]) / (last["at"] - first["at"])}


def lerobot(variant: str, steps: int) -> dict:
    """The work of `lerobot-train`'s `update_policy`, under its settings. The compiled variant is bfloat16 too."""
    import torch
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = {
        "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, 480, 640)),
        "observation.state": PolicyFeature(FeatureType.STATE, (14,)),
    }
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (14,))}
    config = ACTConfig(input_features=inputs, output_features=outputs, pretrained_backbone_weights=None, device=device)
    policy, preset = ACTPolicy(config).to(device).train(), config.get_optimizer_preset()
    optimizer = preset.build(policy.get_optim_params())
    if variant == "lerobot-compiled":  # by parts, as the whole stacks 300 tokens one by one, and takes minutes
        for part in ("backbone", "vae_encoder", "encoder", "decoder"):
            getattr(policy.model, part).compile()
    shapes = {name: feature.shape for name, feature in inputs.items()} | {"action": (config.chunk_size, 14)}
    unpadded = {"action_is_pad": torch.zeros(BATCH, config.chunk_size, dtype=torch.bool, device=device)}
    batches = [
        {key: torch.randn(BATCH, *own, device=device) for key, own in shapes.items()} | unpadded for _ in range(2)
    ]

    def seconds_of(count: int) -> float:
        start = time.perf_counter()
        for step in range(count):
            with torch.autocast(device, torch.bfloat16, enabled=variant != "lerobot"):
                loss, _ = policy(batches[step % 2])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), preset.grad_clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            loss.item(), norm.item()
        return time.perf_counter() - start

    seconds_of(1 + steps // 10)
    return {"steps_per_second": steps / seconds_of(steps)}


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contenders", nargs="+", choices=["trainbook", *PEERS])
    parser.add_argument("--peer-python", help="an interpreter that has lerobot, if this one does not")
    parser.add_argument("--peer-steps", type=int, default=100)
    options, overrides = parser.parse_known_args()
    for name in options.contenders:
        if name in PEERS and options.peer_python:
            subprocess.run([options.peer_python, __file__, name, f"--peer-steps={options.peer_steps}"], check=True)
        else:
            result = lerobot(name, options.peer_steps) if name in PEERS else trainbook(overrides)
            print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()
