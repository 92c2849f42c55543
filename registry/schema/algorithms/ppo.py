"""PPO for robot policies, in a simulator."""

from registry.schema.algorithms.robot_grpo import RobotGRPO
from registry.schema.fields import ABOVE_ONE, NOT_NEGATIVE, POSITIVE, FieldError, Rule, at_most, redefault, setting
from registry.schema.kinds import kind

_WIDTHS = Rule(
    lambda widths: len(widths) <= 16 and all(0 < own <= 16_384 for own in widths), "up to 16 widths from 1 to 16384"
)


@kind("ppo")
class PPO(RobotGRPO):
    """PPO on a simulator's reward. A value head on the policy's features gives each chunk its advantage."""

    implementation = "trainers.algorithms.ppo.algorithm:SimulatedPPO"
    title = "PPO"
    has_critic = True

    group_size: int = redefault(RobotGRPO, "group_size", 1)
    discount: float = setting(0.99, "The discount gamma, which applies once for each chunk.", NOT_NEGATIVE, at_most(1))
    gae_lambda: float = setting(
        0.95, "How far advantages rest on later rewards, and not on values.", NOT_NEGATIVE, at_most(1)
    )
    dual_clip: float | None = setting(3.0, "Caps the ratio where the advantage is negative.", ABOVE_ONE)
    value_widths: tuple[int, ...] = setting((1024, 512, 256), "Widths of the value head's hidden layers.", _WIDTHS)
    value_lr: float = setting(1e-4, "The value head's peak learning rate. It follows the policy's schedule.", POSITIVE)
    value_clip: float = setting(0.2, "How far an update may move a value from the rollout's.", POSITIVE)
    huber_delta: float = setting(10.0, "The value's error from which its loss is linear.", POSITIVE)
    critic_warmup_steps: int = setting(0, "The first steps, in which only the value head trains.", NOT_NEGATIVE)

    def __attrs_post_init__(self) -> None:
        for name in ("min_group_reward", "max_group_reward"):
            if getattr(self, name) is not None:
                raise FieldError(name, "must be None for PPO, whose value head learns from every episode.")
        super().__attrs_post_init__()
