"""What RLinf's overrides become."""

from typing import Any

from registry.peers.rules import ENDLESS, Given, Rule, count, epochs, interval, seed


def _episodes(_: str, given: Given) -> dict[str, Any]:
    """The rule for a step's episodes.

    RLinf's LIBERO recipes all have 64 simulators, but differ in the episodes of each.
    """
    if "env.train.rollout_epoch" not in given:
        raise ValueError("needs env.train.rollout_epoch beside it")
    simulators = count(given.get("env.train.total_num_envs", "64"))
    episodes = {"algorithm.episodes_per_step": simulators * count(given["env.train.rollout_epoch"])}
    return episodes | ({"algorithm.parallel_episodes": simulators} if "env.train.total_num_envs" in given else {})


TABLE: dict[str, str | Rule] = {
    "runner.max_epochs": epochs,
    "runner.max_steps": lambda text, _: {"num_train_steps": count(text) if count(text) > 0 else ENDLESS},
    "runner.output_dir": "checkpoint_base_dir",
    "runner.experiment_name": "exp_name",
    "runner.resume_dir": "resume_from",
    "runner.save_interval": interval("save_interval"),
    "runner.val_check_interval": interval("eval_interval"),
    "rollout.model.model_path": "weight_loader.params_path",
    "actor.model.model_path": "weight_loader.params_path",
    "actor.tokenizer.tokenizer_model": "model.tokenizer_path",
    "actor.micro_batch_size": "micro_batch_size",
    "actor.optim.lr": "lr_schedule.peak_lr",
    "actor.seed": seed,
    "data.seed": seed,
    "data.rollout_batch_size": "algorithm.prompts_per_step",
    "data.train_data_paths": "data.train_files",
    "data.val_data_paths": "data.val_files",
    # Robots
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
    "actor.optim.value_lr": "algorithm.value_lr",
    "algorithm.clip_ratio_low": "algorithm.clip_low",
    "algorithm.clip_ratio_high": "algorithm.clip_high",
}
