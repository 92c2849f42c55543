"""Tokenizers, which turn text into token ids."""

from pathlib import Path
from typing import Protocol

from robots.errors import UserError

EOS, _BOS = 1, 2


class Tokenizer(Protocol):
    """Turns a prompt into token ids."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def model(self) -> bytes | None:
        """The content of the tokenizer's file, which a checkpoint has to carry. None if there is no file."""

    def encode(self, text: str, *, bos: bool) -> list[int]: ...


class ByteTokenizer:
    """A tokenizer with a token for each UTF-8 byte, after PaliGemma's three special ids. It needs no file."""

    vocab_size = 3 + 256
    model = None

    def encode(self, text: str, *, bos: bool) -> list[int]:
        return [_BOS] * bos + [byte + 3 for byte in text.encode(errors="replace")]


class SentencePieceTokenizer:
    """A tokenizer from a SentencePiece `.model` file."""

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self.model = path.read_bytes()
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(self.model)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"{path} is not a SentencePiece model. Give --model.tokenizer a file such as paligemma_tokenizer.model."
            ) from error
        self.vocab_size = self._processor.vocab_size()

    def encode(self, text: str, *, bos: bool) -> list[int]:
        return self._processor.encode(text, add_bos=bos)


class JsonTokenizer:
    """A tokenizer from the `tokenizer.json` that transformers writes."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        try:
            self.model = path.read_bytes()
            self._tokenizer = tokenizers.Tokenizer.from_buffer(self.model)
        except (OSError, ValueError) as error:
            raise UserError(f"{path} is not a tokenizer of transformers: {error}. Copy it again.") from error
        self._tokenizer.no_padding()  # the file has the settings of its last call
        self._tokenizer.no_truncation()
        self.vocab_size = self._tokenizer.get_vocab_size(with_added_tokens=False)

    def encode(self, text: str, *, bos: bool) -> list[int]:
        return self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=bos).ids


def read_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer in a file of either kind. A checkpoint keeps both kinds under one name."""
    is_json = path.is_file() and path.read_bytes().startswith(b"{")
    return (JsonTokenizer if is_json else SentencePieceTokenizer)(path)
