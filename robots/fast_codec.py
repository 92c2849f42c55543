"""The FAST codec: a chunk of actions as a few tokens, by rounding its cosine transform and merging frequent runs."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from robots.errors import DataError, UserError
from robots.files import read_json

SETTINGS, VOCABULARY = FILES = ("processor_config.json", "tokenizer.json")

_LAST_CODE_POINT = 0xD7FF  # before the surrogates, which are no text
_NOT_UTF8 = "\ufffd"


class UndecodableError(DataError):
    """A model's tokens are not a chunk of actions."""


class FastCodec:
    """Converts between normalised actions [T, A] and token ids.

    Attributes:
        files: The content of `FILES`, in the layout of the Hub's `physical-intelligence/fast`.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        import tokenizers

        self.files = dict(files)
        settings = json.loads(files[SETTINGS])
        self._scale, self._lowest = float(settings["scale"]), int(settings["min_token"])
        self._merger = tokenizers.Tokenizer.from_str(files[VOCABULARY].decode("utf-8-sig"))
        self._merger.no_truncation()
        self._merger.no_padding()
        self.vocab_size = self._merger.get_vocab_size()

    @classmethod
    def read(cls, folder: Path) -> "FastCodec":
        """Read a codec from a folder. Only the two data files are opened, never the code that lies beside them."""
        nested = folder / "bpe_tokenizer" / VOCABULARY  # where transformers 5 saves it
        paths = {SETTINGS: folder / SETTINGS, VOCABULARY: nested if nested.is_file() else folder / VOCABULARY}
        fix = "Give --model.action-tokenizer a folder such as physical-intelligence/fast, or builtin:fit."
        if missing := [name for name, path in paths.items() if not path.is_file()]:
            raise UserError(f"{folder} is not a FAST tokenizer: it has no {' and no '.join(missing)}. {fix}")
        settings = read_json(paths[SETTINGS])
        if not isinstance(settings, dict) or not all(_is_number(settings.get(key)) for key in ("scale", "min_token")):
            raise UserError(f"{paths[SETTINGS]} must give scale and min_token as numbers. {fix}")
        if settings["scale"] <= 0:
            raise UserError(f"The scale in {paths[SETTINGS]} must be above 0, not {settings['scale']}. {fix}")
        try:
            return cls({name: path.read_bytes() for name, path in paths.items()})
        except Exception as error:  # tokenizers raises no narrower type
            raise UserError(f"{paths[VOCABULARY]} is not a tokenizer: {error}. {fix}") from error

    @classmethod
    def fit(cls, chunks: np.ndarray, *, scale: float = 10, vocab_size: int = 1024) -> "FastCodec":
        """Fit a codec to actions like `chunks` [N, T, A]. It also covers coefficients that are twice as large."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        coefficients = _coefficients(chunks, scale)
        lowest = -int(min(2 * np.abs(coefficients).max(), _LAST_CODE_POINT // 2))
        merger = Tokenizer(models.BPE())
        merger.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        merger.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        merger.train_from_iterator((_as_text(chunk, lowest) for chunk in coefficients), trainer)
        settings = {"scale": scale, "min_token": lowest, "vocab_size": vocab_size}
        return cls({SETTINGS: json.dumps(settings, indent=2).encode(), VOCABULARY: merger.to_str().encode()})

    def encode(self, chunk: np.ndarray) -> list[int]:
        return self._merger.encode(_as_text(_coefficients(chunk, self._scale), self._lowest)).ids

    def decode(self, ids: list[int], shape: tuple[int, int]) -> np.ndarray:
        """Decode token ids into actions of `shape` [T, A]."""
        if unknown := [id_ for id_ in ids if not 0 <= id_ < self.vocab_size]:
            raise UndecodableError(f"The action tokenizer has no token {unknown[0]}.")
        if _NOT_UTF8 in (text := self._merger.decode(ids, skip_special_tokens=False)):
            raise UndecodableError("The action tokens break off within a number.")
        if len(text) != shape[0] * shape[1]:
            raise UndecodableError(f"The action tokens hold {len(text)} numbers, not {shape[0]} x {shape[1]}.")
        coefficients = np.reshape([ord(char) + self._lowest for char in text], shape)
        return _cosine_basis(shape[0]).T @ coefficients / self._scale


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and bool(np.isfinite(value))


def _coefficients(chunks: np.ndarray, scale: float) -> np.ndarray:
    return np.round(_cosine_basis(chunks.shape[-2]) @ chunks * scale)


def _as_text(coefficients: np.ndarray, lowest: int) -> str:
    """The coefficients as text, one character each. The lowest frequency of every joint comes first."""
    return "".join(map(chr, np.clip(coefficients.ravel() - lowest, 0, _LAST_CODE_POINT).astype(int)))


@functools.cache
def _cosine_basis(steps: int) -> np.ndarray:
    """The orthonormal DCT-II: [frequency, step]."""
    basis = np.cos(np.pi * np.arange(steps)[:, None] * (np.arange(steps) + 0.5) / steps) * np.sqrt(2 / steps)
    basis[0] /= np.sqrt(2)
    return basis
