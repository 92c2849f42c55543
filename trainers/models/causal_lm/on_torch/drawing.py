"""Draws the next token of each response."""

import torch
from torch import Tensor


def draw(
    logits: Tensor,
    keys: Tensor,
    index: Tensor,
    is_end: Tensor,
    min_tokens: int,
    temperature: Tensor,
    top_k: int | None = None,
    top_p: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, by Gumbel noise that is a hash of the row's key, the `index` and the candidate.

    So a response does not depend on its slot, its neighbours or its worker. The log-probability that comes with a
    token is that of the whole distribution, which the trainer computes too.
    """
    scaled = logits.float() / torch.where(temperature > 0, temperature, 1)
    candidates = torch.arange(logits.shape[1], device=logits.device)
    bits = _hash(_hash(_hash(keys) + index)[:, None] ^ candidates)
    exponential = -torch.log1p(-((bits >> 1) + 0.5).float().clamp(max=2.0**31 - 128) / 2**31)  # exact where it is small
    scores = scaled - exponential.log() * (temperature > 0)
    barred = is_end & (index[:, None] < min_tokens)
    if top_k or top_p:
        barred = barred | (scaled < _least_kept(scaled.masked_fill(barred, -torch.inf), top_k, top_p))
    token = scores.masked_fill(barred, -torch.inf).argmax(dim=1)
    return token, scaled.gather(1, token[:, None])[:, 0] - scaled.logsumexp(dim=1)


def _least_kept(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """The smallest logit [rows, 1] among the `top_k`, and of those among the fewest whose probability is `top_p`."""
    best = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    shares = best.softmax(dim=1)
    return best.masked_fill(shares.cumsum(dim=1) - shares >= (top_p or 2), torch.inf).amin(dim=1, keepdim=True)


def _hash(x: Tensor) -> Tensor:
    """Mixes 32 bits. The multipliers are those of Wellons' hash prospector."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
