"""OpenVLA-OFT against transformers' own towers and Llama, and its published layout."""

import json
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import registry
import trainers
from registry.schema.models.sizes import OPENVLA_SIZES
from robots import UserError
from robots.catalog import LIBERO
from tests.helpers import edit_json, outline, request_for, tiny, train, train_tokenizer
from trainers.cli import main
from trainers.models.openvla.architecture import DINO, SIGLIP, leaf_table
from trainers.models.openvla.model import actions_of

ENTRY, SIZE = "libero_90_grpo_openvlaoft", OPENVLA_SIZES["tiny"]
MEANS, DEVIATIONS = [[0.4, 0.5, 0.6], [0.5, 0.45, 0.5]], [[0.2, 0.25, 0.3], [0.5, 0.5, 0.4]]
LOW, HIGH = np.linspace(-0.9, -0.3, 7), np.linspace(0.2, 0.8, 7)


@pytest.fixture
def weights():
    """Saved in `published`, with constants other than the defaults."""
    rng, folder = np.random.default_rng(0), Path("published")
    leaves = leaf_table(registry.OpenVLAOFTConfig(variant="tiny"))
    weights = {
        leaf.name: (rng.standard_normal(leaf.shape) * 0.1 + (leaf.init.scale == 1)).astype(np.float32)
        for leaf in leaves
    }
    folder.mkdir()
    shards = {name: f"model-0000{1 + name.startswith('language')}-of-00002.safetensors" for name in weights}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    action = {"q01": LOW.tolist(), "q99": HIGH.tolist(), "mask": [True] * 6 + [False]}
    files = {
        "model.safetensors.index.json": {"weight_map": shards},
        "config.json": {
            "text_config": {"rms_norm_eps": 0.01},
            "norm_stats": {"bridge": {"action": action | {"q01": [0] * 7}}},
        },
        "preprocessor_config.json": {"means": MEANS, "stds": DEVIATIONS},
        "dataset_statistics.json": {
            "libero_90_no_noops_trajall": {"action": action},
            "mine_no_noops": {"action": action},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    train_tokenizer(folder / "tokenizer.model")
    return weights


def tower(weights, prefix, pixels):
    """The patches after the second-last block, from a model that has all of its blocks."""
    own = {
        name.removeprefix(f"{prefix}."): torch.tensor(w) for name, w in weights.items() if name.startswith(f"{prefix}.")
    }
    size = SIZE.dino if prefix == DINO else SIZE.siglip
    sizes = {"hidden_size": size.width, "num_hidden_layers": size.depth, "num_attention_heads": size.num_heads}
    sizes |= {"image_size": SIZE.image_size, "patch_size": 14, "layer_norm_eps": 1e-6, "hidden_act": "gelu"}
    if prefix == DINO:
        model = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**sizes))
        ends, layers = model.embeddings, model.encoder.layer
        positions = torch.nn.functional.pad(own["pos_embed"], (0, 0, 1, 0))  # theirs has one for the class token
        pairs = [(ends.cls_token, own["cls_token"]), (ends.register_tokens, own["reg_token"])]
        pairs.append((ends.position_embeddings, positions))
    else:
        model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes, intermediate_size=size.mlp_dim))
        ends, layers = model.embeddings, model.encoder.layers
        pairs = [(ends.position_embedding.weight, own["pos_embed"][0])]

    def of_kind(module, kind):
        return [part for part in module.modules() if isinstance(part, kind)]

    modules = [(*of_kind(ends, torch.nn.Conv2d), "patch_embed.proj", ...)]
    for index, layer in enumerate(layers):
        linear = {
            name.rpartition(".")[2]: part for name, part in layer.named_modules() if isinstance(part, torch.nn.Linear)
        }
        for place, names in enumerate((("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"))):
            found = linear.pop(next(name for name in names if name in linear))
            modules.append((found, f"blocks.{index}.attn.qkv", slice(place * size.width, (place + 1) * size.width)))
        parts = (*linear.values(), *of_kind(layer, torch.nn.LayerNorm))
        names = ("attn.proj", "mlp.fc1", "mlp.fc2", "norm1", "norm2")
        modules += [(part, f"blocks.{index}.{name}", ...) for part, name in zip(parts, names, strict=True)]
        scales = [value for name, value in layer.named_parameters() if name.endswith("lambda1")]
        pairs += [(scale, own[f"blocks.{index}.ls{branch}.scale_factor"]) for branch, scale in enumerate(scales, 1)]
    pairs += [
        (getattr(part, kind), own[f"{name}.{kind}"][rows])
        for part, name, rows in modules
        for kind in ("weight", "bias")
    ]
    for parameter, value in pairs:
        parameter.copy_(value)
    return model.eval()(pixel_values=pixels, output_hidden_states=True).hidden_states[-2][:, -16:]


@torch.no_grad()
def their_logits(weights, image, prompts, *, causal):
    """With the prompt padded to 128 ids after its first, as RLinf lays it out."""
    copies = [(image / 255 - mean) / deviation for mean, deviation in zip(MEANS, DEVIATIONS, strict=True)]
    pixels = [torch.tensor(copy, dtype=torch.float32).permute(0, 3, 1, 2) for copy in copies]
    x = torch.cat([tower(weights, DINO, pixels[0]), tower(weights, SIGLIP, pixels[1])], dim=-1)
    for number in (1, 2, 3):
        x = x @ torch.tensor(weights[f"projector.fc{number}.weight"]).T + torch.tensor(
            weights[f"projector.fc{number}.bias"]
        )
        x = torch.nn.functional.gelu(x) if number < 3 else x

    width, depth, mlp_dim, heads, vocab_size = attrs.astuple(SIZE.llama)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=mlp_dim,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        rms_norm_eps=0.01,
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    llama.load_state_dict(
        {name.partition(".")[2]: torch.tensor(w) for name, w in weights.items() if name.startswith("language")}
    )
    padding = vocab_size - 64
    ids = torch.tensor([[prompt[0], *[padding] * (128 - len(prompt)), *prompt[1:]] for prompt in prompts])
    text, ones = llama.model.embed_tokens(ids), torch.ones(len(ids), 56, dtype=torch.bool)
    x = torch.cat([text[:, :1], x, text[:, 1:], torch.zeros(len(ids), 56, width)], dim=1)
    valid = torch.cat([ones[:, :17], ids[:, 1:] != padding, ones], dim=1)
    mask = valid if causal else torch.where(valid, 0, -torch.inf)[:, None, None].expand(-1, 1, valid.shape[1], -1)
    logits = llama(inputs_embeds=x, attention_mask=mask, position_ids=valid.cumsum(dim=1) - 1).logits
    return logits[:, 16 + 127 : 16 + 127 + 56, padding - 256 : padding].reshape(-1, 8, 7, 256).numpy()


def test_it_agrees_with_transformers_and_only_if_attention_is_not_causal(weights):
    image = np.random.default_rng(1).integers(0, 256, (2, 56, 56, 3), np.uint8)
    prompts = [[1, 5, 6, 7, 8, 9, 10], [1, 300, 20]]
    tokens = np.array([prompt + [0] * (12 - len(prompt)) for prompt in prompts])
    batch = {"image": {"base_0_rgb": image}, "tokenized_prompt": tokens, "tokenized_prompt_mask": tokens > 0}
    ours = trainers.load_model("published", dtype="float32").logits(batch)
    np.testing.assert_allclose(ours, their_logits(weights, image, prompts, causal=False), rtol=1e-4, atol=1e-5)
    assert np.abs(ours - their_logits(weights, image, prompts, causal=True)).max() > 0.05


def test_the_full_size_has_the_published_number_of_parameters():
    assert sum(leaf.size for leaf in outline(registry.get(ENTRY)).leaves) == 7_541_237_184


def test_tokens_decode_to_the_bins_that_encoded_them():
    actions = np.linspace(-1, 1, 1001)
    ids = 32000 - np.digitize(actions, np.linspace(-1, 1, 256))
    assert np.abs(actions_of(ids - 31744) - actions).max() <= 1 / 255 + 1e-12


def test_a_published_folder_is_served_with_its_prompt_statistics_and_gripper(weights):
    greedy = registry.override(registry.get(ENTRY), ["model.temperature=0"])
    policy, request = trainers.load_policy("published", dtype="float32", config=greedy), request_for(LIBERO)
    batch = policy.batch_of([{**request, "prompt": "Open The Drawer"}])
    pieces = trainers.checkpoint.folder.Checkpoint("published").tokenizer
    question = pieces.encode("In: What action should the robot take to open the drawer?\nOut: ", bos=True)
    assert batch["tokenized_prompt"][batch["tokenized_prompt_mask"]].tolist() == question
    assert policy.describe()["cameras"]["observation/image"] is None  # a client would add borders

    bins = np.clip(255 - policy.model.logits(policy.batch_of([request]))[0].argmax(axis=-1), 0, 254)
    normalised, actions = -1 + (2 * bins + 1) / 255, policy.infer(request)["actions"]
    np.testing.assert_allclose(actions[:, :6], (LOW + (normalised + 1) / 2 * (HIGH - LOW + 1e-8))[:, :6], atol=1e-12)
    np.testing.assert_array_equal(actions[:, 6], np.where(normalised[:, 6] > 0.5, -1, 1))

    def with_key(key):
        config = registry.override(greedy, [f"data.assets.asset_id={key}"])
        return trainers.load_policy("published", dtype="float32", config=config).infer(request)["actions"]

    np.testing.assert_array_equal(with_key("mine"), actions)
    assert (with_key("bridge")[:, :6] > 0).all()
    with pytest.raises(UserError, match=r"no statistics named libero_9\..* libero_90_no_noops_trajall, mine_no_noops"):
        with_key("libero_9")


def test_sampled_tokens_follow_the_tempered_softmax(weights):
    policy = trainers.load_policy("published", dtype="float32", config=ENTRY)
    batch = policy.batch_of([request_for(LIBERO)] * 200)
    quantiles = torch.special.ndtri((torch.arange(200.0) + 0.5) / 200).numpy()
    choices, log_probs = policy.model.choose(batch, np.broadcast_to(quantiles[:, None, None], (200, 8, 7)), None)
    expected = torch.tensor(policy.model.logits(batch)[0, 2, 3] / 1.6).softmax(dim=0).numpy()
    drawn = choices.chosen[:, 2, 3]
    assert np.abs(np.bincount(drawn, minlength=256).cumsum() / 200 - expected.cumsum()).max() < 1 / 200
    np.testing.assert_allclose(np.exp(log_probs[:, 2, 3]), expected[drawn], rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.pop("projector.fc3.bias"), "projector.fc3.bias is missing"),
        (lambda tensors: tensors.update({"action_head.weight": np.zeros(3, np.float32)}), "action_head.weight"),
        (lambda tensors: tensors.update({f"{DINO}.reg_token": np.zeros((1, 2, 24), np.float32)}), "not [1, 4, 24]"),
    ],
)
def test_every_tensor_must_fit_and_have_a_use(weights, capsys, change, said):
    tensors = load_file(shard := "published/model-00001-of-00002.safetensors")
    change(tensors)
    save_file(tensors, shard)
    assert train("--weight-loader.params-path=published", "--dry-run", entry=ENTRY) == 2
    assert said in capsys.readouterr().err
    with pytest.raises(UserError, match="not a whole OpenVLA-OFT"):
        trainers.load_model("published")


def test_the_value_head_of_rlinfs_ppo_is_passed_over(weights):
    def actions():
        policy = trainers.load_policy("published", dtype="float32", config=ENTRY)
        return policy.infer(request_for(LIBERO), noise=np.zeros((8, 7)))["actions"]

    before, shard = actions(), "published/model-00001-of-00002.safetensors"
    save_file(load_file(shard) | {"value_head.head_l1.weight": np.zeros((4, 3), np.float32)}, shard)
    np.testing.assert_array_equal(actions(), before)
    flags = "--weight-loader.params-path=published", "--data.assets.asset-id=mine", "--dry-run"
    assert train(*flags, entry=ENTRY) == 0


def test_lora_trains_only_adapters_and_converts_back_to_the_published_layout(weights):
    flags = ("--weight-loader.params-path=published", "--data.assets.asset-id=mine", "--model.lora-rank=4")
    run = trainers.train(tiny(ENTRY, *flags, "--model.lora-alpha=8", "--algorithm.eval-episodes=0"))
    trained = trainers.read_params(run.path)
    assert all(np.array_equal(trained[name], value) for name, value in weights.items())
    assert all(value.any() for name, value in trained.items() if "lora_B" in name)
    assert {f"{DINO}.patch_embed.proj.lora_A.weight", "language_model.lm_head.lora_B.weight"} <= trained.keys()

    assert main(["convert", str(run.path), "merged", "--to", "hf"]) == 0
    assert trainers.read_params("merged").keys() == weights.keys()
    for name in ("config.json", "dataset_statistics.json", "preprocessor_config.json", "tokenizer.model"):
        assert Path("merged", name).read_bytes() == Path("published", name).read_bytes()
    ours = trainers.load_policy(run.path)
    batch = ours.batch_of([request_for(LIBERO)])
    logits = {name: trainers.load_model(name, dtype="float32").logits(batch) for name in ("merged", "published")}
    np.testing.assert_allclose(logits["merged"], ours.model.logits(batch), atol=2e-5)
    assert np.abs(logits["merged"] - logits["published"]).max() > 1e-3


def test_broken_small_files_are_named(weights, capsys):
    edit_json("published/dataset_statistics.json", lambda sets: sets["mine_no_noops"]["action"]["q99"].pop())
    assert train("--weight-loader.params-path=published", "--data.assets.asset-id=mine", entry=ENTRY) == 2
    assert "mine_no_noops.action in" in capsys.readouterr().err
    edit_json("published/preprocessor_config.json", lambda values: values.update(means=[[None] * 3] * 2))
    with pytest.raises(UserError, match="means and stds is not finite"):
        trainers.load_model("published")
    Path("published/model-00002-of-00002.safetensors").unlink()
    assert train("--weight-loader.params-path=published", entry=ENTRY) == 2
    assert "lacks shards that its index lists" in capsys.readouterr().err
