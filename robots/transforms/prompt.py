"""Turns the prompt, and for pi0.5 the state, into tokens."""

import attrs
import numpy as np

from robots.errors import DataError
from robots.tokenizers import Tokenizer
from robots.transforms.chain import Sample, Transform

_BIN_EDGES = np.arange(256) / 128 - 1
_LONGEST_PROMPT = 100_000


@attrs.frozen
class DefaultPrompt(Transform):
    """Checks a sample's prompt, and fills in `prompt` where the sample has none."""

    prompt: str | None

    def forward(self, sample: Sample) -> Sample:
        prompt = sample.get("prompt")
        if isinstance(prompt, np.ndarray) and prompt.size == 1:
            prompt = prompt.item()
        if isinstance(prompt, bytes):
            prompt = prompt.decode(errors="replace")
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            prompt = self.prompt
        if not isinstance(prompt, str):
            raise DataError(
                f"The request needs a 'prompt' in text, not {prompt!r}, or the config a data.default_prompt."
            )
        if len(prompt) > _LONGEST_PROMPT:
            raise DataError(f"The prompt has {len(prompt):,} characters. Keep it under {_LONGEST_PROMPT:,}.")
        return {**sample, "prompt": prompt}


@attrs.frozen
class TokenizePrompt(Transform):
    """Replaces `prompt` by `tokenized_prompt` and its mask, cut or padded on the right to `length`.

    Attributes:
        with_state: Write the normalised state, before any padding, into the text as numbers from 0 to 255.
        cuts: Whether a longer prompt is cut, as openpi does. Otherwise it is an error.
    """

    tokenizer: Tokenizer
    length: int
    with_state: bool
    cuts: bool = attrs.field(default=True, kw_only=True)

    def forward(self, sample: Sample) -> Sample:
        if len(ids := self.encode(sample["prompt"], sample["state"])) > self.length and not self.cuts:
            raise DataError(self.too_long(sample["prompt"], len(ids)))
        ids, tokens = ids[: self.length], np.zeros(self.length, np.int32)
        tokens[: len(ids)] = ids
        rest = {key: value for key, value in sample.items() if key != "prompt"}
        return {**rest, "tokenized_prompt": tokens, "tokenized_prompt_mask": np.arange(self.length) < len(ids)}

    def encode(self, prompt: str, state: np.ndarray) -> list[int]:
        if self.with_state:
            return self.tokenizer.encode(self._head(prompt) + self._tail(state), bos=True)
        return self.tokenizer.encode(_cleaned(prompt), bos=True) + self.tokenizer.encode("\n", bos=False)

    def too_long(self, prompt: str, length: int) -> str:
        """The message for a prompt of `length` tokens, which is past the limit."""
        return (
            f"The prompt {prompt[:200]!r} takes {length} tokens{' with the state' * self.with_state}, and the limit is "
            f"{self.length}. Shorten it, or pass --model.max-token-len {length}."
        )

    def most_tokens(self, prompt: str, state_width: int) -> int:
        """An upper bound on the prompt's tokens, before cutting, for any state."""
        if not self.with_state:
            return len(self.encode(prompt, np.zeros(state_width)))
        # No token is shorter than a character, and none spans the space at which the tail starts.
        return len(self.tokenizer.encode(self._head(prompt), bos=True)) + len(self._tail(np.ones(state_width)))

    def _head(self, prompt: str) -> str:
        return f"Task: {_cleaned(prompt)}, State:"

    def _tail(self, state: np.ndarray) -> str:
        return f" {state_as_text(state)};\nAction: "


@attrs.frozen
class TokenizeAsLeRobot(TokenizePrompt):
    """Tokenises as LeRobot does, which leaves a prompt without the state as it is.

    Attributes:
        state_width: The state is padded with zeros to this width before it is written.
    """

    state_width: int = 0

    def encode(self, prompt: str, state: np.ndarray) -> list[int]:
        if self.with_state:
            return super().encode(prompt, state)
        return self.tokenizer.encode(prompt.removesuffix("\n") + "\n", bos=True)

    def _tail(self, state: np.ndarray) -> str:
        return super()._tail(np.pad(state, (0, max(0, self.state_width - len(state)))))


def _cleaned(prompt: str) -> str:
    return prompt.strip().replace("_", " ").replace("\n", " ")


def state_as_text(state: np.ndarray) -> str:
    bins = np.digitize(state, _BIN_EDGES) - 1  # below the first edge this is -1, as the models were trained
    return " ".join(map(str, bins.tolist()))
