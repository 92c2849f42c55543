"""Attention of queries [B, T, N, H] over keys and values [B, S, K, H], by the kernel that suits each case."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainers.backends.on_torch.compiler import is_compiling_for_hopper

_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The attention kernels, fastest first. Torch takes the first that the card has for the inputs."""


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention over the keys for which `mask` [B, T or 1, S] is true."""
    group = query.shape[2] // key.shape[2]
    # Only some kernels share keys between heads; all take a broadcast view.
    key, value = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (key, value))
    with sdpa_kernel(_KERNELS, set_priority=True):
        heads = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None if mask is None else mask[:, None]
        )
    return heads.transpose(1, 2)


def few_queries_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Attention for a suffix, whose few queries would leave a fused kernel idle.

    Heads that share keys are treated as more queries.
    """
    size, length, _, width = query.shape
    query, missing = query.unflatten(2, (key.shape[2], -1)), -key.shape[1] % 8  # cuBLAS is slow on other lengths
    key, value = (F.pad(x, (0, 0, 0, 0, 0, missing)) for x in (key, value))
    mask = F.pad(mask, (0, missing))
    scores = torch.einsum("btkgh,bskh->bktgs", query.float(), key.float()) * width**-0.5
    shares = scores.masked_fill(~mask[:, None, :, None], -torch.inf).softmax(dim=-1)
    return torch.einsum("bktgs,bskh->btkgh", shares.to(value.dtype), value).reshape(size, length, -1, width)


def prefix_mask(x: Tensor, length: Tensor) -> Tensor:
    """The mask for `prefix_attention` among the first `length` [B] tokens of `x` [B, S, width].

    A dense mask costs the fused kernels half their speed. So where FlashAttention runs, each sample is given to it as
    two sequences, its valid tokens and its padding, and the mask is their bounds: int32 [2 * B + 1].
    """
    size, tokens, _ = x.shape
    if not has_flash(x):
        return torch.arange(tokens, device=x.device) < length[:, None, None]
    starts = tokens * torch.arange(size, device=x.device, dtype=torch.int32)
    return F.pad(torch.stack([starts + length, starts + tokens], dim=1).flatten(), (1, 0))


def prefix_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return attention(query, key, value, mask)
    if key.shape[2:] == (1, 256) and is_compiling_for_hopper(key):
        return shared_key_attention(query, key, value, mask)
    packed = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    return packed_attention(*packed, mask, query.shape[1], causal=False).view_as(query)


def has_flash(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (8, 0)


def packed_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, most: int, *, causal: bool) -> Tensor:
    """FlashAttention within sequences of at `most` tokens, which lie end to end in [tokens, heads, H]."""
    # `varlen_attn` calls this too, but how it takes shared keys depends on Torch's version.
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(query, key, value, bounds, bounds, most, most, 0.0, causal, False)[0]


def shared_key_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
    """`prefix_attention` with one key head, by `attention_kernel`."""
    return _SharedKeys.apply(*(x.flatten(1, 2).contiguous() for x in (query, key, value)), bounds).view_as(query)


@torch.library.custom_op("trainbook::attend", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    from trainers.backends.on_torch.attention_kernel import attend

    return attend(query, key, value, bounds)


@torch.library.custom_op("trainbook::pull_back_attention", mutates_args=())
def _pull_back(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, log_totals: Tensor, error: Tensor, means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from trainers.backends.on_torch.attention_kernel import pulled_back

    return pulled_back(query, key, value, bounds, log_totals, error, means)


_attend.register_fake(lambda query, *_: (torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float)))
_pull_back.register_fake(lambda *inputs: tuple(map(torch.empty_like, inputs[:3])))


class _SharedKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
        seen, log_totals = _attend(query, key, value, bounds)
        ctx.save_for_backward(query, key, value, bounds, log_totals, seen)
        return seen

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        *kept, seen = ctx.saved_tensors
        return *_pull_back(*kept, error.contiguous(), (error.float() * seen).sum(dim=-1)), None
