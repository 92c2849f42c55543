import json
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import tokenizers

from robots import UserError
from robots.fast_codec import FastCodec, UndecodableError
from robots.tokenizers import EOS, ByteTokenizer
from robots.transforms.fast import FastTokenizer

CHUNKS = np.tanh(np.random.default_rng(0).normal(0, 0.15, (300, 10, 7)).cumsum(axis=1))


@pytest.fixture
def published():
    """A folder as on the Hub: a byte-level BPE with the published numbers, and code that must not run."""
    folder = Path("fast")
    folder.mkdir()
    texts = [as_text(chunk) for chunk in CHUNKS]
    merger = tokenizers.ByteLevelBPETokenizer()
    merger.train_from_iterator(texts, vocab_size=2048, show_progress=False)
    merger.save(str(folder / "tokenizer.json"))
    settings = {"scale": 10, "min_token": -354, "auto_map": {"AutoProcessor": "processing.Processor"}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "processing.py").write_text("raise SystemExit")
    return folder, merger


def as_text(chunk):
    return "".join(chr(int(value) + 354) for value in np.around(10 * scipy.fft.dct(chunk, axis=0, norm="ortho")).flat)


def test_tokens_follow_the_published_recipe(published):
    folder, merger = published
    codec = FastCodec.read(folder)
    for chunk in CHUNKS[:20]:
        ids = codec.encode(chunk)
        assert ids == merger.encode(as_text(chunk)).ids
        rounded = np.around(10 * scipy.fft.dct(chunk, axis=0, norm="ortho")) / 10
        np.testing.assert_allclose(
            codec.decode(ids, (10, 7)), scipy.fft.idct(rounded, axis=0, norm="ortho"), atol=1e-12
        )


def test_a_fitted_codec_is_the_same_each_time_compresses_and_takes_what_it_never_saw():
    codec = FastCodec.fit(CHUNKS[:200])
    assert codec.files == FastCodec.fit(CHUNKS[:200]).files
    assert np.mean([len(codec.encode(chunk)) for chunk in CHUNKS[200:]]) < 35
    for chunk in (*CHUNKS[200:], -1.5 * CHUNKS[0], np.full((10, 7), 40.0)):
        assert np.abs(codec.decode(codec.encode(chunk), (10, 7)) - chunk).max() < 0.15
    assert codec.encode(np.full((10, 7), 1e9))


def test_an_answer_that_is_no_chunk_is_an_error(published):
    tokenizer = FastTokenizer(ByteTokenizer(), FastCodec.read(published[0]), 2560)
    good = tokenizer.encode_actions(CHUNKS[0])
    assert np.abs(tokenizer.decode_actions([*good, 7, 7, 0], (10, 7)) - CHUNKS[0]).max() < 0.15
    half_a_number = 2560 - 129 - published[1].token_to_id("Å")
    for ids, cause in (
        ([], "lacks 'Action: '"),
        ([EOS, *good], "lacks 'Action: '"),
        (good[:9] + good[10:], r"numbers, not 10 x 7|break off"),
        ([*good[:9], 5, *good[9:]], "has no token"),
        ([*good[:-2], half_a_number, *good[-2:]], "break off"),
    ):
        with pytest.raises(UndecodableError, match=cause):
            tokenizer.decode_actions(ids, (10, 7))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("processor_config.json", '{"scale": 10}', "must give scale and min_token"),
        ("processor_config.json", '{"scale": 0, "min_token": 0}', "above 0"),
    ],
)
def test_a_folder_that_is_no_codec_is_explained(published, name, content, cause):
    file = published[0] / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(UserError, match=cause):
        FastCodec.read(published[0])
