"""What follows from a config, worked out without its data and without a framework."""

import registry
from trainers.algorithms.interface import Description, algorithm_of
from trainers.models import memory
from trainers.models.interface import PolicySpec, family_of


def summarize(config: registry.TrainConfig) -> Description:
    """The sizes that `trainbook show` prints.

    Tokens and memory are upper bounds: a run uses only the cameras and the prompt length that its data needs.
    """
    fingerprint = registry.fingerprint(config)
    summary = Description({"fingerprint": fingerprint}, {"fingerprint": fingerprint})
    if outline := family_of(config.model).outline(config):
        _add_model(outline, summary)
    values, lines = algorithm_of(config).describe(config)
    return Description(summary.values | values, summary.lines | lines)


def _add_model(model: PolicySpec, summary: Description) -> None:
    values, lines = summary
    values["parameters"] = every = sum(leaf.size for leaf in model.leaves)
    values["trainable_parameters"] = trained = sum(leaf.size for leaf in model.leaves if leaf.trained)
    lines["parameters"] = f"{every:,}, of which {trained:,} are trained"
    if tokens := model.token_counts():
        values["tokens_per_sample"] = {"total": sum(tokens.values()), **tokens}
        lines["tokens per sample"] = (
            f"at most {sum(tokens.values())} ({tokens['pictures']} for pictures, {tokens['prompt']} for the prompt, "
            f"{tokens['actions']} for the actions)"
        )
    rows, state = model.config.micro_batch_size or 1, memory.state_bytes(model)
    if step := model.step_bytes(rows, None, recompute=True):
        values["device_memory_bytes"] = {"state": state, "step": step, "at_micro_batch_size": rows}
        lines["device memory"] = (
            f"about {step / memory.GIB:.3g} GiB at a micro-batch of {rows}, of which {state / memory.GIB:.3g} for "
            "weights, gradients and optimizer state"
        )
    values["checkpoint_bytes"] = size = memory.checkpoint_bytes(model)
    lines["checkpoint size"] = f"{size / 1e9:.3g} GB"
