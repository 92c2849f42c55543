"""The prefix's attention kernel beside plain attention. Without a GPU, run `tests/with-triton pytest -m kernel`."""

import pytest
import torch

from tests.helpers import needs_hopper, needs_triton
from trainers.backends.on_torch.attention import attention, prefix_attention, shared_key_attention
from trainers.backends.on_torch.device import torch_device

pytestmark = [pytest.mark.slow, pytest.mark.kernel]


def seen_and_gradients(attend, lengths, tokens, width, dtype):
    """For eight heads that share their keys. The padding's outputs are left out, as nothing reads them."""
    torch.manual_seed(0)
    with torch_device():
        query, key, value, error = (torch.randn(len(lengths), tokens, heads, width) for heads in (8, 1, 1, 8))
        inputs = [x.bfloat16().to(dtype).requires_grad_() for x in (2 * query, key, value)]
        is_valid = torch.arange(tokens) < torch.tensor(lengths)[:, None]
        ends = (end for row, length in enumerate(lengths) for end in (row * tokens + length, (row + 1) * tokens))
        mask = is_valid[:, None] if attend is attention else torch.tensor([0, *ends], dtype=torch.int32)
    seen = attend(*inputs, mask).float() * is_valid[..., None, None]
    return seen, *torch.autograd.grad(seen, inputs, error)


@needs_triton
def test_the_kernel_attends_to_the_valid_tokens_and_has_the_same_gradients():
    kernel, plain = (
        seen_and_gradients(way, [150, 65, 0], 150, 64, torch.float32) for way in (shared_key_attention, attention)
    )
    torch.testing.assert_close(kernel, plain, atol=5e-5, rtol=1e-5)


@needs_hopper
@pytest.mark.parametrize("lengths", [[536, 529, 280], [530]])
def test_in_bfloat16_the_kernel_is_as_near_to_float32_as_flash_attention(lengths):
    exact = seen_and_gradients(attention, lengths, 536, 256, torch.float32)
    kernel, flash = (
        seen_and_gradients(way, lengths, 536, 256, torch.bfloat16)
        for way in (torch.compile(prefix_attention, dynamic=False), prefix_attention)
    )
    for wanted, own, other in zip(exact, kernel, flash, strict=True):
        assert 0 < (own - wanted).norm() < 1.1 * (other - wanted).norm()
