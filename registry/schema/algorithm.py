"""What one step of a run does."""

from typing import Literal

import attrs

from registry.schema.fields import ABOVE_ONE, NOT_EMPTY, NOT_NEGATIVE, POSITIVE, at_most, operational, setting, tag
from registry.schema.simulation import SIMULATOR_SECONDS
from robots.suites import SimulatorName


@attrs.frozen(kw_only=True)
class Supervised:
    """Imitation of recorded actions: one optimizer update a step."""

    type: Literal["supervised"] = tag("supervised")
    augment: bool = setting(True, "Crop, rotate and recolour the training pictures at random.")
    mask_padded_steps: bool = setting(False, "Leave the steps past an episode's end out of the loss.")
    mask_padded_dimensions: bool = setting(False, "Leave the dimensions that only pad an action out of the loss.")
    val_samples: int = operational(256, "Held-out frames, spread evenly, over which val_loss is taken.", POSITIVE)
    simulator: SimulatorName | None = operational(None, "Also measure closed-loop success_rate in this simulator.")
    eval_episodes: int = operational(
        100, "Episodes in one evaluation, spread over the tasks.", POSITIVE, at_most(1_000_000)
    )
    parallel_episodes: int | None = operational(
        None, "Simulators on all workers. None is 8 of LIBERO, or 128 built-in ones.", POSITIVE, at_most(100_000)
    )
    max_episode_steps: int | None = operational(
        None, "An episode has failed after so many actions. None is the task's usual limit.", POSITIVE, at_most(100_000)
    )
    simulator_seconds: float = operational(*SIMULATOR_SECONDS)


KLEstimator = Literal["k1", "abs", "k2", "k3"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


@attrs.frozen(kw_only=True)
class GRPO:
    """Group relative policy optimization: a step is one rollout with all of its updates."""

    type: Literal["grpo"] = tag("grpo")
    prompts_per_step: int = setting(128, "Prompts in one rollout, on all workers.", POSITIVE, at_most(1_000_000))
    responses_per_prompt: int = setting(8, "The size of a group.", POSITIVE, at_most(4096))
    prompts_per_update: int | None = setting(
        None, "Prompts whose responses make one optimizer update. None, or more than a rollout has, is all.", POSITIVE
    )
    passes_per_rollout: int = setting(1, "How often the updates go over a rollout.", POSITIVE, at_most(1000))
    max_epochs: int | None = operational(
        None, "End after so many passes over the prompts, if that is before num_train_steps.", POSITIVE
    )

    max_response_tokens: int = setting(1024, "A response is cut off there.", POSITIVE, at_most(1_000_000))
    min_response_tokens: int = setting(0, "So many tokens come before an end token may.", NOT_NEGATIVE)
    temperature: float = setting(1.0, "Divides the logits, in sampling and in the loss alike.", POSITIVE)

    reward: str = setting(
        "auto", "gsm8k, boxed_math, leading_integer, or the name of your own. auto goes by the data.", NOT_EMPTY
    )
    reward_right: float = setting(1.0, "The reward for a right answer.")
    reward_wrong: float = setting(0.0, "The reward for a wrong one, for none, and when scoring crashes.")
    reward_noise: float = setting(
        0.0,
        "Deviation of seeded noise on the rewards, so that a model which is never right still trains.",
        NOT_NEGATIVE,
    )
    reward_seconds: float = operational(10.0, "Scoring a response counts as crashed after so long.", POSITIVE)

    divide_by_std: bool = setting(True, "Divide a group's advantages by its standard deviation.")
    whiten_advantages: bool = setting(False, "Then standardise them over all response tokens of the rollout.")
    clip_low: float = setting(0.2, "The probability ratio is clipped at 1 minus this.", NOT_NEGATIVE)
    clip_high: float = setting(0.2, "The probability ratio is clipped at 1 plus this.", NOT_NEGATIVE)
    dual_clip: float | None = setting(3.0, "Caps the ratio where the advantage is negative.", ABOVE_ONE)
    kl_coef: float = setting(0.0, "Weight in the loss of the KL divergence from the starting weights.", NOT_NEGATIVE)
    kl_estimator: KLEstimator = setting("k3", "How that is estimated for a token.")
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.")
    aggregation: Aggregation = setting("token-mean", "How tokens' losses become an update's, over all its responses.")

    val_prompts: int = operational(2048, "The most validation prompts, spread evenly, that are answered.", POSITIVE)
    val_responses_per_prompt: int = operational(
        0, "Besides the greedy answer, sample so many for val_sampled_accuracy.", NOT_NEGATIVE, at_most(4096)
    )
    logged_responses: int = operational(4, "Responses that are written out with each row of metrics.", NOT_NEGATIVE)
    micro_batch_tokens: int | None = operational(
        None, "Tokens on a device at once in an update. None picks what fits.", POSITIVE
    )
    responses_at_once: int | None = operational(
        None, "Responses that a device samples side by side. None picks what fits.", POSITIVE
    )

    @property
    def update_prompts(self) -> int:
        return min(self.prompts_per_update or self.prompts_per_step, self.prompts_per_step)

    @property
    def updates_per_step(self) -> int:
        return self.passes_per_rollout * (self.prompts_per_step // self.update_prompts)
