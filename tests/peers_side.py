"""Writes tests/reference/rl/vectors.npz from RLinf's and verl's own functions.

    pip install --no-deps --target PEERS rlinf==0.3.0 verl==0.9.1
    python tests/peers_side.py PEERS

Their packages import Ray and much else, so the functions are taken out of their files and run alone.
"""

import __future__

import ast
import collections
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch


def functions_in(*files, **known):
    """The functions and classes that the files define, without their decorators."""
    found = {"torch": torch, "np": np, **known}
    for file in files:
        for node in ast.parse(Path(sys.argv[1], file).read_text()).body:
            if isinstance(node, ast.FunctionDef) or getattr(node, "name", "") == "DAPORewardManager":
                node.decorator_list = []
                code = compile(ast.Module([node], []), file, "exec", __future__.annotations.compiler_flag)
                try:
                    exec(code, found)
                except NameError:  # of a default value, in a function that is not needed
                    continue
    return SimpleNamespace(**found)


def of_rlinf():
    files = "utils/utils", "algorithms/utils", "algorithms/advantages", "algorithms/losses"
    rlinf = functions_in(*(f"rlinf/{name}.py" for name in files))
    lengths, calls = torch.tensor([6, 1, 3, 6, 4]), torch.arange(7)[:, None]
    mask, dones = calls[:-1] < lengths, calls >= lengths
    rewards, values = torch.rand(6, 5) * mask, torch.randn(7, 5)
    advantages, returns = rlinf.compute_gae_advantages_and_returns(
        rewards, 0.99, 0.95, values, loss_mask=mask, dones=dones
    )
    new = (values[:-1] + 0.3 * torch.randn(6, 5)).requires_grad_()
    loss, _ = rlinf.compute_ppo_critic_loss(new, returns, values[:-1], 0.2, 0.5, mask, 6, lengths.expand(6, 5))
    given = {"lengths": lengths, "rewards": rewards, "values": values[:-1], "new": new}
    return given | {
        "advantages": advantages,
        "returns": returns,
        "loss": loss,
        "gradient": torch.autograd.grad(loss, new)[0],
    }


def of_verl():
    tools = functions_in("verl/utils/torch_functional.py")
    files = "verl/trainer/ppo/core_algos.py", "verl/trainer/ppo/rollout_corr_helper.py"
    verl = functions_in(*files, verl_F=tools, ActorConfig=mock.Mock, AlgoConfig=type(None), SAFETY_BOUND=20.0)
    lengths = torch.tensor([7, 1, 4, 7, 2, 5, 6, 3])
    mask, old = (torch.arange(7) < lengths[:, None]).float(), -torch.rand(8, 7)
    new = (old + torch.randn(8, 7) * torch.logspace(-4, 0.5, 8)[:, None]).requires_grad_()
    sampled, advantage = old + 0.6 * torch.randn(8, 7), torch.randn(8, 1).expand(8, 7)
    found = {"mask": mask, "old": old, "new": new, "sampled": sampled, "advantage": advantage}
    for level in (None, "token", "sequence"):
        weights = level and verl.compute_rollout_correction_weights(old - sampled, mask, level, 2.0)[0]
        for name, mode, (low, high) in (
            ("gspo", "seq-mean-token-mean", (3e-4, 4e-4)),
            ("vanilla", "token-mean", (0.2, 0.28)),
        ):
            config = mock.Mock(clip_ratio_low=low, clip_ratio_high=high, global_batch_info={}, get=lambda *_: 10.0)
            loss, _ = getattr(verl, f"compute_policy_loss_{name}")(old, new, advantage, mask, mode, config, weights)
            found |= {f"{name}.{level}.loss": loss, f"{name}.{level}.gradient": torch.autograd.grad(loss, new)[0]}

    managers = functions_in(
        "verl/workers/reward_manager/dapo.py", AbstractRewardManager=object, defaultdict=collections.defaultdict
    )
    buffer = SimpleNamespace(enable=True, len=3, penalty_factor=0.7, log=False)
    manager = managers.DAPORewardManager(
        mock.Mock(eos_token="", decode=lambda *_, **__: ""),
        0,
        lambda **_: 0.0,
        max_resp_len=7,
        overlong_buffer_cfg=buffer,
    )
    manager._extract_reward_from_rm_scores = lambda *_: None
    rows = [
        SimpleNamespace(
            batch={
                "prompts": torch.ones(1),
                "responses": own,
                "attention_mask": torch.cat([torch.ones(1), own]).long(),
            },
            non_tensor_batch={"reward_model": {"ground_truth": ""}, "data_source": ""},
        )
        for own in mask
    ]
    data = type("Rows", (list,), {"batch": {"responses": mask}})(rows)
    return found | {"overlong": manager(data).sum(dim=1)}


if __name__ == "__main__":
    torch.manual_seed(0)
    arrays = {
        f"{peer.__name__[3:]}/{name}": own.detach().numpy()
        for peer in (of_rlinf, of_verl)
        for name, own in peer().items()
    }
    np.savez_compressed(Path(__file__).with_name("reference") / "rl/vectors.npz", **arrays)
