"""Samples groups of responses in the trainer's own process.

A fixed number of slots decode side by side, each with its part of a static cache. All that a decoding step reads and
writes is on the device, so a GPU replays it as one graph, and the host looks only now and then: to collect finished
responses and to give their slots to new prompts. A prompt is read once, and its cache copied to its whole group.
"""

import collections
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.compiler import can_compile, compiled, varying
from trainers.backends.on_torch.device import precision_for, to_device, to_numpy, torch_device
from trainers.backends.on_torch.learner import TorchLearner
from trainers.backends.on_torch.replay import run_and_record
from trainers.models.causal_lm.architecture import Sized
from trainers.models.causal_lm.memory import PREFILL_TOKENS
from trainers.models.causal_lm.on_torch.decoder import Decoder
from trainers.models.causal_lm.on_torch.model import causal_attention
from trainers.models.generation import Completion, Packed, Sampling

_STEPS_BETWEEN_LOOKS = 16
_REFILL_SHARE = 8  # prompts are read once one slot in so many is free, as reading few is slow


class TorchSampler:
    """Samples with a learner's present weights, in the memory that its gradients have between two steps."""

    def __init__(self, learner: TorchLearner) -> None:
        self._learner, self._blueprint = learner, learner.blueprint
        learner.free_gradients()

    def sample(
        self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
    ) -> list[list[Completion]] | None:
        self._learner.free_gradients()
        size, slots = self._blueprint.architecture.size, min(settings.slots, keys.size)
        capacity = max(map(len, prompts), default=0) + settings.max_tokens
        values = (
            sum(leaf.size for leaf in self._blueprint.leaves)
            + 2 * size.depth * slots * capacity * size.kv_heads * size.head_dim
        )
        # Torch keeps freed memory in the sizes that it had, which suit the other phase badly. Returning it is slow.
        is_tight = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 2 * values + 2**33
        if is_tight:
            torch.cuda.empty_cache()
        with torch.no_grad(), precision_for(self._blueprint):
            decoder = Decoder(
                self._blueprint, functools.partial(self._learner.whole, "params")
            )  # even without prompts: the others gather with us
            groups = (
                _run(_Slots(decoder, self._blueprint, settings, slots, capacity), prompts, keys, go_on) if slots else []
            )
        del decoder
        if is_tight:
            torch.cuda.empty_cache()
        return groups

    def close(self) -> None:
        pass


def _run(
    slots: "_Slots", prompts: Sequence[np.ndarray], keys: np.ndarray, go_on: Callable[[], bool]
) -> list[list[Completion]] | None:
    group, decode = keys.shape[1], slots.decoding_step()
    waiting = collections.deque(sorted(range(len(prompts)), key=lambda prompt: -len(prompts[prompt])))
    free, owners = list(range(slots.count)), dict[int, tuple[int, int]]()
    finished: dict[tuple[int, int], Completion] = {}
    while waiting or owners:
        if not go_on():
            return None
        enough = len(free) >= min(slots.count // _REFILL_SHARE, group * len(waiting))
        while enough and waiting and len(free) >= group:
            count = min(len(waiting), len(free) // group, max(1, PREFILL_TOKENS // len(prompts[waiting[0]])))
            chosen, rows = [waiting.popleft() for _ in range(count)], [free.pop() for _ in range(count * group)]
            owners |= {row: (chosen[index // group], index % group) for index, row in enumerate(rows)}
            slots.begin([prompts[prompt] for prompt in chosen], np.reshape(rows, (count, group)), keys[chosen])
        decode()
        for row, completion in slots.collect(list(owners)).items():
            finished[owners.pop(row)] = completion
            free.append(row)
    return [[finished[prompt, member] for member in range(group)] for prompt in range(len(prompts))]


class _Slots:
    """The responses that are decoded side by side, with their caches.

    An idle slot decodes too, at position 0, and its result is dropped.
    """

    def __init__(
        self, decoder: Decoder, blueprint: Blueprint[Sized], settings: Sampling, count: int, capacity: int
    ) -> None:
        self.count, self._decoder, self._settings = count, decoder, settings
        size, self._is_fast = decoder.size, can_compile(blueprint.compile_mode)
        self._draw = compiled(draw, blueprint.compile_mode)
        with torch_device():
            shape = count, capacity, 2, size.kv_heads, size.head_dim
            self._caches = [torch.zeros(shape, dtype=decoder.dtype) for _ in range(size.depth)]
            self._rows, self._active = torch.arange(count), torch.zeros(count, dtype=torch.bool)
            # The next token to read, its position, how many have been drawn, and the response's key.
            self._token, self._position, self._drawn, self._key = (
                torch.zeros(count, dtype=torch.long) for _ in range(4)
            )
            self._tokens = torch.zeros(count, settings.max_tokens + 1, dtype=torch.long)
            self._log_probs = torch.zeros(count, settings.max_tokens + 1)
            self._is_end = torch.isin(torch.arange(size.vocab_size), torch.tensor(settings.end_ids, dtype=torch.long))
            self._temperature = torch.tensor(float(settings.temperature))

    def begin(self, prompts: Sequence[np.ndarray], rows: np.ndarray, keys: np.ndarray) -> None:
        """Read prompts into the slots `rows` [prompts, group], and draw their first tokens."""
        packed, group = Packed.of([(prompt, prompt[:1]) for prompt in prompts]), rows.shape[1]
        batch, token_rows = to_device(packed), to_device(rows[np.nonzero(packed.grid)[0]])

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            self._caches[layer][token_rows, batch.positions[:, None]] = key_value[:, None]
            return causal_attention(query, key_value[:, 0], key_value[:, 1], batch.places, batch.grid)

        last = self._decoder.hidden(batch.tokens, batch.positions, attend)[batch.predictors]
        own = to_device(rows.ravel())
        self._position[own] = batch.positions[batch.predictors].repeat_interleave(group)
        self._key[own], self._drawn[own], self._active[own] = to_device(keys.ravel().astype(np.int64)), 0, True
        self._advance(own, self._decoder.logits(last.repeat_interleave(group, dim=0)))

    def decoding_step(self) -> Callable[[], None]:
        """A function that decodes for as long as the host need not look. Ask for it while all slots are idle."""
        if not self._is_fast:
            return self._decode
        _, graph, _ = run_and_record(self._decode)

        def replay() -> None:
            for _ in range(min(_STEPS_BETWEEN_LOOKS, self._settings.max_tokens)):
                graph.replay()

        return replay

    def collect(self, rows: Sequence[int]) -> dict[int, Completion]:
        """The responses that have finished among the slots `rows`."""
        active = to_numpy(self._active)
        if not (done := [row for row in rows if not active[row]]):
            return {}
        lengths, tokens, log_probs = (to_numpy(array[done]) for array in (self._drawn, self._tokens, self._log_probs))
        return {
            row: Completion(tokens[index, :length], log_probs[index, :length])
            for index, (row, length) in enumerate(zip(done, lengths, strict=True))
        }

    def _decode(self) -> None:
        lengths = self._position + 1

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            self._caches[layer][self._rows, self._position] = key_value
            attention = fast_cached_attention if self._is_fast else plain_cached_attention
            return attention(query, self._caches[layer], lengths)

        self._advance(self._rows, self._decoder.logits(self._decoder.hidden(self._token, self._position, attend)))

    def _advance(self, rows: Tensor, logits: Tensor) -> None:
        drawn, active = self._drawn[rows], self._active[rows]
        per_row = logits, self._key[rows], drawn, drawn >= self._settings.min_tokens
        shared = self._is_end, self._temperature, self._settings.top_k, self._settings.top_p
        token, log_prob = self._draw(*(varying(array, 0) for array in per_row), *shared)
        self._token[rows], self._tokens[rows, drawn], self._log_probs[rows, drawn] = token, token, log_prob
        self._drawn[rows] = drawn = drawn + active
        self._active[rows] = active = active & ~self._is_end[token] & (drawn < self._settings.max_tokens)
        self._position[rows] = (self._position[rows] + 1) * active


def draw(
    logits: Tensor,
    keys: Tensor,
    index: Tensor,
    may_end: Tensor,
    is_end: Tensor,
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
    barred = is_end & ~may_end[:, None]
    if top_k or top_p:
        barred = barred | (scaled < _least_kept(scaled.masked_fill(barred, -torch.inf), top_k, top_p))
    token = scores.masked_fill(barred, -torch.inf).argmax(dim=1)
    return token, scaled.gather(1, token[:, None])[:, 0] - scaled.logsumexp(dim=1)


def _least_kept(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """The smallest logit [rows, 1] among the `top_k`, and of those among the fewest whose probability is `top_p`."""
    best = logits.topk(min(top_k or logits.shape[1], logits.shape[1])).values
    shares = best.softmax(dim=1)
    return best.masked_fill(shares.cumsum(dim=1) - shares >= (top_p or 2), torch.inf).amin(dim=1, keepdim=True)


def fast_cached_attention(query: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
    """`cached_attention` where its kernel suits the heads and fits the device, and else the plain one."""
    if (width := query.shape[2]) >= 16 and width.bit_count() == 1:
        from trainers.models.causal_lm.on_torch.cached_attention import cached_attention

        if (seen := cached_attention(query, cache, lengths)) is not None:
            return seen
    return plain_cached_attention(query, cache, lengths)


def plain_cached_attention(query: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
    """`cached_attention` without Triton. The heads that share keys are treated as so many queries."""
    key, value = (cache if cache.is_cuda else cache[:, : int(lengths.max())]).permute(2, 0, 3, 1, 4)
    filled = torch.arange(key.shape[2], device=cache.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), key, value, filled).flatten(1, 2)


def _hash(x: Tensor) -> Tensor:
    """Mixes 32 bits. The multipliers are those of Wellons' hash prospector."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)
