"""A language model's sizes, from its `config.json`, and the table of its weights under transformers' names."""

import json
from collections.abc import Mapping
from typing import Any, get_args

import attrs

from registry.schema import CausalLM
from registry.schema.models.causal_lm import Family
from robots.errors import UserError
from trainers.core.leaves import Init, Leaf

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")


@attrs.frozen(kw_only=True)
class Architecture:
    """The sizes of a language model.

    `config_json` is its whole config file, from which transformers builds the layers.
    """

    config_json: str = attrs.field(repr=False)
    family: Family
    vocab_size: int
    width: int
    depth: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    tied: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: object) -> "Architecture":
        if (family := config.get("model_type", "")) not in get_args(Family):
            raise UserError(f"{source} describes a {family!r} model. Give one of {', '.join(get_args(Family))}.")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        odd = [name for name in _UNSUPPORTED if config.get(name)]
        odd += ["hidden_act"] * (config.get("hidden_act", "silu") != "silu")
        odd += ["rope_scaling"] * (rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"))
        if odd:
            raise UserError(f"{source} sets {', '.join(odd)}, which trainbook does not train. Give a plain model.")
        try:
            width, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
            return cls(
                config_json=json.dumps(config, indent=2),
                family=family,
                vocab_size=int(config["vocab_size"]),
                width=width,
                depth=int(config["num_hidden_layers"]),
                mlp_width=int(config["intermediate_size"]),
                heads=heads,
                kv_heads=int(config.get("num_key_value_heads") or heads),
                head_dim=int(config.get("head_dim") or (128 if family == "qwen3" else width // heads)),
                norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
                tied=bool(config.get("tie_word_embeddings")),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{source} lacks a size, or has one that is no number: {error}. Copy it again.") from error

    @classmethod
    def tiny(cls, family: Family, vocab_size: int) -> "Architecture":
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": family != "qwen2"}
        return cls.from_config({"model_type": family, "vocab_size": vocab_size, **sizes, **heads}, "the tiny model")

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """A layer's linear maps, each with its output and input width."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }


@attrs.frozen(kw_only=True)
class Sized:
    """What a blueprint tells the modules. `max_length` is the tokens of the longest prompt with its response."""

    size: Architecture
    lora_scale: float
    max_length: int


def leaf_table(architecture: Architecture, model: CausalLM) -> list[Leaf]:
    """The leaves of a language model. Layers are not stacked. Adapters have PEFT's names, and begin as no change."""
    normal, ones, zeros, rank = Init("normal", 0.02), Init("constant", 1.0), Init("constant", 0.0), model.lora_rank

    def leaf(name: str, shape: tuple[int, ...], init: Init, *, frozen: bool = False) -> Leaf:
        return Leaf(name=name, slice_shape=shape, init=init, part="language_model", trained=not (rank or frozen))

    def adapter(name: str, shape: tuple[int, ...], init: Init) -> Leaf:
        return Leaf(name=name, slice_shape=shape, init=init, part="language_model", adapter=True)

    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), architecture.width)
    if architecture.family == "qwen3":
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), architecture.head_dim)
    leaves = [
        leaf(name, (architecture.vocab_size, architecture.width), normal, frozen=model.freeze_embeddings)
        for name in ([EMBEDDING] if architecture.tied else [EMBEDDING, HEAD])
    ]
    for layer in (f"model.layers.{index}" for index in range(architecture.depth)):
        leaves += [leaf(f"{layer}.{name}.weight", (width,), ones) for name, width in norms.items()]
        for name, (outputs, inputs) in architecture.projections.items():
            leaves.append(leaf(f"{layer}.{name}.weight", (outputs, inputs), normal))
            if architecture.family == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
                leaves.append(leaf(f"{layer}.{name}.bias", (outputs,), zeros))
            if rank:
                leaves.append(adapter(f"{layer}.{name}.lora_A.weight", (rank, inputs), Init("uniform", inputs**-0.5)))
                leaves.append(adapter(f"{layer}.{name}.lora_B.weight", (outputs, rank), zeros))
    return [*leaves, leaf("model.norm.weight", (architecture.width,), ones)]
