"""The command `trainbook eval`."""

import attrs

from registry.overrides import flag
from robots.errors import UserError
from trainers.cli import eval_replay, eval_sim
from trainers.cli.parameters import Format, Overrides
from trainers.cli.policy_options import PolicyOptions


def main(
    *,
    policy: PolicyOptions,
    replay: eval_replay.ReplayOptions,
    simulator: eval_sim.SimOptions,
    format: Format = "text",
    overrides: Overrides,
) -> int:
    """Report a policy's error in each joint on recorded episodes, or its success in a simulator.

    After CKPT, overrides of the entry work as in `train`, such as --model.tokenizer FILE or --data.robot aloha.
    """
    if simulator.sim is None:
        _refuse_any(simulator, "a simulator. Pass --sim SUITE too")
        return eval_replay.evaluate(replay, policy, overrides, format)
    _refuse_any(replay, "replaying a dataset. Leave out those, or --sim")
    return eval_sim.evaluate(simulator, policy, overrides, format)


def _refuse_any(unused: attrs.AttrsInstance, purpose: str) -> None:
    """Refuse options that were given for the other way of evaluating, as they would have no effect."""
    fields = attrs.fields(type(unused))
    if given := [flag(field.name) for field in fields if getattr(unused, field.name) != field.default]:
        raise UserError(f"{', '.join(given)}: only for {purpose}.")
