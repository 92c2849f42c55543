"""A model folder of a real shape without weights, and prompts of a given length, for runs from random weights.

    python benchmarks/language_stand_ins.py qwen2.5-1.5b /scratch/qwen --prompt-tokens 1024
    train qwen_grpo --exp-name x --weight-loader.params-path /scratch/qwen --weight-loader.allow-random \\
        --weight-loader.sha256 [] --data.train-files /scratch/qwen/prompts.jsonl --algorithm.reward-noise 1
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tokenizers

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "qwen2.5-1.5b": ("qwen2", 151_936, True, (1536, 8960, 28, 12, 2)),
    "r1-distill-1.5b": ("qwen2", 151_936, False, (1536, 8960, 28, 12, 2)),
    "qwen3-4b": ("qwen3", 151_936, True, (2560, 9728, 36, 32, 8)),
    "tiny": ("qwen2", 512, True, (64, 128, 2, 4, 2)),
}


def write(shape: str, folder: Path, prompt_tokens: int, prompts: int = 1024) -> None:
    """The tokenizer has a word for each id, and 0 ends a response."""
    family, vocab_size, tied, sizes = SHAPES[shape]
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family, "vocab_size": vocab_size, "tie_word_embeddings": tied, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | dict(zip(_SIZES, sizes, strict=True))))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{id}": id for id in range(1, vocab_size)} | {"<end>": 0}, "w1")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "pad_token": "<end>"}))
    ids = np.random.default_rng(0).integers(1, vocab_size, (prompts, prompt_tokens))
    rows = ({"prompt": " ".join(f"w{id}" for id in row), "solutions": ["\\boxed{1}"]} for row in ids)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    write(**vars(parser.parse_args()))
