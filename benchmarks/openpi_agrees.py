"""Train two steps on Torch, and have openpi's own policy open the checkpoint and answer the same request.

    python benchmarks/openpi_agrees.py --peer-python PYTHON /scratch

PYTHON has `rlinf-openpi`. The model is the smallest that openpi builds: its `dummy` transformers with the whole vision
tower and vocabulary. The tokenizer is a stand-in, which is put where openpi looks, so that nothing is downloaded.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from stand_ins import write_tokenizer

import registry
import trainers

_PEER = """
import dataclasses, sys
import jax.numpy as jnp, numpy as np
from openpi.models import model
from openpi.policies import policy_config
from openpi.training import config

checkpoint, exchange = sys.argv[1:]
entry = config.get_config("pi05_libero")
small = dataclasses.replace(entry.model, paligemma_variant="dummy", action_expert_variant="dummy", dtype="float32")
entry = dataclasses.replace(entry, model=small, data=dataclasses.replace(entry.data, repo_id="generated"))
# Its policy rounds the weights to bfloat16 as it loads them, which would hide a small disagreement.
restore = model.restore_params
model.restore_params = lambda path, dtype: restore(path, dtype=jnp.float32)
request = dict(np.load(exchange))
noise, request["prompt"] = request.pop("noise"), request["prompt"].item()
policy = policy_config.create_trained_policy(entry, checkpoint)
np.savez(exchange, actions=policy.infer(request, noise=noise)["actions"])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", help="a folder with 8 GB of room")
    parser.add_argument("--peer-python", required=True)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        write_tokenizer(tokenizer := Path(scratch, "big_vision/paligemma_tokenizer.model"))
        model = {"paligemma_variant": "dummy", "action_expert_variant": "dummy", "vision_variant": "so400m"}
        model |= {"image_size": 224, "max_token_len": 200, "tokenizer": str(tokenizer), "freeze": ["vision"]}
        values = {f"model.{name}": value for name, value in model.items()}
        values |= {"backend": "torch", "batch_size": 1, "num_train_steps": 2, "weight_loader.allow_random": True}
        values |= {"lr_schedule.peak_lr": 0.02, "run_dir": f"{scratch}/run", "assets_base_dir": scratch}
        base = registry.tiny(registry.get("pi05_libero"))
        run = trainers.train(registry.with_values(base, values | {"wandb_enabled": False, "num_workers": 0}))

        request = {
            "observation/state": rng.random(8),
            "observation/image": rng.integers(0, 256, (256, 256, 3), np.uint8),
            "observation/wrist_image": rng.integers(0, 256, (256, 256, 3), np.uint8),
            "prompt": "pick up the bowl",
        }
        noise, policy = rng.standard_normal((10, 32), np.float32), trainers.load_policy(run, "torch")
        ours = policy.infer(request, noise=noise)["actions"]
        blind = policy.infer(request | {"observation/image": np.zeros((8, 8, 3), np.uint8)}, noise=noise)["actions"]

        np.savez(exchange := Path(scratch, "exchange.npz"), noise=noise, **request)
        environment = os.environ | {"OPENPI_DATA_HOME": scratch, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
        subprocess.run([options.peer_python, "-I", "-c", _PEER, run.checkpoint, exchange], env=environment, check=True)
        theirs = np.load(exchange)["actions"]
    sizes = {"largest_action": ours, "largest_difference": ours - theirs, "effect_of_a_camera": ours - blind}
    print(json.dumps({name: float(np.abs(values).max()) for name, values in sizes.items()}))


if __name__ == "__main__":
    main()
