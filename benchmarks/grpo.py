"""Time the sampler beside transformers' `generate`, and a whole GRPO step beside TRL's, from random weights.

    python benchmarks/grpo.py trainbook transformers trl
    python benchmarks/grpo.py trainbook --steps 0 --long 128x4096 8x8192 256x200-16000

Sampling is 256 different prompts of 128 tokens, with exactly 256 new tokens each. A step is 32 such prompts with 8
responses each, a seeded random reward, and one update. Each contender runs in a process of its own.
`--long` times trainbook's sampler once for each given number and length of answers. In a range, they end by chance.
"""

import argparse
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import language_stand_ins
import numpy as np
import torch

GROUP = 8


def timed(function, repeats: int) -> dict:
    """The first call compiles, and is reported apart."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return summary(seconds)


def summary(seconds: list[float]) -> dict:
    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else 0
    return {
        "median": statistics.median(seconds[1:]),
        "seconds": [round(s, 3) for s in seconds],
        "peak_gib": round(peak, 1),
    }


def prompt_ids(options) -> np.ndarray:
    vocab_size = language_stand_ins.SHAPES[options.shape][1]
    return np.random.default_rng(0).integers(1, vocab_size, (options.responses, options.prompt_tokens))


def trainbook(folder: Path, options):
    import registry
    from trainers.algorithms.grpo.training import GRPOTraining
    from trainers.backends.placement import Placement
    from trainers.launch.checks import misfits
    from trainers.launch.preflight import Preflight
    from trainers.models.generation import Sampling

    cases = [[int(number) for number in re.split("[x-]", case)] for case in options.long]
    algorithm = registry.GRPO(
        prompts_per_step=options.responses // GROUP,
        responses_per_prompt=GROUP,
        max_response_tokens=max([options.new_tokens, *(case[-1] for case in cases)]),
        min_response_tokens=options.new_tokens,
        reward_noise=1.0,
    )
    config = registry.TrainConfig(
        name="benchmark",
        run_dir=str(folder / "run"),
        backend="torch",
        model=registry.CausalLM(),
        weight_loader=registry.WeightLoader(params_path=str(folder), allow_random=True),
        data=registry.Prompts(train_files=(str(folder / "prompts.jsonl"),)),
        algorithm=algorithm,
        num_train_steps=1,
        ema_decay=None,
    )
    training = GRPOTraining(Preflight(config, fetch=True).ingredients, Placement.of(config, misfits))
    ids = prompt_ids(options)

    def sample(count, *span, looks=math.inf):
        """The lengths of answers within the span."""
        ends = range(0, language_stand_ins.SHAPES[options.shape][1], max(2, span[-1] // 4))
        room, looked = {"slots": count, "cache_tokens": training._plan.cache_tokens}, itertools.count()
        settings = Sampling(temperature=1.0, min_tokens=span[0], max_tokens=span[-1], end_ids=ends, **room)
        groups = training.sampler.sample(
            list(ids[:count]), np.arange(count)[:, None], settings, lambda: next(looked) < looks
        )
        return [len(group[0].tokens) for group in groups or ()]

    yield "sampling", timed(lambda: sample(len(ids), options.new_tokens), 3)
    for name, (count, *span) in zip(options.long, cases, strict=True):
        for halvings in range(5 if len(span) > 1 else 1):  # compiles for the rows that will be left
            sample(max(1, count >> halvings), *span, looks=1)
        start, lengths = time.perf_counter(), sample(count, *span)
        seconds = time.perf_counter() - start
        yield name, {"median": seconds, "tokens": sum(lengths), "lengths": [min(lengths), max(lengths)]}
    if options.steps:
        rows = []
        yield "step", timed(lambda: rows.append(training.step(len(rows))), options.steps) | {"last": rows[-1]}
    training.close()


def random_model(folder: Path):
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


def transformers(folder: Path, options):
    model, new = random_model(folder).eval(), options.new_tokens
    ids = torch.from_numpy(prompt_ids(options)).to(model.device)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": new, "min_new_tokens": new, "pad_token_id": 0}
    yield (
        "sampling",
        timed(
            lambda: model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation="static", **settings),
            3,
        ),
    )


def trl(folder: Path, options):
    """With bfloat16 weights, which spares it the float32 copy that trainbook updates."""
    import datasets
    import transformers
    import trl

    rng, ends = np.random.default_rng(0), [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    def random_reward(completions, **_):
        return rng.standard_normal(len(completions)).tolist()

    micro_batch = min(32, options.responses)
    settings = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=options.responses // micro_batch,
        num_generations=GROUP,
        max_completion_length=options.new_tokens,
        generation_kwargs={"min_new_tokens": options.new_tokens},
        max_steps=1 + options.steps,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"prompt": json.loads(line)["prompt"]} for line in (folder / "prompts.jsonl").read_text().splitlines()]
    trl.GRPOTrainer(
        random_model(folder),
        reward_funcs=random_reward,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left"),
        callbacks=[Clock()],
    ).train()
    yield "step", summary(np.diff(ends).tolist()) | {"version": trl.__version__}


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")  # TRL reports its use
    contenders = {function.__name__: function for function in (trainbook, transformers, trl)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contenders", nargs="+", choices=contenders)
    parser.add_argument("--shape", choices=language_stand_ins.SHAPES, default="qwen2.5-1.5b")
    for name, default in (("responses", 256), ("prompt-tokens", 128), ("new-tokens", 256), ("steps", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--long", nargs="+", default=[], metavar="ANSWERSxTOKENS")
    options = parser.parse_args()
    if options.long and options.steps:
        parser.error("--long needs --steps 0")
    if len(options.contenders) > 1:
        for name in options.contenders:
            subprocess.run([sys.executable, __file__, name, *(word for word in sys.argv[1:] if word not in contenders)])
        return
    with tempfile.TemporaryDirectory() as folder:
        language_stand_ins.write(options.shape, Path(folder), options.prompt_tokens)
        for what, result in contenders[options.contenders[0]](Path(folder), options):
            rate = round(result.pop("tokens", options.responses * options.new_tokens) / result.pop("median"))
            print(json.dumps({options.contenders[0]: what, "new_tokens_per_second": rate, **result}), flush=True)


if __name__ == "__main__":
    main()
