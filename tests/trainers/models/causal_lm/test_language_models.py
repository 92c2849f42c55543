"""The trained model and the sampler, against transformers."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import edit_json
from tests.language import save_model, save_tokenizer
from tests.trainers.models.causal_lm.ours import ENDS, PROMPTS, Ours
from tests.vectors import assert_matches, case
from trainers.algorithms.grpo.targets import Targets
from trainers.backends.on_torch.replay import Replayed
from trainers.models.causal_lm import rollout
from trainers.models.causal_lm.on_torch import engine, paged_attention
from trainers.models.causal_lm.on_torch import model as torch_model
from trainers.models.causal_lm.on_torch.drawing import draw
from trainers.models.causal_lm.on_torch.model import score_logits
from trainers.models.causal_lm.tokenizer import PretrainedTokenizer
from trainers.models.generation import Packed

each_family = pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])


@each_family
def test_greedy_responses_are_those_of_transformers(family):
    model = save_model("model", family)
    ours = [group[0].tokens.tolist() for group in Ours().sample([[0]] * 6, slots=2, temperature=0, min_tokens=2)]
    settings = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 2, "eos_token_id": ENDS, "pad_token_id": 0}
    assert ours == [
        model.generate(torch.tensor(prompt[None]), **settings)[0, len(prompt) :].tolist() for prompt in PROMPTS
    ]
    assert len(set(map(len, ours))) > 2


@each_family
def test_log_probs_and_gradients_without_padding_are_those_of_transformers(family, monkeypatch):
    monkeypatch.setattr(torch_model, "HEAD_TOKENS", 16)
    model, ours = save_model("model", family), Ours(recompute=family != "llama")
    completions = [group[0] for group in ours.sample(np.arange(6)[:, None], slots=6)]
    pairs = [(prompt, own.tokens) for prompt, own in zip(PROMPTS, completions, strict=True)]

    def log_probs(prompt, response):
        logits = model(torch.tensor(np.concatenate([prompt, response])[None])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.7).log_softmax(-1)[np.arange(len(response)), response]

    theirs, batch = torch.cat([log_probs(*pair) for pair in pairs]), Packed.of(pairs)
    sampled = np.concatenate([own.log_probs for own in completions])
    for found in (ours.log_probs(batch), ours.reference.log_probs([batch], 0.7)[0], sampled):
        np.testing.assert_allclose(found, theirs.detach(), atol=2e-5)

    advantage = np.random.default_rng(0).standard_normal(len(theirs), np.float32)
    ours.accumulate(batch, Targets(advantage, np.full_like(advantage, 0.01), sampled, None, None))
    (-0.01 * torch.tensor(advantage) * theirs).sum().backward()
    assert {leaf.name for leaf in ours.leaves} == dict(model.named_parameters()).keys()
    for leaf in ours.leaves:
        np.testing.assert_allclose(
            ours.learner.fetch("gradient", leaf, None)(), model.get_parameter(leaf.name).grad, atol=1e-5
        )


def test_in_bfloat16_the_sampler_is_as_near_to_float32_as_the_trainer():
    """On a GPU, this takes the ways that float32 does not: FlashAttention, and on Hopper the decoder's kernels."""
    save_model("model", hidden_size=128, intermediate_size=256)
    ours = Ours(dtype="bfloat16")
    completions = [group[0] for group in ours.sample(np.arange(6)[:, None], slots=6, end_ids=[])]
    batch = Packed.of([(prompt, own.tokens) for prompt, own in zip(PROMPTS, completions, strict=True)])
    exact, sampled = Ours().log_probs(batch), np.concatenate([own.log_probs for own in completions])
    assert np.abs(sampled - exact).mean() < 2 * np.abs(ours.log_probs(batch) - exact).mean()


def test_a_response_depends_on_its_key_and_not_on_its_slot_or_neighbours():
    save_model("model")
    ours, keys = Ours(), np.arange(18).reshape(6, 3)
    roomy, tight = ([[own.tokens.tolist() for own in group] for group in ours.sample(keys, slots)] for slots in (18, 4))
    assert roomy == tight
    assert ours.sample(keys[3:4, 1:2], 1, prompts=PROMPTS[3:4])[0][0].tokens.tolist() == roomy[3][1]
    responses = [tuple(tokens) for group in roomy for tokens in group]
    assert len(set(responses)) > 15
    assert all(not set(tokens[:-1]) & set(ENDS) and (tokens[-1] in ENDS or len(tokens) == 20) for tokens in responses)


def decode_as_on_a_gpu(monkeypatch):
    """With idle rows, and with steps past a response's end."""
    monkeypatch.setattr(engine, "can_compile", bool)
    monkeypatch.setattr(engine, "Replayed", lambda step, records: Replayed(step, records=False))
    monkeypatch.setattr(paged_attention, "kernel_for", lambda *_: paged_attention.plain)


@pytest.mark.parametrize(("min_tokens", "steps"), [(2, [17]), (40, [49]), (140, [128, 17]), (200, [128, 71])])
def test_the_device_decodes_until_soon_after_a_response_ends(min_tokens, steps, monkeypatch):
    save_model("model")
    decode_as_on_a_gpu(monkeypatch)
    decode, drawn = engine.TorchEngine.decode, []
    monkeypatch.setattr(engine.TorchEngine, "decode", lambda *args: drawn.append(decode(*args)) or drawn[-1])
    Ours().sample([[0]], 1, prompts=PROMPTS[1:2], min_tokens=min_tokens, max_tokens=200, end_ids=range(0, 260, 2))
    assert [tokens.shape[1] for tokens, _ in drawn] == steps


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_long_responses_in_a_small_cache_are_those_of_a_large_one(as_on_a_gpu, monkeypatch):
    model, ours, keys = save_model("model"), Ours(), np.arange(9).reshape(3, 3)
    prompts = [np.random.default_rng(length).integers(2, 260, length) for length in (64, 150, 3)]
    long = {"prompts": prompts, "max_tokens": 170, "end_ids": [7], "temperature": 3.0}
    roomy = ours.sample(keys, 9, **long)

    monkeypatch.setattr(rollout, "_HEAD_START", 1)
    if as_on_a_gpu:
        decode_as_on_a_gpu(monkeypatch)
    read, rows_read = engine.TorchEngine.read, []
    monkeypatch.setattr(engine.TorchEngine, "read", lambda *args: rows_read.extend(args[2].drawn) or read(*args))
    tight = ours.sample(keys, 9, cache_tokens=1, **long)

    assert max(rows_read) > 0  # a response was set aside, and read again
    assert len({len(own.tokens) for group in tight for own in group}) > 2
    for prompt, group, expected in zip(prompts, tight, roomy, strict=True):
        for own, other in zip(group, expected, strict=True):
            assert own.tokens.tolist() == other.tokens.tolist()
            logits = model(torch.tensor(np.concatenate([prompt, own.tokens])[None])).logits[0, len(prompt) - 1 : -1]
            theirs = (logits / 3).log_softmax(-1)[np.arange(len(own.tokens)), own.tokens]
            np.testing.assert_allclose(own.log_probs, theirs.detach(), atol=2e-5)


def test_the_cache_is_freed_when_sampling_ends_and_not_by_a_later_collection(monkeypatch):
    save_model("model")
    ours, caches, plain = Ours(), [], paged_attention.plain
    monkeypatch.setattr(paged_attention, "plain", lambda *args: caches.append(weakref.ref(args[1])) or plain(*args))
    gc.disable()
    try:
        ours.sample([[0]] * 6, slots=6)
        assert {cache() for cache in caches} == {None}
    finally:
        gc.enable()


@pytest.mark.parametrize("varied", ["keys", "index"])
def test_tokens_are_drawn_with_their_probabilities(varied):
    count, logits = 100_000, torch.linspace(-6, 2, 40)
    inputs = {"keys": torch.full((count,), 7), "index": torch.full((count,), 3)} | {varied: torch.arange(count)}
    tokens, _ = draw(logits.expand(count, -1), **inputs, is_end=logits > 9, min_tokens=0, temperature=torch.tensor(2.0))
    expected = count * (logits / 2).softmax(0)
    chi_square = ((torch.bincount(tokens, minlength=40) - expected) ** 2 / expected).sum()
    assert 15 < chi_square < 75  # holds 99.9% of the time, at 39 degrees of freedom


def test_the_sampler_follows_the_adapters_and_the_reference_does_not():
    save_model("model", dtype=torch.bfloat16)
    ours = Ours(lora_rank=4, lora_alpha=8)
    batch = Packed.of([(PROMPTS[1], PROMPTS[2])])
    before, ones = ours.log_probs(batch), np.ones(4, np.float32)
    ours.accumulate(batch, Targets(ones, ones, ones, None, None))
    ours.learner.apply(0.01, 1.0)
    assert (ours.log_probs(batch) > before + 0.1).all()
    np.testing.assert_allclose(ours.reference.log_probs([batch], 0.7)[0], before, atol=1e-6)
    own = ours.sample([[1]], 1, prompts=PROMPTS[5:], min_tokens=5)[0][0]
    np.testing.assert_allclose(own.log_probs, ours.log_probs(Packed.of([(PROMPTS[5], own.tokens)])), atol=2e-5)
    assert all(leaf.trained == ("lora_" in leaf.name) for leaf in ours.leaves)


def test_text_gets_one_start_token_and_only_a_chat_gets_the_template():
    save_model("model")
    tokenizer = PretrainedTokenizer(Path("model"), Path("model"))
    plain, started, chat = tokenizer.encode(["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
    assert (plain, plain[0], chat.count(0), tokenizer.end_ids) == (started, 0, 1, [1])
    assert tokenizer.decode([plain, [*chat, 259]]) == ["hi", "user: hiA:"]


def test_log_probs_and_entropy_at_a_temperature():
    given = case("logits")
    log_prob, entropy = score_logits(torch.tensor(given["logits"]), torch.tensor(given["target"]), 1.6)
    assert_matches(log_prob, given["rlinf.logp"])
    assert_matches(entropy, given["verl.entropy"])


@pytest.mark.parametrize(
    ("settings", "in_post_processor", "starts"),
    [
        ({"add_bos_token": True}, False, 1),
        ({"add_bos_token": True}, True, 1),
        ({"tokenizer_class": "LlamaTokenizerFast"}, False, 1),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}, False, 0),
        ({"add_bos_token": True, "bos_token": None}, False, 0),
    ],
)
def test_a_start_token_that_the_config_asks_for_is_added_once_and_a_resume_keeps_its_own(
    settings, in_post_processor, starts
):
    def start_tokens(folder, **options):
        tokenizer = PretrainedTokenizer(Path(folder), None, **options)
        encoded = tokenizer.encode(["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
        return [tokens.count(0) for tokens in encoded], tokenizer.files

    save_tokenizer("model")
    edit_json("model/tokenizer_config.json", lambda config: config.update(settings))
    if not in_post_processor:
        edit_json("model/tokenizer.json", lambda whole: whole.update(post_processor=whole["decoder"]))
    counts, files = start_tokens("model")
    assert counts == [starts, 1, 1]

    Path("checkpoint").mkdir()
    for name, content in files.items():
        Path("checkpoint", name).write_bytes(content)
    assert start_tokens("checkpoint", as_stored=True)[0] == counts
    # Release 0.1.0 stored the files as they were, and went by the post-processor alone.
    assert start_tokens("model", as_stored=True)[0] == [in_post_processor, 1, 1]
