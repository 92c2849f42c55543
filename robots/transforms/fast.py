"""The transforms of pi0-FAST, which sees every camera and writes its actions as text."""

from collections.abc import Sequence

import attrs
import numpy as np

from robots.fast_codec import FastCodec, UndecodableError
from robots.spec import SLOTS
from robots.tokenizers import EOS, Tokenizer
from robots.transforms.chain import Sample, Transform
from robots.transforms.prompt import TokenizePrompt, state_as_text

RESERVED_IDS = 128
"""PaliGemma's last ids, which are special tokens. Action tokens count down from below them."""


@attrs.frozen
class FastTokenizer:
    """A text tokenizer whose rarest ids stand for the tokens of a codec. `vocab_size` is the model's."""

    text: Tokenizer
    codec: FastCodec
    vocab_size: int

    @property
    def model(self) -> bytes | None:
        return self.text.model

    def encode(self, text: str, *, bos: bool) -> list[int]:
        return self.text.encode(text, bos=bos)

    def encode_actions(self, chunk: np.ndarray) -> list[int]:
        opening, closing = self._brackets()
        return [*opening, *self._mirrored(self.codec.encode(chunk)), *closing, EOS]

    def decode_actions(self, ids: Sequence[int], shape: tuple[int, int]) -> np.ndarray:
        ids, (opening, closing) = list(ids), self._brackets()
        ids = ids[: ids.index(EOS)] if EOS in ids else ids
        if (start := _find(opening, ids)) is None:
            raise UndecodableError("The model's answer lacks 'Action: '.")
        ids = ids[start + len(opening) :]
        return self.codec.decode(self._mirrored(ids[: _find(closing, ids)]), shape)

    def _brackets(self) -> tuple[list[int], list[int]]:
        return self.encode("Action: ", bos=False), self.encode("|", bos=False)

    def _mirrored(self, ids: Sequence[int]) -> list[int]:
        """Map the codec's ids to the model's, or back."""
        return [self.vocab_size - 1 - RESERVED_IDS - id_ for id_ in ids]


def _find(part: list[int], ids: list[int]) -> int | None:
    return next((start for start in range(len(ids)) if ids[start : start + len(part)] == part), None)


@attrs.frozen
class EveryCamera(Transform):
    """Gives pi0-FAST all of `SLOTS`, under the model's names. A missing picture is black, and is not masked."""

    names: Sequence[str]
    size: int

    def forward(self, sample: Sample) -> Sample:
        black = np.zeros((self.size, self.size, 3), np.uint8)
        images = {name: sample["image"].get(slot, black) for slot, name in zip(SLOTS, self.names, strict=True)}
        return {**sample, "image": images, "image_mask": dict.fromkeys(images, np.True_)}


@attrs.frozen
class TokenizeFastPrompt(TokenizePrompt):
    """Tokenises the prompt and the state as pi0-FAST reads them."""

    with_state: bool = True

    def _head(self, prompt: str) -> str:
        return f"Task: {prompt.lower().strip().replace('_', ' ')}, State:"

    def _tail(self, state: np.ndarray) -> str:
        return f" {state_as_text(state)};\n"


@attrs.frozen
class TokenizeActions(Transform):
    """Appends the actions, if there are any, to the tokenised prompt, and marks them as what is to be predicted.

    Its inverse turns the `tokens` that the model wrote for one sample into actions of `shape`.
    """

    tokenizer: FastTokenizer
    shape: tuple[int, int]

    def forward(self, sample: Sample) -> Sample:
        tokens, start = sample["tokenized_prompt"].copy(), int(sample["tokenized_prompt_mask"].sum())
        ids = self.tokenizer.encode_actions(sample["actions"])[: len(tokens) - start] if "actions" in sample else []
        tokens[start : start + len(ids)] = ids
        valid = np.arange(len(tokens)) < start + len(ids)
        predicted = valid & ~sample["tokenized_prompt_mask"]
        return {
            **sample,
            "tokenized_prompt": tokens,
            "tokenized_prompt_mask": valid,
            "token_ar_mask": predicted.astype(np.int32),
            "token_loss_mask": predicted,
        }

    def inverse(self, sample: Sample) -> Sample:
        try:
            return {**sample, "actions": self.tokenizer.decode_actions(sample["tokens"].tolist(), self.shape)}
        except UndecodableError as error:
            raise UndecodableError(
                f"The model wrote no valid chunk of actions. {error} It may need more training, or have been trained "
                "with another action tokenizer or horizon."
            ) from None
