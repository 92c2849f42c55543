"""Attention of each row's new token over that row's pages of the cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_GATHERED_TOKENS = 2**18  # that the plain way copies out of the cache at once


def plain(query: Tensor, cache: Tensor, pages: Tensor, lengths: Tensor) -> Tensor:
    """Attend with queries [B, N, H] over the first `lengths` [B] tokens in `pages` [B, W] of a cache.

    The cache is [pages, tokens of a page, 2, K, H]. The heads that share keys are treated as so many queries.
    """

    def attend(query: Tensor, pages: Tensor, lengths: Tensor) -> Tensor:
        key, value = cache[pages].flatten(1, 2).permute(2, 0, 3, 1, 4)
        filled = torch.arange(key.shape[2], device=cache.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), key, value, filled).flatten(1, 2)

    rows = max(1, _GATHERED_TOKENS // (pages.shape[1] * cache.shape[1]))
    return torch.cat([*map(attend, query.split(rows), pages.split(rows), lengths.split(rows))])


def kernel_for(heads: int, cache: Tensor) -> Callable[..., Tensor] | None:
    """The kernel that does what `plain` does, if it suits the heads and fits into the device's shared memory."""
    if (width := cache.shape[-1]) < 16 or width.bit_count() != 1:
        return None
    import triton

    from trainers.models.causal_lm.on_torch.paged_kernel import attend

    pages, lengths = cache.new_zeros(1, 1, dtype=torch.int32), cache.new_ones(1, dtype=torch.long)
    try:
        attend(cache.new_zeros(1, heads, width), cache, pages, lengths)
    except triton.OutOfResources:  # as an RTX card is for float32 heads of 256
        return None
    return attend
