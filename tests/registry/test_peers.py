"""The command lines of verl's and RLinf's tutorials."""

import json

import pytest

import registry
from trainers.cli import main

VERL = """
    algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False data.train_files=a.parquet data.val_files=b.parquet
    data.train_batch_size=512 data.max_prompt_length=256 data.max_response_length=128 data.filter_overlong_prompts=True
    data.truncation='error' A.model.path=/models/q A.model.use_remove_padding=True
    A.model.enable_gradient_checkpointing=True A.actor.optim.lr=2e-6 A.actor.ppo_mini_batch_size=64
    A.actor.ppo_micro_batch_size_per_gpu=16 A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.002
    A.actor.kl_loss_type=low_var_kl A.actor.entropy_coeff=0 A.actor.fsdp_config.param_offload=False
    A.actor.fsdp_config.optimizer_offload=False A.rollout.name=vllm A.rollout.n=4 A.rollout.tensor_model_parallel_size=2
    A.rollout.gpu_memory_utilization=0.6 A.rollout.log_prob_micro_batch_size_per_gpu=16
    A.ref.log_prob_micro_batch_size_per_gpu=16 A.ref.fsdp_config.param_offload=True trainer.critic_warmup=0
    trainer.logger=["console"] trainer.project_name=p trainer.experiment_name=e trainer.n_gpus_per_node=8
    trainer.nnodes=2 trainer.save_freq=30 trainer.test_freq=6 trainer.total_epochs=15
""".replace(" A.", " actor_rollout_ref.").split()

RLINF = """
    runner.max_epochs=10 runner.max_steps=12 runner.output_dir=/out runner.experiment_name=e runner.resume_dir=null
    hydra.job.chdir=false rollout.model.model_path=/models/q actor.tokenizer.tokenizer_model=/models/t actor.seed=7
    data.seed=7 data.train_data_paths=['a.jsonl'] data.val_data_paths=['b.jsonl']
""".split()  # noqa: SIM905


def changed(name, words):
    before, after = (registry.flatten(registry.override(registry.get(name), given)) for given in ([], words))
    return {path: value for path, value in after.items() if before[path] != value}


def test_rlinfs_robot_line():
    line = """
        runner.logger.log_path=/out rollout.model.model_path=/m actor.model.model_path=/m env.train.rollout_epoch=16
        env.train.total_num_envs=48 algorithm.group_size=4 actor.micro_batch_size=32 actor.global_batch_size=8192
        actor.optim.lr=1.0e-5 runner.max_epochs=30
    """
    assert changed("libero_130_grpo_openvlaoft", line.split()) == {
        "algorithm.episodes_per_step": 768,
        "algorithm.group_size": 4,
        "algorithm.parallel_episodes": 48,
        "batch_size": 8192,
        "checkpoint_base_dir": "/out",
        "lr_schedule.peak_lr": 1e-5,
        "micro_batch_size": 32,
        "num_train_steps": 30,
        "weight_loader.params_path": "/m",
    }
    assert changed("libero_90_grpo_openvlaoft", ["env.train.rollout_epoch=16"]) == {"algorithm.episodes_per_step": 1024}
    assert changed("qwen_grpo", ["algorithm.group_size=4"]) == {"algorithm.responses_per_prompt": 4}


def test_verls_line():
    assert changed("qwen3_4b_grpo_gsm8k", VERL) == {
        "algorithm.kl_coef": 0.002,
        "algorithm.max_epochs": 15,
        "algorithm.max_response_tokens": 128,
        "algorithm.prompts_per_step": 512,
        "algorithm.prompts_per_update": 64,
        "algorithm.responses_per_prompt": 4,
        "cluster.workers": 16,
        "data.max_prompt_tokens": 256,
        "data.train_files": ["a.parquet"],
        "data.val_files": ["b.parquet"],
        "eval_interval": 6,
        "exp_name": "e",
        "fsdp_devices": 8,
        "lr_schedule.peak_lr": 2e-6,
        "micro_batch_size": 16,
        "num_train_steps": 10**9,
        "project_name": "p",
        "save_interval": 30,
        "wandb_enabled": False,
        "weight_loader.params_path": "/models/q",
    }


def test_rlinfs_line():
    assert changed("qwen_grpo", RLINF) == {
        "algorithm.max_epochs": 10,
        "checkpoint_base_dir": "/out",
        "data.train_files": ["a.jsonl"],
        "data.val_files": ["b.jsonl"],
        "exp_name": "e",
        "model.tokenizer_path": "/models/t",
        "num_train_steps": 12,
        "seed": 7,
        "weight_loader.params_path": "/models/q",
    }


def test_what_each_became_is_printed_and_json_stays_json(capsys):
    assert main(["show", "qwen3_4b_grpo_gsm8k", *VERL, "--format=json"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["derived"]["responses_per_update"] == 256
    assert "actor_rollout_ref.rollout.n=4 -> --algorithm.responses-per-prompt 4" in shown.err
    assert "actor_rollout_ref.rollout.name" in shown.err.partition("concern only another engine")[2]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["algorithm.adv_estimator=gae"], "can only be grpo"),
        (["algorithm.use_kl_in_reward=True"], "--algorithm.kl-coef"),
        (["actor.seed=1", "data.seed=2"], "one seed"),
        (["trainer.save_freq=often"], "whole number"),
        (["+reward_model.reward_kwargs.overlong_buffer_cfg.enable=True"], "the buffer's len"),
        (["algorithm.filter_groups.enable=True", "algorithm.filter_groups.metric=seq_final_reward"], "being right"),
        (["algorithm.rollout_correction.rollout_rs=token"], "the one correction"),
        (["algorithm.rollout_correction.rollout_is_batch_normalize=True"], "by their mean"),
        (["--algorithm.sampler=vllm", "actor_rollout_ref.rollout.name=sglang"], "can only be vllm"),
        (["reward.reward_model.enable=True"], "no second model"),
        (["reward_model.sandbox_fusion.url=x"], "runs code"),
        (["data.truncation='left'"], "never cut"),
        (["+data.apply_chat_template_kwargs.enable_thinking=False"], "template as it is"),
        (["+actor_rollout_ref.model.override_config.attention_dropout=0.1"], "no dropout"),
        (["+actor_rollout_ref.model.override_config.rope_theta=1"], "its own config.json"),
        (["actor_rollout_ref.actor.policy_loss.loss_mode=clip_cov"], "vanilla or gspo"),
        (["actor_rollout_ref.rollout.multi_turn.enable=True"], "one turn"),
        (["actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.1"], "--lr-schedule.warmup-steps"),
        (["+actor_rollout_ref.actor.optim.override_optimizer_config.eps=1"], "may change results"),
        (["actor_rollout_ref.rollout.m=4"], "Did you mean actor_rollout_ref.rollout.n"),
    ],
)
def test_what_has_no_counterpart_is_refused(words, complaint):
    with pytest.raises(registry.ConfigError, match=complaint):
        changed("qwen_grpo", words)


def test_a_switch_wins_over_its_coefficient_and_the_batch_is_the_prompts():
    off = ["actor_rollout_ref.actor.use_kl_loss=False", "actor_rollout_ref.actor.kl_loss_coef=0.1", "--batch-size=8"]
    assert changed("qwen3_4b_grpo_gsm8k", off) == {"algorithm.kl_coef": 0, "algorithm.prompts_per_step": 8}


def test_what_changes_nothing_is_named(capsys):
    words = """
        --config-path=config --config-name=ppo_megatron_trainer.yaml A.actor.megatron.tensor_model_parallel_size=2
        +A.rollout.engine_kwargs.sglang.attention_backend="x" ++ray_kwargs.ray_init.num_gpus=4 data.return_raw_chat=
        A.ref.strategy=fsdp2 A.ref.log_prob_max_token_len_per_gpu=9 A.actor.profiler.ranks=[1,2] trainer.device=npu
        algorithm.kl_ctrl.kl_coef=0.0 +reward_model.reward_kwargs.overlong_buffer_cfg.len=4096
        reward_model.reward_manager=dapo
        +reward_model.reward_kwargs.overlong_buffer_cfg.enable=False algorithm.filter_groups.metric=acc
        +A.model.override_config.embd_pdrop=0. A.rollout.val_kwargs.top_p=0.7 +trainer.val_before_train=False
        data.truncation='left' data.filter_overlong_prompts=True data.prompt_key=prompt
        trainer.total_training_steps=null
    """.replace("A.", "actor_rollout_ref.").split()
    assert registry.cli(["qwen3_4b_grpo_gsm8k", *words]) == registry.get("qwen3_4b_grpo_gsm8k")
    said = capsys.readouterr().err
    assert [word for word in words if word.lstrip("+-").partition("=")[0] not in said] == []


def test_verls_optimizer_order_and_resuming():
    words = """
        A.optim.betas=[0.8,0.9] A.optim.lr_warmup_steps_ratio=0.1 A.optim.lr_warmup_steps=-1 A.clip_ratio=0.1
        A.clip_ratio_high=0.28 A.use_kl_loss=True trainer.total_training_steps=50 trainer.resume_mode=auto
        data.shuffle=False
    """.replace("A.", "actor_rollout_ref.actor.").split()
    assert changed("qwen_grpo", words) == {
        "algorithm.clip_high": 0.28,
        "algorithm.clip_low": 0.1,
        "algorithm.kl_coef": 0.001,
        "algorithm.shuffle_prompts": False,
        "lr_schedule.warmup_steps": 5,
        "num_train_steps": 50,
        "optimizer.b1": 0.8,
        "optimizer.b2": 0.9,
        "resume_or_start": True,
    }


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_verls_reward_file_with_its_arguments(section):
    words = ["path='r.py'", "name=f", "reward_kwargs={a:1e-3, b:[x y,'2',true]}", "reward_kwargs.c.d='7'"]
    values = changed("qwen_grpo", [f"+{section}.{word}" for word in words])
    assert json.loads(values.pop("algorithm.reward_kwargs")) == {"a": 0.001, "b": ["x y", "2", True], "c": {"d": "7"}}
    assert values == {"algorithm.reward_file": "r.py", "algorithm.reward_function": "f"}
    assert changed("qwen_grpo", [f"{section}.path=null", f"{section}.name=f"]) == {}
