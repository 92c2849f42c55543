"""The sizes that follow from GRPO's settings."""

from registry.schema import GRPO


def sizes(algorithm: GRPO) -> dict[str, int]:
    return {
        "responses_per_step": algorithm.prompts_per_step * algorithm.responses_per_prompt,
        "responses_per_update": algorithm.update_prompts * algorithm.responses_per_prompt,
        "updates_per_step": algorithm.updates_per_step,
    }


def describe_sizes(algorithm: GRPO) -> str:
    derived = sizes(algorithm)
    return (
        f"{algorithm.prompts_per_step} prompts x {algorithm.responses_per_prompt} = {derived['responses_per_step']} "
        f"responses, in {derived['updates_per_step']} update(s) of {algorithm.update_prompts} prompts = "
        f"{derived['responses_per_update']} responses"
    )
