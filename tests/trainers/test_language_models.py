"""The trained model and the sampler, against transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch

import registry
from tests.language import save_model
from trainers.launch.checks import backend
from trainers.models.causal_lm import weights
from trainers.models.causal_lm.backend import LanguageBlueprint, Targets
from trainers.models.causal_lm.on_torch import model as torch_model
from trainers.models.causal_lm.on_torch.sampler import draw
from trainers.models.causal_lm.tokenizer import PretrainedTokenizer
from trainers.models.generation import Packed, Sampling

PROMPTS = [np.random.default_rng(length).integers(2, 260, length) for length in (1, 9, 4, 17, 9, 30)]
ENDS = list(range(1, 260, 12))  # so many that responses end at all sorts of lengths
each_family = pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])


def learner_of(folder="model", *, recompute=False, **settings):
    model = registry.CausalLM(dtype="float32", **settings)
    found = weights.find(Path(folder), registry.WeightLoader(), model, seed=0)
    blueprint = LanguageBlueprint(architecture=found.architecture, model=model, max_length=64, recompute=recompute)
    algorithm = registry.GRPO(temperature=0.7)
    return backend.load().learner(
        blueprint, registry.AdamW(), algorithm, {"params": found.source}, 0, found.source
    ), blueprint


def sample(learner, keys, slots, temperature=0.7, prompts=PROMPTS, **more):
    settings = Sampling(temperature=temperature, max_tokens=20, end_ids=ENDS, slots=slots, **more)
    return learner.sampler.sample(prompts, np.asarray(keys), settings, lambda: True)


@each_family
def test_greedy_responses_are_those_of_transformers(family):
    model = save_model("model", family)
    ours = [
        group[0].tokens.tolist() for group in sample(learner_of()[0], [[0]] * 6, slots=2, temperature=0, min_tokens=2)
    ]
    settings = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 2, "eos_token_id": ENDS, "pad_token_id": 0}
    assert ours == [
        model.generate(torch.tensor(prompt[None]), **settings)[0, len(prompt) :].tolist() for prompt in PROMPTS
    ]
    assert len(set(map(len, ours))) > 2


@each_family
def test_log_probs_and_gradients_without_padding_are_those_of_transformers(family, monkeypatch):
    monkeypatch.setattr(torch_model, "HEAD_TOKENS", 16)
    model, (learner, blueprint) = save_model("model", family), learner_of(recompute=family != "llama")
    completions = [group[0] for group in sample(learner, np.arange(6)[:, None], slots=6)]
    pairs = [(prompt, own.tokens) for prompt, own in zip(PROMPTS, completions, strict=True)]

    def log_probs(prompt, response):
        logits = model(torch.tensor(np.concatenate([prompt, response])[None])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.7).log_softmax(-1)[np.arange(len(response)), response]

    theirs, batch = torch.cat([log_probs(*pair) for pair in pairs]), Packed.of(pairs)
    sampled = np.concatenate([own.log_probs for own in completions])
    for ours in (learner.log_probs(batch), learner.reference_log_probs([batch])[0], sampled):
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5)

    advantage = np.random.default_rng(0).standard_normal(len(theirs), np.float32)
    learner.accumulate(batch, Targets(advantage, np.full_like(advantage, 0.01), sampled, None, None))
    (-0.01 * torch.tensor(advantage) * theirs).sum().backward()
    assert {leaf.name for leaf in blueprint.leaves} == dict(model.named_parameters()).keys()
    for leaf in blueprint.leaves:
        np.testing.assert_allclose(
            learner.fetch("gradient", leaf, None)(), model.get_parameter(leaf.name).grad, atol=1e-5
        )


def test_a_response_depends_on_its_key_and_not_on_its_slot_or_neighbours():
    save_model("model")
    learner, keys = learner_of()[0], np.arange(18).reshape(6, 3)
    roomy, tight = (
        [[own.tokens.tolist() for own in group] for group in sample(learner, keys, slots)] for slots in (18, 4)
    )
    assert roomy == tight
    assert sample(learner, keys[3:4, 1:2], 1, prompts=PROMPTS[3:4])[0][0].tokens.tolist() == roomy[3][1]
    responses = [tuple(tokens) for group in roomy for tokens in group]
    assert len(set(responses)) > 15
    assert all(not set(tokens[:-1]) & set(ENDS) and (tokens[-1] in ENDS or len(tokens) == 20) for tokens in responses)


@pytest.mark.parametrize("varied", ["keys", "index"])
def test_tokens_are_drawn_with_their_probabilities(varied):
    count, logits = 100_000, torch.linspace(-6, 2, 40)
    inputs = {"keys": torch.full((count,), 7), "index": torch.full((count,), 3)} | {varied: torch.arange(count)}
    tokens, _ = draw(
        logits.expand(count, -1),
        **inputs,
        may_end=torch.ones(count, dtype=bool),
        is_end=logits > 9,
        temperature=torch.tensor(2.0),
    )
    expected = count * (logits / 2).softmax(0)
    chi_square = ((torch.bincount(tokens, minlength=40) - expected) ** 2 / expected).sum()
    assert 15 < chi_square < 75  # holds 99.9% of the time, at 39 degrees of freedom


def test_the_sampler_follows_the_adapters_and_the_reference_does_not():
    save_model("model", dtype=torch.bfloat16)
    learner, blueprint = learner_of(lora_rank=4, lora_alpha=8)
    batch = Packed.of([(PROMPTS[1], PROMPTS[2])])
    before, ones = learner.log_probs(batch), np.ones(4, np.float32)
    learner.accumulate(batch, Targets(ones, ones, ones, None, None))
    learner.apply(0.01, 1.0)
    assert (learner.log_probs(batch) > before + 0.1).all()
    np.testing.assert_allclose(learner.reference_log_probs([batch])[0], before, atol=1e-6)
    own = sample(learner, [[1]], 1, prompts=PROMPTS[5:], min_tokens=5)[0][0]
    np.testing.assert_allclose(own.log_probs, learner.log_probs(Packed.of([(PROMPTS[5], own.tokens)])), atol=2e-5)
    assert all(leaf.trained == ("lora_" in leaf.name) for leaf in blueprint.leaves)


def test_text_gets_one_start_token_and_only_a_chat_gets_the_template():
    save_model("model")
    tokenizer = PretrainedTokenizer(Path("model"), Path("model"))
    plain, started, chat = tokenizer.encode(["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
    assert (plain, plain[0], chat.count(0), tokenizer.end_ids) == (started, 0, 1, [1])
    assert tokenizer.decode([plain, [*chat, 259]]) == ["hi", "user: hiA:"]
