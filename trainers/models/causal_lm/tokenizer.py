"""Tokenizers that turn prompts into tokens, and responses into text."""

import fnmatch
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robots import tokenizers
from robots.errors import UserError
from robots.files import read_json
from trainers.data.interface import Prompt
from trainers.models.causal_lm.weights import SMALL_FILES

_NOT_OF_THE_TOKENIZER = ("config.json", "*.index.json", "*results.json", "trainer_state.json")


class ByteTokenizer:
    """A tokenizer with a token for each byte, for tiny models. It needs no file."""

    vocab_size = tokenizers.ByteTokenizer.vocab_size
    end_ids = (1,)

    @property
    def files(self) -> dict[str, bytes]:
        return {}

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        def as_text(chat: Sequence[Mapping[str, str]]) -> str:
            return "".join(f"{turn['role']}: {turn['content']}\n" for turn in chat) + "assistant: "

        texts = (prompt if isinstance(prompt, str) else as_text(prompt) for prompt in prompts)
        return [tokenizers.ByteTokenizer().encode(text, bos=True) for text in texts]

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        return [bytes(token - 3 for token in tokens if token >= 3).decode(errors="replace") for tokens in responses]


class PretrainedTokenizer:
    """transformers' tokenizer of a folder. No code that the folder names is run.

    Args:
        model_folder: Where the model's `generation_config.json` may name further end tokens.
        as_stored: Whether the folder is that of a run which goes on. Its `tokenizer.json` then has the last word.
    """

    def __init__(self, folder: Path, model_folder: Path | None, *, as_stored: bool = False) -> None:
        import transformers

        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer. Pass --model.tokenizer-path with the folder of one.")
        try:
            # The class that a config names would rebuild the pipeline its own way. `tokenizer.json` has the real one.
            whole = (folder / "tokenizer.json").is_file()
            kind: Any = transformers.PreTrainedTokenizerFast if whole else transformers.AutoTokenizer
            self._tokenizer = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # each kind of tokenizer raises its own
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}. Download it again.") from error
        self._folder, self.vocab_size = folder, len(self._tokenizer)
        self.files = {
            file.name: file.read_bytes()
            for pattern in SMALL_FILES
            for file in sorted(folder.glob(pattern))
            if not any(fnmatch.fnmatch(file.name, other) for other in _NOT_OF_THE_TOKENIZER)
        }
        if whole and not as_stored and not self._start() and _asks_for_start_token(folder):
            # transformers 5 discards the setting. In `tokenizer.json` it holds for a resume, and for an export too.
            self._tokenizer.add_bos_token = True
            if self._start():
                self.files["tokenizer.json"] = self._tokenizer.backend_tokenizer.to_str().encode()
        generation = (model_folder or folder) / "generation_config.json"
        settings = read_json(generation) if generation.is_file() else {}
        self.files[generation.name] = json.dumps(settings, indent=2).encode()
        named = settings.get("eos_token_id")
        ends = {self._tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])}
        self.end_ids = sorted(token for token in ends if token is not None)

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Tokenise prompts.

        Plain text gets the start token that the tokenizer gives any text. A chat's template has its own.
        """
        start = self._start()
        texts = [prompt if isinstance(prompt, str) else self._templated(prompt) for prompt in prompts]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [
            start + tokens if isinstance(prompt, str) and tokens[:1] != start else tokens
            for prompt, tokens in zip(prompts, encoded, strict=True)
        ]

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        known = ([int(token) for token in tokens if token < self.vocab_size] for tokens in responses)
        return [str(self._tokenizer.decode(tokens, skip_special_tokens=True)) for tokens in known]

    def _start(self) -> list[int]:
        first = self._tokenizer("")["input_ids"][:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    def _templated(self, chat: Sequence[Mapping[str, str]]) -> str:
        try:
            turns = [dict(turn) for turn in chat]
            return str(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template may raise whatever it likes
            raise UserError(
                f"The chat template in {self._folder} cannot render the data's prompts: {error} Give a chat model, or "
                "prompts as plain text."
            ) from error


def _asks_for_start_token(folder: Path) -> bool:
    """Whether `tokenizer_config.json` sets `add_bos_token`, or names a class for which that is the default."""
    settings = read_json(file) if (file := folder / "tokenizer_config.json").is_file() else {}
    return bool(settings.get("add_bos_token", str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")))
