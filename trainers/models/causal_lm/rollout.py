"""Decides which responses the sampler works on, and keeps what it has drawn.

The device decodes until a response ends. The host then collects the finished responses, starts waiting ones, and gives
pages to those that will grow. If the pages run out, the shortest response is set aside and read again later.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from trainers.core.batch import Array
from trainers.models.causal_lm.memory import PREFILL_TOKENS
from trainers.models.causal_lm.pages import Pages, pages_for
from trainers.models.generation import Completion, Packed, Sampling

_REFILL_SHARE = 8  # prompts are read once one slot in so many is free, as reading few is slow
_HEAD_START = 512  # a response begins with room for so many tokens, so that it is not set aside at once

Drawn = tuple[np.ndarray, np.ndarray]
"""New tokens and their log-probabilities, [rows, steps] each."""


class Rows(NamedTuple):
    """The responses that are worked on side by side."""

    token: Array  # int64 [B]: the last one, which has not been read yet
    position: Array  # int64 [B]: of that token
    drawn: Array  # int64 [B]: how many tokens the response has
    key: Array  # int64 [B]
    pages: Array  # int32 [B, W]


class Reading(NamedTuple):
    """Texts that go into the cache, each for one row or several."""

    texts: Packed
    sources: Array  # int64 [N]: a token of `texts`
    places: Array  # int64 [N]: where in the cache its keys and values go
    text_of_row: Array  # int64 [B]


class Engine(Protocol):
    """A model with a paged cache. It is asked for `steps` tokens at most."""

    steps: int

    def read(self, reading: Reading, rows: Rows) -> Callable[[], Drawn]:
        """Start to fill the cache, and to draw the token after each row's text. The function waits for those."""

    def decode(self, rows: Rows, steps: int) -> Drawn:
        """Draw so many tokens for each row. It may stop early once a row has ended, and draw past that end."""


class Rollout:
    """The responses to some prompts, one for each of the `keys` [prompts, group].

    Attributes:
        page_count: The pages that the engine's cache must have, besides page 0. They hold one group at least.
    """

    def __init__(self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling) -> None:
        self._prompts, self._settings, self._group = prompts, settings, keys.shape[1]
        self._keys, self._end_ids = keys.ravel().astype(np.int64), np.array(settings.end_ids, np.int64)
        self._starts = np.repeat([len(prompt) for prompt in prompts], self._group).astype(np.int64)
        self.slots = min(settings.slots, keys.size)
        capacity = int(self._starts.max(initial=0)) + settings.max_tokens
        each = pages_for(capacity)
        allowed = self.slots * each if settings.cache_tokens is None else pages_for(settings.cache_tokens)
        self.page_count = min(self.slots * each, max(allowed, self._group * each))
        self._pages = Pages(self.page_count, keys.size, capacity)

        self._drawn, self._live = np.zeros(keys.size, np.int64), np.arange(0)
        self._tokens = np.zeros((keys.size, settings.max_tokens), np.int64)
        self._log_probs = np.zeros(self._tokens.shape, np.float32)
        self._groups = np.arange(keys.size).reshape(keys.shape)
        self._waiting = collections.deque(sorted(self._groups, key=lambda group: -self._starts[group[0]]))

    def run(self, engine: Engine, go_on: Callable[[], bool]) -> list[list[Completion]] | None:
        """Each prompt's group of responses, or None if `go_on` has said no."""
        while self._waiting or len(self._live):
            if not go_on():
                return None
            free = self.slots - len(self._live)
            if free >= min(self.slots // _REFILL_SHARE, self._group * len(self._waiting)):
                self._refill(engine, free)
            if len(self._live):
                self._decode(engine)
        return [[self._completion(response) for response in group] for group in self._groups]

    def _refill(self, engine: Engine, free: int) -> None:
        """The host prepares each reading while the device works on the one before."""
        started = []
        while groups := self._admit(free):
            started.append((responses := np.concatenate(groups), self._read(engine, groups)))
            free -= len(responses)
        self._live = np.concatenate([self._live, *(self._keep(responses, drawn()) for responses, drawn in started)])

    def _admit(self, free: int) -> list[np.ndarray]:
        """Take as many waiting groups as can be read together, and have slots and pages."""
        groups: list[np.ndarray] = []
        longest = 0
        while self._waiting and len(group := self._waiting[0]) <= free:
            longest = max(longest, length := len(self._text(group[0])))
            is_full = groups and (len(groups) + 1) * longest > PREFILL_TOKENS
            if is_full or not self._pages.take(group, self._length_after(group, _HEAD_START), shared=length):
                break
            groups.append(self._waiting.popleft())
            free -= len(group)
        return groups

    def _read(self, engine: Engine, groups: Sequence[np.ndarray]) -> Callable[[], Drawn]:
        texts, responses = [self._text(group[0]) for group in groups], np.concatenate(groups)
        sources, places, start = [], [], 0
        for group, text in zip(groups, texts, strict=True):
            positions, own = self._pages.places(group, len(text))
            sources.append(start + positions)
            places.append(own)
            start += len(text)
        reading = Reading(
            texts=Packed.of([(text, text[:1]) for text in texts]),
            sources=np.concatenate(sources),
            places=np.concatenate(places),
            text_of_row=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        )
        return engine.read(reading, self._rows(responses))

    def _decode(self, engine: Engine) -> None:
        steps = min(engine.steps, self._settings.max_tokens - int(self._drawn[self._live].max()))
        while not self._pages.take(self._live, self._length_after(self._live, steps)):
            shortest = self._live[[(self._starts + self._drawn)[self._live].argmin()]]
            self._pages.release(shortest)
            self._waiting.appendleft(shortest)
            self._live = self._live[self._live != shortest]
        self._live = self._keep(self._live, engine.decode(self._rows(self._live), steps))

    def _keep(self, responses: np.ndarray, drawn: Drawn) -> np.ndarray:
        """Add the new tokens to the responses, up to each one's end. Returns the responses that go on."""
        steps, is_end = drawn[0].shape[1], np.isin(drawn[0], self._end_ids, kind="table")
        at = responses[:, None], self._drawn[responses, None] + np.arange(steps)
        self._tokens[at], self._log_probs[at] = drawn
        self._drawn[responses] += np.where(has_ended := is_end.any(axis=1), is_end.argmax(axis=1) + 1, steps)
        has_ended |= self._drawn[responses] == self._settings.max_tokens
        self._pages.release(responses[has_ended])
        return responses[~has_ended]

    def _rows(self, responses: np.ndarray) -> Rows:
        drawn, pages = self._drawn[responses], self._pages.table[responses]
        position = self._starts[responses] + drawn - 1
        return Rows(self._tokens[responses, drawn - 1], position, drawn, self._keys[responses], pages)

    def _length_after(self, responses: np.ndarray, steps: int) -> np.ndarray:
        return self._starts[responses] + np.minimum(self._drawn[responses] + steps, self._settings.max_tokens)

    def _text(self, response: int) -> np.ndarray:
        return np.concatenate([self._prompts[response // self._group], self._tokens[response, : self._drawn[response]]])

    def _completion(self, response: int) -> Completion:
        own = response, slice(self._drawn[response])
        return Completion(self._tokens[own].copy(), self._log_probs[own].copy())
