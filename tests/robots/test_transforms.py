"""The transforms against openpi's, and what they do with requests that are wrong."""

import copy
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

import registry
from robots import DataError, catalog, transforms
from robots.norm_stats import Stats
from robots.norm_stats.summary import Summary
from robots.tokenizers import ByteTokenizer, SentencePieceTokenizer
from robots.transforms import Chain, ReadRequest
from robots.transforms.fast import FastTokenizer
from robots.transforms.images import resize_with_pad
from tests.helpers import outline, tiny, train_tokenizer
from tests.vectors import read_arrays, read_json
from trainers.data.chain import action_space

CASES = {name: case for name, case in read_json("transforms.json").items() if name != "msgpack"}
ARRAYS = read_arrays("transforms.npz")


class RecordingTokenizer(ByteTokenizer):
    def __init__(self):
        self.calls = []

    def encode(self, text, *, bos):
        self.calls.append({"text": text, "bos": bos})
        return super().encode(text, bos=bos)


def run_case(case, given, tokenizer):
    op = case["op"]
    stats = {key: Stats(**fields) for key, fields in ARRAYS.get(case.get("stats"), {}).items()}
    if op.endswith(("_inputs", "_outputs")):
        robot = catalog.get(op.partition("_")[0])
        chain = Chain(
            ReadRequest(robot), transforms.action_space(robot, adapt_to_pi=case.get("adapt_to_pi"), delta=False)
        )
        if case.get("model") == "pi0_fast":
            chain = Chain(chain, transforms.EveryCamera(registry.get(f"pi0_fast_{robot.name}").model.camera_names, 224))
        return chain.forward(given) if op.endswith("_inputs") else chain.inverse(given)
    if op.endswith("_chain"):
        config = registry.get(case["config"])
        model = attrs.evolve(outline(config), tokenizer=tokenizer)
        chain = Chain(ReadRequest(config.data.robot), action_space(config.data), model.chain(stats))
        return chain.forward(given) if op == "input_chain" else chain.inverse(given)
    if op.startswith("resize"):
        return {"image": resize_with_pad(given["image"], case["height"], case["width"])}
    if op.startswith("tokenize_fast"):
        fast = FastTokenizer(tokenizer, SimpleNamespace(encode=lambda _: case["fast_ids"]), 257_152)
        steps = transforms.TokenizeFastPrompt(fast, case["max_len"]), transforms.TokenizeActions(fast, (5, 7))
        return Chain(transforms.DefaultPrompt(None), *steps).forward(given)
    if op.startswith("tokenize"):
        step = transforms.TokenizePrompt(tokenizer, case["max_len"], with_state=op == "tokenize_pi05")
        return Chain(transforms.DefaultPrompt(None), step).forward(given)
    if op.startswith("lr_"):
        kind = registry.CosineSchedule if op == "lr_cosine" else registry.RsqrtSchedule
        schedule = kind(**{key: value for key, value in case.items() if key != "op"})
        return {"lr": np.array([schedule.learning_rate(int(step)) for step in given["step"]])}
    return {
        "delta_actions": lambda: transforms.DeltaActions(case["mask"]).forward(given),
        "absolute_actions": lambda: transforms.DeltaActions(case["mask"]).inverse(given),
        "normalize": lambda: transforms.Normalize(stats, case["quantile"]).forward(given),
        "unnormalize": lambda: transforms.Normalize(stats, case["quantile"]).inverse(given),
        "pad": lambda: transforms.Pad(case["action_dim"]).forward(given),
    }[op]()


def assert_matches(actual, expected, rtol, atol):
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_matches(actual[key], value, rtol, atol)
        elif value.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, rtol, atol, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], value, err_msg=key)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"running_stats"}))
def test_transform_equals_openpis(name):
    case, tokenizer, given = CASES[name], RecordingTokenizer(), copy.deepcopy(ARRAYS[name]["in"])
    tolerances = (5e-4, 0) if name.startswith("lr_") else (1e-5, 1e-5)
    assert_matches(run_case(case, given, tokenizer), ARRAYS[name]["out"], *tolerances)
    assert tokenizer.calls == [{"text": call["text"], "bos": call["bos"]} for call in case.get("encode_calls", [])]
    assert_matches(given, ARRAYS[name]["in"], 0, 0)  # the input is as it was


def test_moments_equal_openpis():
    batches = ARRAYS["running_stats"]["in"]["batches"].reshape(4, -1, 3)
    summary = Summary(batches.size // 3)
    for batch in batches:
        summary.add(batch)
    for name in ("mean", "std"):
        np.testing.assert_allclose(getattr(summary.result(), name), ARRAYS["running_stats"]["out"][name], 1e-5, 1e-5)


def test_delta_masks_follow_from_the_robots():
    assert list(catalog.ALOHA.delta_mask) == CASES["delta_aloha"]["mask"]
    assert list(catalog.LIBERO.delta_mask) == CASES["delta_libero"]["mask"]
    assert not any(catalog.DROID.delta_mask)


PICTURE = np.zeros((6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"state": np.zeros(14), "images": {"cam_left_wrist": PICTURE}}, "lacks 'images/cam_high'"),
        ({"state": np.zeros(14), "images": {"cam_high": PICTURE, "cam_top": PICTURE}}, "no camera 'images/cam_top'"),
        ({"state": np.zeros(18), "images": {"cam_high": PICTURE}}, "must be 14 finite numbers"),
        ({"state": np.full(14, np.nan), "images": {"cam_high": PICTURE}}, "must be 14 finite numbers"),
        ({"state": np.zeros(14), "images": {"cam_high": PICTURE[..., 0]}}, "must be an RGB picture"),
        ({"state": np.zeros(14), "images": {"cam_high": PICTURE + 200.0}}, "floats in"),
    ],
)
def test_a_wrong_request_is_explained(request_, message):
    with pytest.raises(DataError, match=message):
        ReadRequest(catalog.ALOHA).forward(request_)


def test_the_prompt_is_the_requests_then_the_default():
    assert transforms.DefaultPrompt("default").forward({"prompt": b"mine"})["prompt"] == "mine"
    assert transforms.DefaultPrompt("default").forward({})["prompt"] == "default"
    with pytest.raises(DataError, match="needs a 'prompt'"):
        transforms.DefaultPrompt(None).forward({})


def test_no_state_gives_more_tokens_than_the_bound():
    rng = np.random.default_rng(0)
    for tokenizer in (ByteTokenizer(), SentencePieceTokenizer(train_tokenizer("tokenizer.model"))):
        step = transforms.TokenizePrompt(tokenizer, 500, with_state=True)
        lengths = [len(step.encode("öffne_the drawer", state)) for state in rng.uniform(-1.5, 1.5, (200, 8))]
        assert max(lengths) <= step.most_tokens("öffne_the drawer", 8) <= max(lengths) + 16


@pytest.mark.parametrize("entry", ["pi0_droid", "pi05_droid", "pi0_fast_libero", "libero_90_grpo_openvlaoft"])
def test_no_model_cuts_a_prompt(entry):
    step = attrs.evolve(outline(tiny(entry, "--model.max-token-len=100")), tokenizer=ByteTokenizer()).tokenize
    room = 100 - len(step.encode("", np.zeros(2)))
    assert step.forward({"prompt": "x" * room, "state": np.zeros(2)})["tokenized_prompt_mask"].all()
    with pytest.raises(DataError, match="takes 101 tokens"):
        step.forward({"prompt": "x" * (room + 1), "state": np.zeros(2)})


def test_large_pictures_are_resized_side_by_side_and_keep_their_slots():
    pictures = dict(zip("abc", np.random.default_rng(0).integers(0, 256, (3, 480, 640, 3), np.uint8), strict=True))
    pictures["b"][:] = 0
    resized = transforms.Resize(224).forward({"image": pictures})["image"]
    np.testing.assert_equal(resized, {slot: resize_with_pad(picture, 224, 224) for slot, picture in pictures.items()})
    assert [picture.any() for picture in resized.values()] == [True, False, True]
