"""pi0-FAST's action tokenizer: finding or fitting it, and checking it against the data."""

import logging
from collections.abc import Callable

import numpy as np

from registry.schema import Pi0FASTConfig
from registry.schema.models.pi0 import FITTED
from robots import transforms
from robots.errors import UserError
from robots.fast_codec import FILES, VOCABULARY, FastCodec, UndecodableError
from robots.tokenizers import Tokenizer
from robots.transforms.fast import RESERVED_IDS, FastTokenizer
from trainers.data.interface import Drawn
from trainers.models.pi0.architecture import Architecture
from trainers.system import assets

log = logging.getLogger(__name__)

_CHUNKS_TO_FIT, _CHUNKS_TO_CHECK = 20_000, 1_000


def open_codec(model: Pi0FASTConfig, *, fetch: bool) -> FastCodec | None:
    """Open the config's action tokenizer. None if it has yet to be downloaded and `fetch` is off."""
    if model.action_tokenizer == FITTED:
        raise UserError(f"{FITTED} is fitted in training. Pass --model.action-tokenizer with the folder of that one.")
    folder = assets.resolve(model.action_tokenizer, fetch=fetch, only=FILES)
    if folder and not (folder / VOCABULARY).is_file() and assets.is_hub_id(model.action_tokenizer):
        assets.resolve(model.action_tokenizer, fetch=fetch, inside="bpe_tokenizer", only=FILES)
    return FastCodec.read(folder) if folder else None


def fit_codec(draw: Callable[[int], Drawn]) -> FastCodec:
    return FastCodec.fit(draw(_CHUNKS_TO_FIT)[1]["actions"])


def with_codec(text: Tokenizer, codec: FastCodec, model: Pi0FASTConfig) -> FastTokenizer:
    vocab_size = Architecture.from_config(model).vocab_size
    # PaliGemma's own tokenizer fills the vocabulary, and gives up its rarest tokens.
    room = vocab_size - RESERVED_IDS - (text.vocab_size if text.vocab_size < vocab_size else vocab_size // 2)
    if codec.vocab_size > room:
        raise UserError(
            f"The action tokenizer has {codec.vocab_size} tokens, and the model has room for {room}. Pass "
            f"--model.action-tokenizer {FITTED}."
        )
    return FastTokenizer(text, codec, vocab_size)


def compare_with_data(tokenizer: FastTokenizer, step: transforms.TokenizePrompt, draw: Callable[[int], Drawn]) -> None:
    """Warn of chunks from which the model would learn an answer that cannot be decoded."""
    (prompts, samples), lengths, lost = draw(_CHUNKS_TO_CHECK), [], 0
    for prompt, state, chunk in zip(prompts, samples["state"], samples["actions"], strict=True):
        ids = tokenizer.encode_actions(chunk)
        lengths.append(len(step.encode(prompt, state)) + len(ids))
        try:
            # Rounding moves a value by less than this, at any usual scale.
            lost += bool(np.abs(tokenizer.decode_actions(ids, chunk.shape) - chunk).max() > 1)
        except UndecodableError:
            lost += 1
    if cut := sum(length > step.length for length in lengths):
        log.warning(
            "%d of %d sampled chunks do not fit into %d tokens with their prompt, and are cut. Pass "
            "--model.max-token-len %d.",
            *(cut, len(lengths), step.length, max(lengths)),
        )
    if lost:
        log.warning(
            "%d of %d sampled chunks lie outside of what the action tokenizer can write. Check the statistics, or "
            "pass --model.action-tokenizer %s.",
            *(lost, len(lengths), FITTED),
        )
