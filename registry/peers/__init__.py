"""Translates the overrides of verl and RLinf, the "peers", into trainbook's."""

import fnmatch
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from registry.schema import ConfigError
from robots.errors import Findings

_A = "actor_rollout_ref"

Given = Mapping[str, str]
Rule = Callable[[str, Given], Mapping[str, Any]]
"""A function from a value's text, and all of the peers' overrides that were given, to our values by path."""


def _is_on(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("must be True or False")
    return text.lower() == "true"


def _count(text: str) -> int:
    if not text.removeprefix("-").isdecimal():
        raise ValueError("must be a whole number")
    return int(text)


def _only(*allowed: str, because: str) -> Rule:
    def rule(text: str, _: Given) -> dict[str, Any]:
        if text.lower() not in allowed:
            raise ValueError(f"can only be {allowed[0]} here: {because}")
        return {}

    return rule


def _interval(path: str) -> Rule:
    """The rule for an interval, which verl and RLinf switch off with -1.

    The last step is saved and validated in any case.
    """
    return lambda text, _: {path: _count(text) if _count(text) > 0 else 10**9}


def _workers(_: str, given: Given) -> dict[str, Any]:
    per_node, nodes = (_count(given.get(f"trainer.{name}", "1")) for name in ("n_gpus_per_node", "nnodes"))
    if "trainer.n_gpus_per_node" not in given:
        raise ValueError("needs trainer.n_gpus_per_node beside it")
    return {"cluster.workers": per_node * nodes if per_node * nodes > 1 else None, "fsdp_devices": per_node}


def _epochs(text: str, given: Given) -> dict[str, Any]:
    """The rule for a number of epochs. It lifts the entry's number of steps, which must not end the run sooner."""
    has_steps = {"trainer.total_training_steps", "runner.max_steps"} & given.keys()
    return {"algorithm.max_epochs": text} | ({} if has_steps else {"num_train_steps": 10**9})


def _kl_coef(text: str, given: Given) -> dict[str, Any]:
    return {"algorithm.kl_coef": text if _is_on(given.get(f"{_A}.actor.use_kl_loss", "True")) else 0.0}


def _seed(text: str, given: Given) -> dict[str, Any]:
    if len({given[name] for name in ("actor.seed", "data.seed") if name in given}) > 1:
        raise ValueError("must equal the other seed: one seed decides everything here")
    return {"seed": text}


def _episodes(_: str, given: Given) -> dict[str, Any]:
    """The rule for a step's episodes.

    RLinf's LIBERO recipes all have 64 simulators, but differ in the episodes of each.
    """
    if "env.train.rollout_epoch" not in given:
        raise ValueError("needs env.train.rollout_epoch beside it")
    simulators = _count(given.get("env.train.total_num_envs", "64"))
    episodes = {"algorithm.episodes_per_step": simulators * _count(given["env.train.rollout_epoch"])}
    return episodes | ({"algorithm.parallel_episodes": simulators} if "env.train.total_num_envs" in given else {})


_KL_NAMES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}

TABLE: dict[str, str | Rule] = {
    # verl
    "algorithm.adv_estimator": _only("grpo", because="there is no critic"),
    "algorithm.use_kl_in_reward": _only("false", because="the KL term goes into the loss, by --algorithm.kl-coef"),
    "algorithm.norm_adv_by_std_in_grpo": "algorithm.divide_by_std",
    "data.train_batch_size": "algorithm.prompts_per_step",
    "data.max_prompt_length": "data.max_prompt_tokens",
    "data.max_response_length": "algorithm.max_response_tokens",
    "data.filter_overlong_prompts": lambda text, _: {"data.overlong_prompts": "drop" if _is_on(text) else "error"},
    "data.truncation": _only("error", because="a prompt is never cut"),
    f"{_A}.model.path": "weight_loader.params_path",
    f"{_A}.model.lora_rank": lambda text, _: {"model.lora_rank": _count(text) or None},
    f"{_A}.model.lora_alpha": "model.lora_alpha",
    f"{_A}.actor.optim.lr": "lr_schedule.peak_lr",
    f"{_A}.actor.optim.weight_decay": "optimizer.weight_decay",
    f"{_A}.actor.grad_clip": "optimizer.clip_gradient_norm",
    f"{_A}.actor.ppo_mini_batch_size": "algorithm.prompts_per_update",
    f"{_A}.actor.ppo_micro_batch_size_per_gpu": "micro_batch_size",
    f"{_A}.actor.ppo_max_token_len_per_gpu": "algorithm.micro_batch_tokens",
    f"{_A}.actor.ppo_epochs": "algorithm.passes_per_rollout",
    f"{_A}.actor.clip_ratio_low": "algorithm.clip_low",
    f"{_A}.actor.clip_ratio_high": "algorithm.clip_high",
    f"{_A}.actor.clip_ratio_c": "algorithm.dual_clip",
    f"{_A}.actor.loss_agg_mode": "algorithm.aggregation",
    f"{_A}.actor.use_kl_loss": lambda text, _: {} if _is_on(text) else {"algorithm.kl_coef": 0.0},
    f"{_A}.actor.kl_loss_coef": _kl_coef,
    f"{_A}.actor.kl_loss_type": lambda text, _: {"algorithm.kl_estimator": _KL_NAMES.get(text, text)},
    f"{_A}.actor.entropy_coeff": "algorithm.entropy_coef",
    f"{_A}.rollout.n": "algorithm.responses_per_prompt",
    f"{_A}.rollout.temperature": "algorithm.temperature",
    f"{_A}.rollout.top_p": _only("1", "1.0", because="the whole distribution is sampled"),
    f"{_A}.rollout.top_k": _only("-1", "0", because="the whole distribution is sampled"),
    "trainer.critic_warmup": _only("0", because="there is no critic"),
    "trainer.logger": lambda text, _: {"wandb_enabled": "wandb" in text},
    "trainer.project_name": "project_name",
    "trainer.experiment_name": "exp_name",
    "trainer.default_local_dir": "run_dir",
    "trainer.n_gpus_per_node": _workers,
    "trainer.nnodes": _workers,
    "trainer.save_freq": _interval("save_interval"),
    "trainer.test_freq": _interval("eval_interval"),
    "trainer.total_epochs": _epochs,
    "trainer.total_training_steps": "num_train_steps",
    # RLinf
    "runner.max_epochs": _epochs,
    "runner.max_steps": lambda text, _: {"num_train_steps": _count(text) if _count(text) > 0 else 10**9},
    "runner.output_dir": "checkpoint_base_dir",
    "runner.experiment_name": "exp_name",
    "runner.resume_dir": "resume_from",
    "runner.save_interval": _interval("save_interval"),
    "runner.val_check_interval": _interval("eval_interval"),
    "rollout.model.model_path": "weight_loader.params_path",
    "actor.model.model_path": "weight_loader.params_path",
    "actor.tokenizer.tokenizer_model": "model.tokenizer_path",
    "actor.micro_batch_size": "micro_batch_size",
    "actor.optim.lr": "lr_schedule.peak_lr",
    "actor.seed": _seed,
    "data.seed": _seed,
    "data.rollout_batch_size": "algorithm.prompts_per_step",
    "data.train_data_paths": "data.train_files",
    "data.val_data_paths": "data.val_files",
    # RLinf's robots
    "runner.logger.log_path": "checkpoint_base_dir",
    "runner.logger.experiment_name": "exp_name",
    "runner.logger.project_name": "project_name",
    "env.train.rollout_epoch": _episodes,
    "env.train.total_num_envs": _episodes,
    "env.train.max_episode_steps": "algorithm.max_episode_steps",
    "env.eval.total_num_envs": "algorithm.eval_episodes",
    "actor.global_batch_size": "batch_size",
    "actor.model.num_steps": "algorithm.flow_steps",
    "actor.model.unnorm_key": "data.assets.asset_id",
    "algorithm.update_epoch": "algorithm.passes_per_rollout",
    "algorithm.clip_ratio_low": "algorithm.clip_low",
    "algorithm.clip_ratio_high": "algorithm.clip_high",
}

OTHER_ENGINES = (
    f"{_A}.model.use_remove_padding",
    f"{_A}.model.enable_gradient_checkpointing",
    f"{_A}.*.fsdp_config.*",
    f"{_A}.*.log_prob_micro_batch_size_per_gpu",
    f"{_A}.actor.use_dynamic_bsz",
    f"{_A}.rollout.name",
    f"{_A}.rollout.tensor_model_parallel_size",
    f"{_A}.rollout.gpu_memory_utilization",
    f"{_A}.rollout.enforce_eager",
    f"{_A}.rollout.free_cache_engine",
    "hydra.*",
)


class Translation(NamedTuple):
    """The peers' overrides, translated.

    `values` are by our paths, and may still be text. `notes` say what became of each override.
    """

    values: dict[str, Any]
    notes: list[str]
    other_words: list[str]


def translate(words: Sequence[str], findings: Findings) -> Translation:
    given, others = {}, []
    for word in words:
        name, equals, text = word.lstrip("+").removeprefix("--").partition("=")
        if equals and (name in TABLE or _is_of_other_engine(name)):
            given[name] = text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text
        else:
            others.append(word)
    values: dict[str, Any] = {}
    notes = []
    for name, text in given.items():
        if name not in TABLE:
            continue
        with findings.check():
            try:
                rule = TABLE[name]
                own = {rule: "None" if text == "null" else text} if isinstance(rule, str) else rule(text, given)
            except ValueError as error:
                raise ConfigError(f"{name}={text} {error}.") from None
            values |= own
            became = " ".join(f"--{path.replace('_', '-')} {_shown(value)}" for path, value in own.items())
            notes.append(f"{name}={text} -> {became or 'so it is already'}")
    if ignored := [name for name in given if name not in TABLE]:
        notes.append(f"These concern only another engine, and change nothing here: {', '.join(ignored)}")
    return Translation(values, notes, others)


def _is_of_other_engine(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in OTHER_ENGINES)


def _shown(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) and " " in value else str(value)
