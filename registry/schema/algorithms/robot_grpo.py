"""GRPO for robot policies, in a simulator."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import attrs

from registry.schema.algorithms.interface import SIMULATOR_SECONDS, AlgorithmConfig, stand_in
from registry.schema.fields import NOT_NEGATIVE, POSITIVE, FieldError, at_most, operational, setting
from registry.schema.kinds import kind

RewardLevel = Literal["action", "chunk"]
LogProbLevel = Literal["token", "action", "chunk"]


@kind("robot_grpo")
class RobotGRPO(AlgorithmConfig):
    """GRPO on a simulator's reward: a step is one rollout with all of its updates, of batch_size chunks each."""

    implementation = "trainers.algorithms.robot_grpo.algorithm:SimulatedGRPO"
    needs = ("act", "explore")
    title = "GRPO"
    on_torch = "trainers.algorithms.robot_grpo.on_torch:objective"
    has_critic: ClassVar[bool] = False

    simulator: str = setting("libero_spatial", "Where the episodes are played.")
    episodes_per_step: int = setting(512, "Episodes in one rollout, on all workers.", POSITIVE, at_most(1_000_000))
    group_size: int = setting(8, "Episodes that share a task and its initial state.", POSITIVE, at_most(4096))
    start_order: Literal["shuffled", "uniform"] = setting(
        "uniform", "Go through all initial states before any repeats, or draw each anew."
    )
    max_episode_steps: int = setting(
        240, "The number of actions after which an episode has failed.", POSITIVE, at_most(100_000)
    )
    actions_per_call: int = setting(5, "How many of a chunk's actions are carried out.", POSITIVE)
    settle_steps: int = setting(15, "Idle steps in which LIBERO's objects come to rest.", NOT_NEGATIVE, at_most(1000))
    settle_gripper: float = setting(-1.0, "The gripper's command during settle_steps. -1 opens it.")

    flow_steps: int = setting(
        4, "Steps from noise to actions, also when the result is served.", POSITIVE, at_most(1000)
    )
    noise_level: float = setting(0.5, "The scale of the noise in the one flow step that explores.", POSITIVE)

    reward_coef: float = setting(
        1.0, "Multiplies the simulator's rewards. Built-in ones give 1 for a success.", POSITIVE
    )
    reward_noise: float = setting(
        0.0,
        "Deviation of seeded noise on the returns, so that a policy which never succeeds still trains.",
        NOT_NEGATIVE,
    )
    min_group_reward: float | None = setting(None, "Groups with a lower mean return are left out.")
    max_group_reward: float | None = setting(None, "Groups with a higher mean return are left out.")
    reward_level: RewardLevel = setting("chunk", "Whether actions after the success count, in the chunk that had it.")
    log_prob_level: LogProbLevel = setting("chunk", "One probability ratio for each number, each action or each chunk.")
    passes_per_rollout: int = setting(1, "How often the updates go over a rollout.", POSITIVE, at_most(1000))
    clip_low: float = setting(0.2, "The probability ratio is clipped at 1 minus this.", NOT_NEGATIVE)
    clip_high: float = setting(0.2, "The probability ratio is clipped at 1 plus this.", NOT_NEGATIVE)

    parallel_episodes: int = operational(24, "Simulators on all workers.", POSITIVE, at_most(100_000))
    eval_episodes: int = operational(
        500, "Episodes in one evaluation, spread over the tasks. 0 is none.", NOT_NEGATIVE, at_most(1_000_000)
    )
    simulator_seconds: float = operational(*SIMULATOR_SECONDS)

    @property
    def max_calls(self) -> int:
        """The number of chunks in an episode that runs to its limit."""
        return -(-self.max_episode_steps // self.actions_per_call)

    def updates_per_pass(self, batch_size: int) -> int:
        """The number of updates in one pass.

        Every episode counts at its limit, so the policy's success does not change it.
        """
        return max(1, self.episodes_per_step * self.max_calls // batch_size)

    @property
    def simulator_names(self) -> tuple[str, ...]:
        return (self.simulator,)

    @property
    def predict_options(self) -> Mapping[str, Any]:
        return {"flow_steps": self.flow_steps}

    def tiny(self) -> Self:
        """GRPO at laptop size. A random policy never succeeds, so noise on the returns gives it something to follow."""
        return attrs.evolve(
            self,
            simulator=stand_in(self.simulator),
            eval_episodes=4,
            parallel_episodes=4,
            episodes_per_step=8,
            group_size=min(4, self.group_size) if self.has_critic else 4,
            reward_noise=0.5,
            max_episode_steps=3 * self.actions_per_call,
            min_group_reward=None,
            max_group_reward=None,
        )

    def read_overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Read `algorithm.max_epochs` as a number of steps.

        A robot's run has no epochs, and RLinf uses that word for steps.
        """
        values = dict(values)
        if "algorithm.max_epochs" in values:
            steps = values.pop("algorithm.max_epochs")
            values["num_train_steps"] = min(steps, values.get("num_train_steps", steps))
        return values

    def __attrs_post_init__(self) -> None:
        if (self.group_size == 1 and not self.has_critic) or self.episodes_per_step % self.group_size:
            raise FieldError(
                "group_size",
                f"must be at least 2 and divide episodes_per_step, {self.episodes_per_step}. It is {self.group_size}.",
            )
        if (self.log_prob_level, self.reward_level) == ("chunk", "action"):
            raise FieldError("reward_level", "must be 'chunk' where log_prob_level is: a chunk has one ratio then.")
        low, high = self.min_group_reward, self.max_group_reward
        if low is not None and high is not None and low > high:
            raise FieldError("min_group_reward", f"must not be above max_group_reward, {high}.")
