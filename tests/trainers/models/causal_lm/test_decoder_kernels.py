"""The decoder's kernels. Without a GPU, run `tests/with-triton pytest -m kernel`."""

import numpy as np
import pytest
import torch

from tests.helpers import needs_hopper, needs_triton
from tests.language import save_model
from tests.trainers.models.causal_lm.ours import PROMPTS, Ours
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.replay import Replayed
from trainers.models.causal_lm.on_torch import decoder, engine
from trainers.models.causal_lm.on_torch.drawing import draw

pytestmark = [pytest.mark.slow, pytest.mark.kernel]


@needs_triton
@pytest.mark.parametrize(("family", "cores"), [("qwen2", 132), ("qwen3", 22), ("llama", 1)])
def test_the_decoders_kernels_give_the_responses_and_log_probs_of_transformers(family, cores, monkeypatch):
    """With 22 cores, a block of the gate has two pieces and may reach past the weights. With one, no block fits."""
    from trainers.models.causal_lm.on_torch import decoder_kernels, product_kernel

    monkeypatch.setattr(product_kernel, "_CORES", cores)
    sizes = {"hidden_size": 128, "intermediate_size": 1536, "head_dim": 32}
    model, steps, hidden = save_model("model", family, **sizes), [], decoder_kernels.hidden
    monkeypatch.setattr(decoder_kernels, "hidden", lambda *args: steps.append(1) or hidden(*args))
    monkeypatch.setattr(engine, "can_compile", lambda _: True)
    monkeypatch.setattr(decoder, "has_hopper_kernels", lambda _: True)
    monkeypatch.setattr(engine, "Replayed", lambda step, records: Replayed(step, records=torch.cuda.is_available()))
    ours = Ours(pytorch_compile_mode=None).sample([[0]] * 3, 3, 0, PROMPTS[1:4], max_tokens=5, end_ids=[])
    assert steps
    for prompt, (own,) in zip(PROMPTS[1:4], ours, strict=True):
        logits = model(torch.tensor(np.concatenate([prompt, own.tokens])[None])).logits[0, len(prompt) - 1 : -1]
        assert own.tokens.tolist() == logits.argmax(-1).tolist()
        np.testing.assert_allclose(own.log_probs, logits.log_softmax(-1).amax(-1).detach(), atol=1e-4)


@needs_triton
@pytest.mark.parametrize("temperature", [0.0, 0.7, 30.0])
def test_the_kernel_draws_the_same_tokens(temperature):
    """From whole logits, of which the largest are often equal."""
    from trainers.models.causal_lm.on_torch import drawing_kernel

    torch.manual_seed(0)
    with torch_device():
        rows = (3 * torch.randn(40, 9001)).round(), torch.randint(2**32, (40,)), torch.randint(20_000, (40,))
        arrays = *rows, torch.rand(9001) < 0.3, 10_000, torch.tensor(temperature)
    torch.testing.assert_close(drawing_kernel.draw(*arrays), draw(*arrays))


@needs_triton
def test_many_rows_are_gated_as_few_are(monkeypatch):
    """The rows end within a block of the second band."""
    from trainers.models.causal_lm.on_torch import product_kernel

    torch.manual_seed(0)
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    x, weight = (torch.randn(shape, device=torch_device(), dtype=dtype) / 4 for shape in ((300, 128), (512, 128)))
    few = product_kernel.gated(x, weight := product_kernel.in_reading_order(weight))
    for name, value in (("_CORES", 2), ("_BAND", 2)):
        monkeypatch.setattr(product_kernel, name, value)
    exactly = {"rtol": 0, "atol": 0} if x.is_cuda else {}
    torch.testing.assert_close(product_kernel.gated(x, weight), few, **exactly)


@needs_hopper
@pytest.mark.parametrize("pair", [1, 2])
@pytest.mark.parametrize("rows", [16, 32, 64, 128])
def test_every_block_gives_a_product_the_same_bits(rows, pair):
    from trainers.models.causal_lm.on_torch.product_kernel import _COLUMNS, _Block, _parts, in_reading_order

    torch.manual_seed(0)
    x, weights = (torch.randn(shape, device="cuda").bfloat16() / 6 for shape in ((200, 1024), (pair, 640, 1024)))
    products = x.double() @ weights.double().mT
    expected = products[0] if pair == 1 else torch.nn.functional.silu(products[0]) * products[1]
    weights = weights if pair == 1 else in_reading_order(weights.flatten(0, 1))
    first, *others = (_parts(x, weights, 1, _Block(rows, columns), ())[0] for columns in _COLUMNS)
    torch.testing.assert_close(first, expected.bfloat16(), rtol=2**-6, atol=1e-3)
    assert all(torch.equal(first, other) for other in [*others, _parts(x, weights, 1, _Block(16, 64), ())[0]])


@needs_hopper
def test_a_response_keeps_its_bits_when_its_neighbours_end_and_its_graph_shrinks():
    """At Qwen2.5-1.5B's widths. cuBLAS sums a tiny model's products in an order that depends on the rows."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "vocab_size": 151_936}
    save_model("model", **sizes, tie_word_embeddings=True)
    ours, prompts, keys = Ours(dtype="bfloat16"), [PROMPTS[1]], [np.arange(200)]
    (ending,), (endless,) = (
        ours.sample(keys, 200, 30.0, prompts, max_tokens=200, end_ids=ends) for ends in (range(3500), [])
    )
    assert sum(len(own.tokens) > 128 for own in ending) in range(1, 17)
    for own, other in zip(ending, endless, strict=True):
        np.testing.assert_array_equal(own.log_probs, other.log_probs[: len(own.tokens)])
