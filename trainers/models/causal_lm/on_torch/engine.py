"""The device's part of sampling: reading texts into a paged cache, and decoding from it."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.attention import has_flash, packed_attention
from trainers.backends.on_torch.compiler import can_compile, compiled, varying
from trainers.backends.on_torch.device import Arriving, to_device, to_numpy, torch_device
from trainers.backends.on_torch.replay import Replayed
from trainers.core.batch import map_arrays
from trainers.models.causal_lm.architecture import Sized
from trainers.models.causal_lm.on_torch import paged_attention
from trainers.models.causal_lm.on_torch.decoder import Decoder
from trainers.models.causal_lm.on_torch.drawing import draw
from trainers.models.causal_lm.on_torch.model import causal_attention
from trainers.models.causal_lm.pages import PAGE, pages_for
from trainers.models.causal_lm.rollout import Drawn, Reading, Rollout, Rows
from trainers.models.generation import Sampling

_MOST_STEPS = 128  # that a rollout asks for at once, and so waits before it can be stopped
_STEPS_BETWEEN_LOOKS = 16  # at whether a row has ended
_FEWEST_ROWS = 16  # of a graph, as a step of fewer takes as long
_ROW_BLOCK = 64  # products are slow on a part of so many rows


class TorchEngine:
    """Torch's `Engine`. Where attention has its kernel, a step is a CUDA graph for the next power of two of rows."""

    def __init__(self, decoder: Decoder, blueprint: Blueprint[Sized], settings: Sampling, rollout: Rollout) -> None:
        self._model, self._slots = _CachedModel(decoder, blueprint, settings, rollout), rollout.slots
        self._has_graphs = self._model.kernel is not None
        self._step = Replayed(self._model.step, records=self._has_graphs)
        self.steps = _MOST_STEPS if self._has_graphs else 1

    def read(self, reading: Reading, rows: Rows) -> Callable[[], Drawn]:
        tokens, log_probs = map(Arriving, self._model.read(*to_device((reading, rows))))

        def drawn() -> Drawn:
            if self._has_graphs and not self._step.has_recorded:  # while the card works through all readings
                self._step(_filled_up(map_arrays(lambda own: own[:0], rows), self._graph_rows(self._slots)))
            return np.array(tokens.tolist())[:, None], np.array(log_probs.tolist(), np.float32)[:, None]

        return drawn

    def decode(self, rows: Rows, steps: int) -> Drawn:
        count = len(rows.token)
        if self._has_graphs:
            rows = _filled_up(rows, self._graph_rows(count))
        else:
            rows = rows._replace(pages=rows.pages[:, : pages_for(rows.position.max() + steps)])
        tokens, log_probs, look = [], [], None
        for token, log_prob in self._step.repeated(steps, rows):
            tokens.append(token[:count])
            log_probs.append(log_prob[:count])
            if look and look.tolist():  # a step late, so that the card has work while the host waits
                break
            is_due, latest = len(tokens) % _STEPS_BETWEEN_LOOKS == 0, tokens[-_STEPS_BETWEEN_LOOKS:]
            look = Arriving(self._model.is_end[torch.stack(latest)].any()) if is_due else None
        return to_numpy(torch.stack(tokens, dim=1)), to_numpy(torch.stack(log_probs, dim=1))

    def _graph_rows(self, count: int) -> int:
        return min(max(_FEWEST_ROWS, 1 << (count - 1).bit_length()), math.ceil(self._slots / _ROW_BLOCK) * _ROW_BLOCK)


def _filled_up(rows: Rows, count: int) -> Rows:
    """With idle rows, which write to page 0."""
    return map_arrays(lambda own: np.concatenate([own, np.zeros((count - len(own), *own.shape[1:]), own.dtype)]), rows)


class _CachedModel:
    """A decoder with its cache. Both methods give a token for each row, and its log-probability."""

    def __init__(self, decoder: Decoder, blueprint: Blueprint[Sized], settings: Sampling, rollout: Rollout) -> None:
        size, self._decoder, self._settings = decoder.size, decoder, settings
        with torch_device():
            shape = 1 + rollout.page_count, PAGE, 2, size.kv_heads, size.head_dim
            self._caches = [torch.zeros(shape, dtype=decoder.dtype) for _ in range(size.depth)]
            self.is_end = torch.isin(torch.arange(size.vocab_size), torch.tensor(settings.end_ids, dtype=torch.long))
            self._temperature = torch.tensor(float(settings.temperature))
        self._draw, is_fast = compiled(draw, blueprint.compile_mode), can_compile(blueprint.compile_mode)
        self.kernel = paged_attention.kernel_for(size.heads, self._caches[0]) if is_fast else None
        self._is_fused = bool(self.kernel) and decoder.has_kernels

    def read(self, reading: Reading, rows: Rows) -> tuple[Tensor, Tensor]:
        texts = reading.texts
        bounds = F.pad(texts.grid.sum(dim=1).cumsum(dim=0), (1, 0)).int()

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            self._caches[layer].flatten(0, 1)[reading.places] = key_value[reading.sources]
            key, value = key_value.unbind(1)
            if has_flash(query):
                return packed_attention(query, key, value, bounds, texts.grid.shape[1], causal=True)
            return causal_attention(query, key, value, texts.places, texts.grid)

        hidden = self._decoder.hidden(texts.tokens, texts.positions, attend, texts.predictors)
        return self._next(hidden[reading.text_of_row], rows)

    def step(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Read each row's last token, and move `rows` on to the next in place."""
        position, lengths = rows.position, rows.position + 1

        def seen(query: Tensor, cache: Tensor, *ahead: Tensor) -> Tensor:
            return (self.kernel or paged_attention.plain)(query, cache, rows.pages, lengths, *ahead)

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            self._caches[layer].flatten(0, 1)[places] = key_value
            return seen(query, self._caches[layer])

        if self._is_fused:
            from trainers.models.causal_lm.on_torch import decoder_kernels

            hidden = decoder_kernels.hidden(self._decoder, rows, self._caches, seen)
        else:
            places = PAGE * rows.pages.gather(1, position[:, None] // PAGE)[:, 0].long() + position % PAGE
            hidden = self._decoder.hidden(rows.token, position, attend)
        token, log_prob = self._next(hidden, rows)
        rows.token.copy_(token)
        rows.drawn.add_(1)
        position.add_(1)
        return token, log_prob

    def _next(self, hidden: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        settings, own = self._settings, (self._decoder.logits(hidden), rows.key, rows.drawn)
        shared = self.is_end, settings.min_tokens, self._temperature
        if self._is_fused and not (settings.top_k or settings.top_p):
            from trainers.models.causal_lm.on_torch import drawing_kernel

            return drawing_kernel.draw(*own, *shared)
        return self._draw(*(varying(array, 0) for array in own), *shared, settings.top_k, settings.top_p)
