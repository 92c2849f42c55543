"""What verl's overrides become: ours, nothing, or a refusal with its reason."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from registry.peers.rules import ENDLESS, Given, Rule, count, epochs, interval, is_on, only, unquoted

_A = "actor_rollout_ref"
_KL_NAMES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_WORD = re.compile(r"""'[^']*'|"[^"]*"|[^\s\[\]{},:'"][^\[\]{},:]*""")

CONFIG_NAME = re.compile(r"ppo(_\w+)?_trainer(\.yaml)?")
"""Matches what verl's scripts pass as `--config-name`."""


def _value(text: str) -> Any:
    """A value in Hydra's spelling, in which the words of a list or a dict need no quotes."""
    if text.startswith(("[", "{")):
        try:
            return json.loads(_WORD.sub(lambda word: json.dumps(_value(word[0].strip())), text))
        except (ValueError, RecursionError):
            raise ValueError("must be a list or a dict") from None
    if unquoted(text) != text:
        return unquoted(text)
    for read in (int, float):
        with contextlib.suppress(ValueError):
            return read(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _workers(_: str, given: Given) -> dict[str, Any]:
    per_node, nodes = (count(given.get(f"trainer.{name}", "1")) for name in ("n_gpus_per_node", "nnodes"))
    if "trainer.n_gpus_per_node" not in given:
        raise ValueError("needs trainer.n_gpus_per_node beside it")
    return {"cluster.workers": per_node * nodes if per_node * nodes > 1 else None, "fsdp_devices": per_node}


def _kl_coef(text: str, given: Given) -> dict[str, Any]:
    return {"algorithm.kl_coef": text if is_on(given.get(f"{_A}.actor.use_kl_loss", "True")) else 0.0}


def _kl_switch(text: str, given: Given) -> dict[str, Any]:
    if not is_on(text):
        return {"algorithm.kl_coef": 0.0}
    return {} if f"{_A}.actor.kl_loss_coef" in given else {"algorithm.kl_coef": 0.001}  # verl's default


def _clip(text: str, given: Given) -> dict[str, Any]:
    return {f"algorithm.clip_{side}": text for side in ("low", "high") if f"{_A}.actor.clip_ratio_{side}" not in given}


def _betas(text: str, _: Given) -> dict[str, Any]:
    if not (isinstance(betas := _value(text), list) and len(betas) == 2):
        raise ValueError("must be a list of two numbers")
    return {"optimizer.b1": betas[0], "optimizer.b2": betas[1]}


def _warmup_share(text: str, given: Given) -> dict[str, Any]:
    if _value(text) == 0 or given.get(f"{_A}.actor.optim.lr_warmup_steps", "-1").isdecimal():
        return {}
    steps = given.get("trainer.total_training_steps", "")
    if not (steps.isdecimal() and isinstance(share := _value(text), int | float) and 0 < share <= 1):
        raise ValueError("is a share of a length that is not known yet. Pass --lr-schedule.warmup-steps instead")
    return {"lr_schedule.warmup_steps": int(share * int(steps))}


def _schedule(text: str, _: Given) -> dict[str, Any]:
    if text not in ("constant", "null"):
        raise ValueError(
            "would decay over a length that is not known yet. Pass --lr-schedule.type cosine with "
            "--lr-schedule.decay-steps instead"
        )
    return {"lr_schedule.type": "constant"} if text == "constant" else {}


def _truncation(text: str, given: Given) -> dict[str, Any]:
    if text != "error" and not is_on(given.get("data.filter_overlong_prompts", "False")):
        raise ValueError(
            "can only be error here: a prompt is never cut. With data.filter_overlong_prompts=True none needs to be"
        )
    return {}


def _generation_batch(text: str, given: Given) -> dict[str, Any]:
    if text in ("null", given.get("data.train_batch_size")):
        return {}
    if not _is_set(given, "algorithm.filter_groups.enable"):
        raise ValueError("must equal data.train_batch_size, unless algorithm.filter_groups.enable=True")
    return {"algorithm.prompts_per_round": text}


def _is_set(given: Given, *patterns: str) -> bool:
    """Whether an override of one of those names is there, and is not off."""
    names = (name for pattern in patterns for name in fnmatch.filter(given, pattern))
    return any(given[name].lower() not in _OFF for name in names)


def _part_of(switch: str, rule: Callable[[str], Mapping[str, Any]]) -> Rule:
    """The rule for a setting of a feature, which counts only if that is switched on."""
    return lambda text, given: rule(text) if _is_set(given, switch) else {}


def _filter(text: str, given: Given) -> dict[str, Any]:
    """The rule for dynamic sampling. Where verl has no limit, it gets a generous one."""
    rounds = count(given.get("algorithm.filter_groups.max_num_gen_batches", "0"))
    return {"algorithm.sampling_rounds": (rounds if rounds > 0 else 100) if is_on(text) else None}


def _overlong(text: str, given: Given) -> dict[str, Any]:
    if not is_on(text):
        return {"algorithm.overlong_tokens": None, "algorithm.overlong_penalty": None}
    if not fnmatch.filter(given, "*.overlong_buffer*.len"):
        raise ValueError("needs the buffer's len beside it")
    return {}


def _loss_mode(text: str, given: Given) -> dict[str, Any]:
    if text not in ("vanilla", "gspo"):
        raise ValueError("can only be vanilla or gspo here")
    return {"algorithm.type": "gspo"} if text == "gspo" else {}


def _dual_clip(text: str, given: Given) -> dict[str, Any]:
    return {"algorithm.dual_clip": None if given.get(f"{_A}.actor.policy_loss.loss_mode") == "gspo" else text}


def _importance(text: str, _: Given) -> dict[str, Any]:
    return {"algorithm.importance_weights": None if text.lower() in _OFF else text}


def _resume(text: str, given: Given) -> dict[str, Any]:
    if text not in ("auto", "disable") and "trainer.resume_from_path" not in given:
        raise ValueError("must be auto or disable, or have trainer.resume_from_path beside it")
    return {"resume_or_start": text == "auto"}


def _checkpoints_kept(text: str, _: Given) -> dict[str, Any]:
    return {} if text == "null" else {"keep_last": text, "keep_period": None}


def _lora_rank(text: str, _: Given) -> dict[str, Any]:
    return {"model.lora_rank": count(text) or None}


def _reward_name(text: str, given: Given) -> dict[str, Any]:
    has_no_file = any(path == "null" for name, path in given.items() if name.endswith("custom_reward_function.path"))
    return {} if has_no_file or text in ("null", "compute_score") else {"algorithm.reward_function": text}


def _reward_kwargs(_: str, given: Given) -> dict[str, Any]:
    """The rule for each of the reward's arguments, which gives them all."""
    whole: dict[str, Any] = {}
    for name in filter(lambda name: "custom_reward_function.reward_kwargs" in name, given):
        *parents, last = name.partition("custom_reward_function.")[2].split(".")
        section = whole
        for parent in parents:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise ValueError(f"sets a part of {parent}, which is no dict")
        section[last] = _value(given.quoted[name])
    return {"algorithm.reward_kwargs": json.dumps(whole["reward_kwargs"]) if whole["reward_kwargs"] else None}


def _each(prefix: str, names: str) -> list[str]:
    return [f"{prefix}{name}" for name in names.split()]


def _refused(names: list[str], *allowed: str, because: str) -> dict[str, Rule]:
    return dict.fromkeys(names, only(*allowed, because=because))


_OFF = "false", "null"
_OVERLONG, _IMPORTANCE = "*.overlong_buffer*.enable", "algorithm.rollout_correction.rollout_is"
_REWARD_FILE = "custom_reward_function", "reward.custom_reward_function"

TABLE: dict[str, str | Rule] = {
    "algorithm.adv_estimator": only("grpo", because="there is no critic"),
    "algorithm.use_kl_in_reward": only("false", because="the KL term goes into the loss, by --algorithm.kl-coef"),
    "algorithm.norm_adv_by_std_in_grpo": "algorithm.divide_by_std",
    "data.train_batch_size": "algorithm.prompts_per_step",
    "data.max_prompt_length": "data.max_prompt_tokens",
    "data.max_response_length": "algorithm.max_response_tokens",
    "data.filter_overlong_prompts": lambda text, _: {"data.overlong_prompts": "drop" if is_on(text) else "error"},
    "data.truncation": _truncation,
    "data.gen_batch_size": _generation_batch,
    "data.shuffle": lambda text, _: {"algorithm.shuffle_prompts": None if is_on(text) else False},
    "data.val_max_samples": lambda text, _: {"algorithm.val_prompts": count(text) if count(text) > 0 else ENDLESS},
    "data.tokenizer": "model.tokenizer_path",
    f"{_A}.model.tokenizer_path": "model.tokenizer_path",
    f"{_A}.model.path": "weight_loader.params_path",
    f"{_A}.model.lora_rank": _lora_rank,
    f"{_A}.model.lora.rank": _lora_rank,
    f"{_A}.model.lora.alpha": "model.lora_alpha",
    f"{_A}.model.lora_alpha": "model.lora_alpha",
    f"{_A}.actor.optim.lr": "lr_schedule.peak_lr",
    f"{_A}.actor.optim.weight_decay": "optimizer.weight_decay",
    f"{_A}.actor.optim.betas": _betas,
    f"{_A}.actor.optim.lr_warmup_steps": lambda text, _: (
        {"lr_schedule.warmup_steps": text} if text not in ("-1", "null") else {}
    ),
    f"{_A}.actor.optim.lr_warmup_steps_ratio": _warmup_share,
    **dict.fromkeys(_each(f"{_A}.actor.optim.", "lr_scheduler_type lr_decay_style warmup_style"), _schedule),
    f"{_A}.actor.optim.clip_grad": "optimizer.clip_gradient_norm",
    f"{_A}.actor.grad_clip": "optimizer.clip_gradient_norm",
    f"{_A}.actor.ppo_mini_batch_size": "algorithm.prompts_per_update",
    f"{_A}.actor.ppo_micro_batch_size_per_gpu": "micro_batch_size",
    f"{_A}.actor.ppo_max_token_len_per_gpu": "algorithm.micro_batch_tokens",
    f"{_A}.actor.ppo_epochs": "algorithm.passes_per_rollout",
    f"{_A}.actor.clip_ratio": _clip,
    f"{_A}.actor.clip_ratio_low": "algorithm.clip_low",
    f"{_A}.actor.clip_ratio_high": "algorithm.clip_high",
    f"{_A}.actor.clip_ratio_c": _dual_clip,
    f"{_A}.actor.policy_loss.loss_mode": _loss_mode,
    f"{_A}.actor.loss_agg_mode": "algorithm.aggregation",
    f"{_A}.actor.use_kl_loss": _kl_switch,
    f"{_A}.actor.kl_loss_coef": _kl_coef,
    f"{_A}.actor.kl_loss_type": lambda text, _: {"algorithm.kl_estimator": _KL_NAMES.get(text, text)},
    f"{_A}.actor.entropy_coeff": "algorithm.entropy_coef",
    f"{_A}.rollout.n": "algorithm.responses_per_prompt",
    f"{_A}.rollout.prompt_length": "data.max_prompt_tokens",
    f"{_A}.rollout.response_length": "algorithm.max_response_tokens",
    f"{_A}.rollout.temperature": "algorithm.temperature",
    f"{_A}.rollout.top_p": lambda text, _: {"algorithm.top_p": None if _value(text) == 1 else text},
    f"{_A}.rollout.top_k": lambda text, _: {"algorithm.top_k": text if count(text) > 0 else None},
    "algorithm.filter_groups.enable": _filter,
    "algorithm.filter_groups.metric": _part_of(
        "algorithm.filter_groups.enable", lambda text: only("acc", because="groups go by being right")(text, Given({}))
    ),
    "algorithm.filter_groups.max_num_gen_batches": lambda _, given: (
        _filter(given.get("algorithm.filter_groups.enable", "False"), given)
        if _is_set(given, "algorithm.filter_groups.enable")
        else {}
    ),
    _OVERLONG: _overlong,
    "*.overlong_buffer*.len": _part_of(_OVERLONG, lambda text: {"algorithm.overlong_tokens": text}),
    "*.overlong_buffer*.penalty_factor": _part_of(_OVERLONG, lambda text: {"algorithm.overlong_penalty": text}),
    _IMPORTANCE: _importance,
    f"{_IMPORTANCE}_threshold": _part_of(_IMPORTANCE, lambda text: {"algorithm.importance_cap": text}),
    **_refused([f"{_IMPORTANCE}_batch_normalize"], *_OFF, because="the weights are not divided by their mean"),
    "trainer.critic_warmup": only("0", because="there is no critic"),
    "trainer.logger": lambda text, _: {"wandb_enabled": "wandb" in text},
    "trainer.project_name": "project_name",
    "trainer.experiment_name": "exp_name",
    "trainer.default_local_dir": "run_dir",
    "trainer.n_gpus_per_node": _workers,
    "trainer.nnodes": _workers,
    "trainer.save_freq": interval("save_interval"),
    "trainer.test_freq": interval("eval_interval"),
    "trainer.total_epochs": epochs,
    "trainer.total_training_steps": lambda text, _: {} if text == "null" else {"num_train_steps": text},
    "trainer.resume_mode": _resume,
    "trainer.resume_from_path": "resume_from",
    "trainer.max_actor_ckpt_to_keep": _checkpoints_kept,
    "trainer.log_val_generations": "algorithm.logged_responses",
    **{f"{section}.path": "algorithm.reward_file" for section in _REWARD_FILE},
    **{f"{section}.name": _reward_name for section in _REWARD_FILE},
    **{f"{section}.reward_kwargs*": _reward_kwargs for section in _REWARD_FILE},
    # What would change the results, and has no counterpart.
    "config-path": only("config", "./config", because="no YAML file is read, so give its settings as overrides"),
    **_refused(["algorithm.use_pf_ppo"], *_OFF, because="responses are not resampled by their rewards"),
    **_refused(
        [
            *_each("algorithm.", "rollout_is rollout_rs rollout_correction.rollout_rs rollout_correction.bypass_mode"),
            f"{_A}.actor.tis_imp_ratio_cap",
        ],
        *("null", "false", "-1"),
        because=f"the one correction for the sampler is {_IMPORTANCE}",
    ),
    **_refused(["data.prompt_key"], "prompt", because="prompts are read from that column, so rename yours"),
    **_refused(["data.reward_fn_key"], "data_source", because="the reward goes by that column, so rename yours"),
    **_refused(["data.train_max_samples"], "-1", because="every row is trained on, so give a smaller file"),
    **_refused(
        _each("data.", "custom_cls.* sampler.class_* datagen.*"), "null", because="rows come from the files alone"
    ),
    **_refused(
        ["data.apply_chat_template_kwargs*", f"{_A}.model.custom_chat_template"],
        *("null", "{}"),
        because="chats go through the tokenizer's template as it is, so give a --model.tokenizer-path with yours",
    ),
    **_refused(_each(f"{_A}.model.", "override_config.*drop* lora.dropout"), "0", because="there is no dropout"),
    **_refused(
        _each(f"{_A}.model.", "override_config.* hf_config_path external_lib"),
        "null",
        because="the model is built from its own config.json",
    ),
    **_refused([f"{_A}.model.*target_modules"], "all-linear", because="every projection gets an adapter"),
    **_refused([f"{_A}.model.*exclude_modules"], "null", "[]", because="every projection gets an adapter"),
    **_refused([f"{_A}.model.*adapter_path"], "null", because="adapters start fresh, so merge yours into the model"),
    **_refused([f"{_A}.model.mtp.enable*"], *_OFF, because="the model predicts one token at a time"),
    **_refused([f"{_A}.actor.use_token_level_loss"], "true", because="the others are in --algorithm.aggregation"),
    **_refused([f"{_A}.actor.loss_scale_factor"], "null", because="--algorithm.aggregation decides the divisor"),
    **_refused([f"{_A}.actor.shuffle"], *_OFF, because="updates take a rollout's groups in their order"),
    **_refused([f"{_A}.actor.optim.optimizer"], "adamw", "adam", because="there is no other optimizer"),
    **_refused([f"{_A}.ref.model.path"], "null", because="the reference is the starting weights"),
    **_refused([f"{_A}.ref.sync_ref_model"], *_OFF, because="the reference is the starting weights"),
    **_refused([f"{_A}.rollout.do_sample"], "true", because="a group of greedy responses has no advantages"),
    **_refused([f"{_A}.rollout.ignore_eos"], *_OFF, because="a response stops at its end token"),
    **_refused([f"{_A}.rollout.over_sample_rate"], "0", because="every response that is begun is finished"),
    **_refused([f"{_A}.rollout.quantization*"], "null", because="the sampler uses the trainer's own weights"),
    **_refused([f"{_A}.rollout.multi_turn.enable"], *_OFF, because="a response is one turn, without tools"),
    **_refused(
        [f"{_A}.rollout.agent.default_agent_loop"], "single_turn_agent", because="a response is one turn, without tools"
    ),
    **_refused(
        ["reward_model.enable", "reward.reward_model.enable", "distillation.enabled"],
        *_OFF,
        because="no second model is run, though a reward of your own may call one",
    ),
    **_refused(
        ["reward_model.reward_manager", "reward.reward_manager.name"],
        *("naive", "dapo", "prime"),
        because="a reward is called with one response at a time",
    ),
    **_refused(["*sandbox_fusion.url"], "null", because="no built-in reward runs code, though one of your own may"),
    **_refused(["trainer.val_only"], *_OFF, because="a run trains, though it also validates at step 0"),
}
"""The rule for each name. Names may be patterns, here and in `IGNORED`: the longest that matches counts."""

FOR_VLLM: dict[str, str | Rule] = {
    f"{_A}.rollout.name": only("vllm", because="--algorithm.sampler asks for it"),
    f"{_A}.rollout.tensor_model_parallel_size": "algorithm.vllm_devices",
}
"""The rules that hold beside `--algorithm.sampler vllm`. Without that, these names are ignored."""

_ENGINE = [
    *_each("", "hydra.* ray_init.* ray_kwargs.* transfer_queue.* model_engine config-name"),
    *_each("", "global_profiler.* profile.* trainer.*profile* trainer.*nsight*"),
    *_each("trainer.", "device balance_batch use_legacy_worker_impl use_v1 ray_wait_* esi_redundant_time"),
    *_each("data.", "return_* use_shm trust_remote_code dataloader_num_workers filter_overlong_prompts_workers"),
    *_each("data.", "val_batch_size image_key video_key audio_key image_patch_size"),
    *_each("reward", ".num_workers _model.num_workers _model.launch_reward_fn_async _model.use_reward_loop"),
    *_each(f"{_A}.", "hybrid_engine nccl_timeout profiler.*"),
    *_each(f"{_A}.*.", "fsdp_config.* megatron.* veomni.* torchtitan.* mindspeed.* profiler.* checkpoint.* strategy"),
    *_each(f"{_A}.*.", "log_prob_* ulysses_* use_torch_compile use_fused_kernels use_remove_padding pad_to_length"),
    *_each(f"{_A}.*.", "entropy_checkpointing entropy_from_logits_*"),
    *_each(f"{_A}.model.", "use_shm use_liger trust_remote_code fused_kernel_options.* tiled_mlp.* lora.merge"),
    *_each(f"{_A}.model.", "enable_gradient_checkpointing enable_activation_offload"),
    *_each(f"{_A}.model.override_config.", "*attn_implementation *max_position_embeddings"),
    *_each(f"{_A}.actor.", "use_dynamic_bsz ppo_micro_batch_size calculate_entropy use_prefix_grouper"),
    *_each(f"{_A}.actor.", "optim.optimizer_impl freeze_vision_tower"),
    *_each(f"{_A}.actor.optim.override_optimizer_config.", "*offload* overlap_* use_precision_aware_optimizer"),
    *_each(f"{_A}.rollout.", "name mode dtype *parallel_size gpu_memory_utilization enforce_eager free_cache_engine"),
    *_each(f"{_A}.rollout.", "load_format layered_summon max_num_* max_model_len enable_chunked_prefill cudagraph_*"),
    *_each(f"{_A}.rollout.", "enable_prefix_caching engine_kwargs.* disable_log_stats calculate_log_probs trace.*"),
    *_each(f"{_A}.rollout.", "checkpoint_engine.* update_weights_* multi_stage_wake_up skip_tokenizer_init"),
    *_each(f"{_A}.rollout.", "agent.num_workers prometheus.* scheduling_policy limit_images"),
]
_SWITCHED_OFF = [
    *_each(
        "", "critic.* reward_model.* reward.reward_model.* reward.reward_kwargs.* *.overlong_buffer* *sandbox_fusion.*"
    ),
    *_each("algorithm.", "gamma lam kl_penalty kl_ctrl.* filter_groups.* pf_ppo.*"),
    *_each("algorithm.", "rollout_is_* rollout_correction.rollout_[ir]s_*"),
    *_each(f"{_A}.", "actor.policy_loss.* rollout.multi_turn.* actor.optim.min_lr* actor.optim.num_cycles"),
    "trainer.max_critic_ckpt_to_keep",
]
_REPORTS = [
    *_each(
        "trainer.", "val_before_train rollout_data_dir validation_data_dir default_hdfs_dir del_local_ckpt_after_load"
    ),
    *_each("", f"data.validation_shuffle {_A}.rollout.val_kwargs.*"),
]

IGNORED = {
    "These concern only another engine, and change nothing here": _ENGINE,
    "These tune what is switched off or is no part of GRPO, and change nothing": _SWITCHED_OFF,
    (
        "These do not change the training, and are ignored. Validation is greedy and starts at step 0, and "
        "--algorithm.val-responses-per-prompt adds sampled answers"
    ): _REPORTS,
}
"""Patterns of names, by what the user is told of them."""
