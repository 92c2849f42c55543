"""GRPO for language models."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs

from registry.schema.algorithms.interface import AlgorithmConfig
from registry.schema.fields import ABOVE_ONE, NOT_EMPTY, NOT_NEGATIVE, POSITIVE, Rule, at_most, operational, setting
from registry.schema.kinds import kind
from registry.schema.optimization import ConstantSchedule

KLEstimator = Literal["k1", "abs", "k2", "k3"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


_JSON_OBJECT = Rule(_is_json_object, "a JSON object")


@kind("grpo")
class GRPO(AlgorithmConfig):
    """Group relative policy optimization: a step is one rollout with all of its updates."""

    implementation = "trainers.algorithms.grpo.algorithm:LanguageGRPO"
    needs = ("generate",)
    title = "GRPO"
    on_torch = "trainers.algorithms.grpo.on_torch:objective"

    prompts_per_step: int = setting(128, "Prompts in one rollout, on all workers.", POSITIVE, at_most(1_000_000))
    responses_per_prompt: int = setting(
        8, "Responses that are sampled for each prompt. They form a group.", POSITIVE, at_most(4096)
    )
    prompts_per_update: int | None = setting(
        None, "Prompts whose responses make one optimizer update. None, or more than a rollout has, is all.", POSITIVE
    )
    passes_per_rollout: int = setting(1, "How often the updates go over a rollout.", POSITIVE, at_most(1000))
    max_epochs: int | None = setting(
        None, "End after so many passes over the prompts, if that is before num_train_steps.", POSITIVE
    )
    shuffle_prompts: bool | None = setting(None, "False takes the prompts in the files' order. None shuffles them.")

    max_response_tokens: int = setting(
        1024, "The most tokens in a response. A longer one is cut off.", POSITIVE, at_most(1_000_000)
    )
    min_response_tokens: int = setting(0, "The fewest tokens in a response before it may end.", NOT_NEGATIVE)
    temperature: float = setting(1.0, "Divides the logits, in sampling and in the loss alike.", POSITIVE)
    top_k: int | None = setting(None, "Sample only among so many of the likeliest tokens.", POSITIVE)
    top_p: float | None = setting(
        None, "Sample only among the likeliest tokens that have this much probability.", POSITIVE, at_most(1)
    )
    sampling_rounds: int | None = setting(
        None,
        "Replace groups that are all right or all wrong, in at most so many rounds of sampling.",
        POSITIVE,
        at_most(1000),
    )
    prompts_per_round: int | None = setting(
        None, "Prompts in each of the sampling_rounds. None is prompts_per_step.", POSITIVE, at_most(1_000_000)
    )
    sampler: Literal["vllm"] | None = setting(None, "Sample with vLLM, in a process of its own. None is our sampler.")
    vllm_python: str | None = operational(None, "The Python of vLLM's environment. None is this one.", NOT_EMPTY)
    vllm_url: str | None = operational(
        None, "A vLLM server of yours, in place of one that trainbook starts.", NOT_EMPTY
    )
    vllm_devices: int | None = operational(None, "Cards that vLLM splits the model over. None is one.", POSITIVE)

    reward: str = setting(
        "auto",
        "gsm8k, boxed_math, answer_line, answer_tag, leading_integer, or the name of your own. auto goes by each row.",
        NOT_EMPTY,
    )
    reward_file: str | None = setting(None, "A Python file with a reward in verl's form, in place of auto.", NOT_EMPTY)
    reward_function: str | None = setting(None, "The function in reward_file. None is compute_score.", NOT_EMPTY)
    reward_kwargs: str | None = setting(None, "That function's further arguments, as a JSON object.", _JSON_OBJECT)
    reward_right: float = setting(1.0, "The reward for a right answer.")
    reward_wrong: float = setting(0.0, "The reward for a wrong one, for none, and when scoring crashes.")
    reward_noise: float = setting(
        0.0,
        "Deviation of seeded noise on the rewards, so that a model which is never right still trains.",
        NOT_NEGATIVE,
    )
    overlong_tokens: int | None = setting(
        None, "A response is penalised for each token among the last so many of max_response_tokens.", POSITIVE
    )
    overlong_penalty: float | None = setting(None, "That penalty at max_response_tokens. None is 1.", NOT_NEGATIVE)
    reward_seconds: float = operational(10.0, "Scoring a response counts as crashed after so long.", POSITIVE)

    divide_by_std: bool = setting(True, "Divide a group's advantages by its standard deviation.")
    whiten_advantages: bool = setting(False, "Standardise the advantages over all of a rollout's response tokens.")
    clip_low: float = setting(0.2, "The probability ratio is clipped at 1 minus this.", NOT_NEGATIVE)
    clip_high: float = setting(0.2, "The probability ratio is clipped at 1 plus this.", NOT_NEGATIVE)
    dual_clip: float | None = setting(3.0, "Caps the ratio where the advantage is negative.", ABOVE_ONE)
    importance_weights: Literal["token", "sequence"] | None = setting(
        None, "Weigh the loss by the trainer's probability over the sampler's, of each token or of the response."
    )
    importance_cap: float | None = setting(None, "The largest of those weights. None is 2.", POSITIVE)
    kl_coef: float = setting(0.0, "Weight in the loss of the KL divergence from the starting weights.", NOT_NEGATIVE)
    kl_estimator: KLEstimator = setting("k3", "How a token's KL divergence is estimated.")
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
        None, "The most responses that a device samples side by side. None is 1,024, as far as they fit.", POSITIVE
    )

    @property
    def update_prompts(self) -> int:
        return min(self.prompts_per_update or self.prompts_per_step, self.prompts_per_step)

    @property
    def round_prompts(self) -> int:
        return (self.sampling_rounds and self.prompts_per_round) or self.prompts_per_step

    @property
    def updates_per_step(self) -> int:
        return self.passes_per_rollout * (self.prompts_per_step // self.update_prompts)

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coef)

    @property
    def code_files(self) -> Mapping[str, str]:
        return {"algorithm.reward_file": self.reward_file} if self.reward_file else {}

    @property
    def programs(self) -> Mapping[str, str]:
        return {"algorithm.vllm_python": self.vllm_python} if self.vllm_python else {}

    @property
    def code_functions(self) -> tuple[tuple[str, str], ...]:
        return ((self.reward_file, self.reward_function or "compute_score"),) if self.reward_file else ()

    @property
    def reward_name(self) -> str | None:
        return self.reward

    def tiny(self) -> Self:
        """GRPO at laptop size. A random model is never right, so noise on the rewards gives it something to follow."""
        return attrs.evolve(
            self,
            prompts_per_step=12,
            prompts_per_update=12 if self.update_prompts == self.prompts_per_step else 6,
            max_epochs=None,
            max_response_tokens=min(16, self.max_response_tokens),
            overlong_tokens=self.overlong_tokens and min(4, self.overlong_tokens),
            sampling_rounds=self.sampling_rounds and 2,
            prompts_per_round=None,
            reward_noise=0.5,
            val_prompts=24,
        )

    def tiny_run(self) -> Mapping[str, Any]:
        return {"lr_schedule": ConstantSchedule(peak_lr=1e-3), "num_train_steps": 3}

    def read_overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Rename the overrides for a language model: `batch_size` counts prompts, and `group_size` responses."""
        renamed = {"batch_size": "algorithm.prompts_per_step", "algorithm.group_size": "algorithm.responses_per_prompt"}
        return {renamed.get(path, path): value for path, value in values.items()}
