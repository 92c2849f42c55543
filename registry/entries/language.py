"""The entries that train language models with GRPO."""

import attrs

from registry.schema import (
    DAPO,
    GRPO,
    GSPO,
    AdamW,
    CausalLM,
    ConstantSchedule,
    CosineSchedule,
    Prompts,
    TrainConfig,
    WeightLoader,
)

_BASE = TrainConfig(
    name="grpo", backend="torch", model=CausalLM(), data=Prompts(), algorithm=GRPO(), ema_decay=None, log_interval=1
)

_QWEN = attrs.evolve(
    _BASE,
    name="qwen_grpo",
    description="RLinf's one-GPU recipe: DeepSeek-R1-Distill-Qwen-1.5B on AReaL-boba's maths.",
    weight_loader=WeightLoader(
        params_path="deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        sha256=("model.safetensors:58858233513d76b8703e72eed6ce16807b523328188e13329257fb9594462945",),
    ),
    data=Prompts(
        train_files=("hf://datasets/inclusionAI/AReaL-boba-Data/AReaL-boba-106k.jsonl",),
        revision="1799c00be3f1216ab55a5cae3562d654dbfd7d82",
        sha256=("AReaL-boba-106k.jsonl:2ee1c91623cbbcefd144e8063d1820576099b799d174ff10fd908798b3dc32b0",),
        val_fraction=0.002,
    ),
    algorithm=GRPO(
        prompts_per_step=128,
        responses_per_prompt=2,
        prompts_per_update=32,
        max_epochs=5,
        min_response_tokens=1,
        reward_right=5.0,
        reward_wrong=-5.0,
        whiten_advantages=True,
        dual_clip=None,
    ),
    optimizer=AdamW(eps=1e-5, weight_decay=0.05, clip_gradient_norm=0.8),
    lr_schedule=ConstantSchedule(peak_lr=2e-5),
    seed=1234,
    num_train_steps=10,
    eval_interval=50,
    save_interval=50,
)

_GSM8K = "hf://datasets/openai/gsm8k/main/{}-00000-of-00001.parquet"

_QWEN3 = attrs.evolve(
    _BASE,
    name="qwen3_4b_grpo_gsm8k",
    description="verl's recipe: Qwen3-4B on GSM8K, for 15 epochs.",
    model=CausalLM(tiny_family="qwen3"),
    weight_loader=WeightLoader(params_path="Qwen/Qwen3-4B"),
    data=Prompts(train_files=(_GSM8K.format("train"),), val_files=(_GSM8K.format("test"),)),
    algorithm=GRPO(prompts_per_step=1024, responses_per_prompt=5, prompts_per_update=256, kl_coef=0.001),
    optimizer=AdamW(b2=0.999, weight_decay=0.01),
    lr_schedule=ConstantSchedule(peak_lr=1e-6),
    num_train_steps=105,
    eval_interval=5,
    save_interval=20,
    keep_period=20,
)

_DAPO = attrs.evolve(
    _BASE,
    name="qwen2_5_32b_dapo",
    description="DAPO's recipe: Qwen2.5-32B on its maths, with answers of up to 20,480 tokens. It needs many GPUs.",
    weight_loader=WeightLoader(params_path="Qwen/Qwen2.5-32B"),
    data=Prompts(
        train_files=("hf://datasets/BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet",),
        val_files=("hf://datasets/BytedTsinghua-SIA/AIME-2024/data/aime-2024.parquet",),
        max_prompt_tokens=2048,
    ),
    algorithm=DAPO(
        prompts_per_step=512,
        prompts_per_round=1536,
        responses_per_prompt=16,
        prompts_per_update=32,
        max_response_tokens=20_480,
        overlong_tokens=4096,
        reward_wrong=-1.0,
    ),
    optimizer=AdamW(b2=0.999, weight_decay=0.1),
    lr_schedule=ConstantSchedule(peak_lr=1e-6, warmup_steps=10),
    num_train_steps=400,
    eval_interval=5,
    save_interval=5,
)

_GSPO = attrs.evolve(
    _QWEN3,
    name="qwen3_4b_gspo_gsm8k",
    description="Qwen3-4B on GSM8K with the settings of verl's GSPO examples: 16 responses, 4 updates and no KL term.",
    algorithm=GSPO(prompts_per_step=512, responses_per_prompt=16, prompts_per_update=128),
)

_SMOLLM = attrs.evolve(
    _BASE,
    name="smollm_grpo",
    description="SmolLM2-135M on one-digit sums. It learns them in minutes on a CPU.",
    model=CausalLM(dtype="float32", freeze_embeddings=True, tiny_family="llama"),
    weight_loader=WeightLoader(
        params_path="hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    ),
    data=Prompts(train_files=("builtin:sums",), val_files=("builtin:sums/held_out",)),
    algorithm=GRPO(prompts_per_step=16, responses_per_prompt=8, max_response_tokens=4, val_responses_per_prompt=16),
    optimizer=AdamW(b2=0.999, weight_decay=0.0),
    # At a constant rate, the odd wrong sample of a late step undoes more than it teaches.
    lr_schedule=CosineSchedule(warmup_steps=0, peak_lr=1e-5, decay_steps=12, decay_lr=0.0),
    num_train_steps=12,
    eval_interval=12,
)

ENTRIES = (_QWEN, _QWEN3, _DAPO, _GSPO, _SMOLLM)
