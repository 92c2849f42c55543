"""Generated prompts: the sums of two digits, in each of the data formats."""

import itertools
from collections.abc import Callable
from typing import Any

from registry.schema.data.interface import BUILTIN
from robots.errors import DataError
from robots.randomness import generator

_HELD_OUT_PAIRS = 11  # of 45

_FORMATS: dict[str, Callable[[str, int], dict[str, Any]]] = {
    # Without a system turn and with the reply begun, SmolLM2 is right about half of the time.
    "sums": lambda question, total: {
        "data_source": "sums",
        "prompt": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\nThe answer is",
        "reward_model": {"ground_truth": str(total)},
    },
    "gsm8k_sums": lambda question, total: {"question": question, "answer": f"#### {total}"},
    "boxed_sums": lambda question, total: {
        "prompt": f"{question} Put it in \\boxed{{}}.",
        "solutions": [f"\\boxed{{{total}}}"],
    },
}


def rows(source: str) -> list[dict[str, Any]]:
    """The rows of `builtin:NAME` or `builtin:NAME/held_out`.

    Both orders of a pair are on the same side of the split, whatever the seed.
    """
    name, _, part = source.removeprefix(BUILTIN).partition("/")
    if name not in _FORMATS or part not in ("", "held_out"):
        raise DataError(f"There is no {source}. There are {', '.join(BUILTIN + name for name in _FORMATS)}.")
    pairs = list(itertools.combinations_with_replacement(range(1, 10), 2))
    held_out = set(generator(0, "held-out sums").permutation(len(pairs))[:_HELD_OUT_PAIRS].tolist())
    return [
        _FORMATS[name](f"What is {a} + {b}?", a + b)
        for index, pair in enumerate(pairs)
        if (index in held_out) == bool(part)
        for a, b in sorted({pair, pair[::-1]})
    ]
