"""The sampler's pages, and attention over them. Without a GPU, run `tests/with-triton pytest -m kernel`."""

import numpy as np
import pytest
import torch

from tests.helpers import needs_gpu, needs_triton
from trainers.backends.on_torch.device import torch_device
from trainers.models.causal_lm.on_torch import paged_attention
from trainers.models.causal_lm.pages import PAGE, Pages, pages_for

GROUP = np.arange(3)


def test_a_group_shares_the_pages_that_its_prompt_fills_until_its_last_member_ends():
    pages, prompt = Pages(5, 4, 4 * PAGE), 2 * PAGE + 5
    assert pages.take(GROUP, np.full(3, prompt), shared=prompt)
    assert pages.table.tolist() == [[1, 2, 3, 0], [1, 2, 4, 0], [1, 2, 5, 0], [0, 0, 0, 0]]
    positions, places = pages.places(GROUP, prompt)
    assert positions.tolist() == [*range(prompt), *range(2 * PAGE, prompt), *range(2 * PAGE, prompt)]
    assert places[-5:].tolist() == list(range(5 * PAGE, 5 * PAGE + 5))

    last = np.array([3])
    pages.release(GROUP[:2])
    assert not pages.take(last, np.array([3 * PAGE]))
    assert not pages.table[3].any()
    pages.release(GROUP[2:])
    assert pages.take(last, np.array([4 * PAGE]))


def case(lengths, heads, kv_heads, width, dtype=torch.float32):
    """Rows whose pages lie all over a cache, and the answer in float64."""
    generator, count = torch.Generator().manual_seed(0), pages_for(max(lengths))
    pages = torch.randperm(len(lengths) * count, generator=generator).view(len(lengths), count)
    query = (3 * torch.randn(len(lengths), heads, width, generator=generator)).to(dtype)
    cache = torch.randn(pages.numel(), PAGE, 2, kv_heads, width, generator=generator).to(dtype)
    answers = []
    for own, numbers, length in zip(query.double(), pages, lengths, strict=True):
        key, value = cache[numbers].flatten(0, 1)[:length].double().repeat_interleave(heads // kv_heads, 2).unbind(1)
        shares = (torch.einsum("nh,snh->ns", own, key) / width**0.5).softmax(1)
        answers.append(torch.einsum("ns,snh->nh", shares, value))
    return [array.to(torch_device()) for array in (query, cache, pages.int(), torch.tensor(lengths))], answers


def test_plain_attention_reads_each_rows_pages_in_parts(monkeypatch):
    monkeypatch.setattr(paged_attention, "_GATHERED_TOKENS", 6 * PAGE)
    arrays, expected = case([1, 64, 65, 130, 7], 6, 2, 8)
    torch.testing.assert_close(paged_attention.plain(*arrays).cpu(), torch.stack(expected).float())


@pytest.mark.slow
@pytest.mark.kernel
@needs_triton
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "width"),
    [([1, 64, 65, 384], 12, 2, 128), ([1, 511, 512, 513, 1500], 9, 3, 64), ([8300, 3], 2, 2, 16), ([600], 20, 1, 32)],
)
def test_the_kernel_attends_as_the_formula_says_and_to_each_row_as_if_it_were_alone(lengths, heads, kv_heads, width):
    (query, cache, pages, counts), expected = case(lengths, heads, kv_heads, width)
    attend = paged_attention.kernel_for(heads, cache)
    together = attend(query, cache, pages, counts)
    torch.testing.assert_close(together.cpu(), torch.stack(expected).float())
    assert torch.equal(attend(query[-1:], cache, pages[-1:], counts[-1:]), together[-1:])


@needs_gpu
def test_the_kernel_is_as_near_in_bfloat16_as_its_result_can_be():
    arrays, expected = case([1, 513, 4000], 12, 2, 128, torch.bfloat16)
    seen = paged_attention.kernel_for(12, arrays[1])(*arrays)
    torch.testing.assert_close(seen.cpu().double(), torch.stack(expected), rtol=2**-7, atol=2**-7)


@needs_gpu
def test_heads_too_wide_for_the_kernels_shared_memory_have_no_kernel():
    assert paged_attention.kernel_for(4, torch.zeros(1, PAGE, 2, 2, 1024, device="cuda")) is None
