"""pi0 and pi0.5 to and from LeRobot. With LEROBOT_PYTHON set, the slow tests ask LeRobot's own code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

import registry
import trainers
from registry.schema.models.sizes import GEMMA_SIZES, VISION_SIZES
from robots import UserError
from robots.transforms.images import resize_with_pad
from tests.helpers import ask_lerobot, edit_json, needs_lerobot, record, train_args
from trainers.cli import main
from trainers.inference.policy import entry_for
from trainers.models.loading import open_checkpoint
from trainers.models.pi0 import architecture, as_lerobot

CAMERAS = ("observation.images.top", "observation.images.wrist")
CASES = {
    "pi0": ("--model.no-pi05", "--model.no-discrete-state-input", "--data.use-delta-joint-actions"),
    "pi05": ("--data.use-delta-joint-actions",),
    "stateless": ("--model.no-discrete-state-input", "--data.no-use-delta-joint-actions"),
}
RNG = np.random.default_rng(0)
REQUEST = {key: RNG.integers(0, 256, (56, 56, 3), np.uint8) for key in CAMERAS} | {"observation.state": [4.3, 1, 7.9]}
NOISE = RNG.standard_normal((4, 32), np.float32)


@pytest.fixture(autouse=True)
def tokenizer():
    """A tokenizer as transformers saves PaliGemma's: it adds a start token, and remembers its last padding."""
    words = ["<pad>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), "t", "h", "th", "\n", "h\n"]
    vocabulary, merges = {word: number for number, word in enumerate(words)}, [("t", "h")]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    made.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    made.enable_padding(length=300)
    Path("tokenizer").mkdir()
    made.save("tokenizer/tokenizer.json")
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(as_lerobot._TOKENIZER_CONFIG))


@pytest.fixture
def shrunk(monkeypatch):
    """Make the published sizes, which alone LeRobot has, the tiny ones."""
    for table, name in ((GEMMA_SIZES, "gemma_2b"), (GEMMA_SIZES, "gemma_300m"), (VISION_SIZES, "so400m")):
        monkeypatch.setitem(table, name, table["tiny"])


@pytest.fixture
def few_words(shrunk, monkeypatch):
    for module in (architecture, as_lerobot):
        monkeypatch.setattr(module, "PALIGEMMA_VOCAB_SIZE", 300)


def exported(name, *flags):
    Path("data").exists() or record("data", cameras=CAMERAS, names=["joint_1", "gripper", "joint_10"])
    own = ["--data.repo-id=./data", "--model.tokenizer=tokenizer/tokenizer.json", "--model.action-horizon=4"]
    own += [f"--run-dir=runs/{name}", "--num-train-steps=1", "--model.max-token-len=120", "--data.val-fraction=0"]
    assert main(train_args(*own, *flags, entry="pi05_lerobot")) == 0
    return main(["convert", f"runs/{name}", f"theirs/{name}", "--to=lerobot"])


def actions_of(path, *flags, task="take the cloth", backend="torch"):
    config = registry.override(entry_for(open_checkpoint(path), None), flags)
    policy = trainers.load_policy(path, backend, config=config)
    own = {camera.key: REQUEST[key] for camera in policy.robot.cameras for key in CAMERAS if camera.key in key}
    request = own | {policy.robot.state_keys[0]: np.array(REQUEST["observation.state"]), "prompt": task}
    return policy.infer(request, noise=NOISE)["actions"]


def without_our_files(folder):
    for name in ("trainbook.json", "sizes.json"):
        Path(folder, name).unlink()
    shutil.rmtree(Path(folder, "assets"))
    return folder


@pytest.mark.parametrize("name", ["pi0", "pi05"])
def test_an_export_opens_by_lerobots_files_alone_and_converts_back(few_words, name):
    assert exported(name, *CASES[name]) == 0
    np.testing.assert_array_equal(actions_of(f"theirs/{name}"), wanted := actions_of(f"runs/{name}"))
    np.testing.assert_allclose(actions_of(theirs := without_our_files(f"theirs/{name}")), wanted, atol=1e-4)
    assert main(["eval", theirs, "--data=data", "--backend=torch"]) == 0
    assert exported("next", *CASES[name], f"--weight-loader.params-path={theirs}") == 0
    assert main(["convert", theirs, "ours", "--to=trainbook"]) == 0
    np.testing.assert_array_equal(actions_of("ours"), actions_of(theirs))
    assert np.array_equal(actions_of(theirs, task="take the_cloth"), actions_of(theirs)) == (name == "pi05")
    with pytest.raises(UserError, match=r'--data.delta-from=.*"0","none","2"'):
        actions_of(theirs, "--data.delta-from", "0", "1", "2")


def test_an_old_pi05_needs_word_of_its_padding_and_another_model_is_refused(few_words):
    assert exported("x", "--data.no-use-delta-joint-actions") == 0
    with pytest.raises(UserError, match=r"--model\.preparation lerobot_0_4"):
        actions_of(theirs := without_our_files("theirs/x"))
    new, old = (
        actions_of(theirs, f"--model.preparation={way}", "--model.max-token-len=200")
        for way in ("lerobot", "lerobot_0_4")
    )
    np.testing.assert_allclose(new, actions_of("runs/x"), atol=1e-4)
    assert not np.allclose(new, old, atol=1e-4)
    for file, change, said in (
        ("config", lambda own: own.update(use_visual_memory=True), "use_visual_memory=True"),
        ("policy_preprocessor", lambda own: own["steps"].pop(3), "another way to write its prompt"),
        (
            "policy_postprocessor",
            lambda own: own["steps"].append(
                {"registry_name": "absolute_actions_processor", "config": {"enabled": True}}
            ),
            "own arrangement",
        ),
    ):
        edit_json(f"{theirs}/{file}.json", change)
        with pytest.raises(UserError, match=said):
            actions_of(theirs)


def test_what_lerobot_would_run_otherwise_is_not_exported(capsys):
    pairs = ["--data.use-delta-joint-actions", "--data.delta-from", "2", "none", "0"]
    assert exported("x", "--model.tokenizer=builtin:bytes", *pairs) == 2
    error = capsys.readouterr().err
    assert all(cause in error for cause in ("place by place", "other sizes", "a tokenizer of its own"))
    assert not Path("theirs/x").exists()


@pytest.mark.parametrize("size", [(480, 640), (100, 37), (20, 30)])
def test_resizing_without_antialiasing_is_torchs(size):
    picture = RNG.integers(0, 256, (*size, 3), np.uint8)
    ours = resize_with_pad(picture, 224, 224, antialias=False)
    ours = ours[ours.any(axis=(1, 2))][:, ours.any(axis=(0, 2))]
    planes = torch.from_numpy(picture).movedim(2, 0)[None].float()
    theirs = torch.nn.functional.interpolate(planes, ours.shape[:2], mode="bilinear")[0].movedim(0, 2)
    assert max(ours.shape) == 224
    assert np.abs(ours - theirs.numpy()).max() < 0.52


@needs_lerobot
@pytest.mark.slow
def test_lerobot_gives_our_actions_for_an_export(shrunk):
    assert [exported(name, *flags) for name, flags in CASES.items()] == [0, 0, 0]
    np.savez("request.npz", **REQUEST, task="take the cloth", noise=NOISE)
    for name, theirs in ask_lerobot("pi_answers", "theirs").items():
        np.testing.assert_allclose(actions_of(f"runs/{name}"), theirs, atol=1e-4, rtol=0)


@needs_lerobot
@pytest.mark.slow
def test_a_folder_that_lerobot_wrote_gives_its_actions():
    np.savez("request.npz", **REQUEST, task=(task := " take the_cloth"), noise=NOISE)
    answers = ask_lerobot("pi_written", "written")
    assert list(answers) == ["pi0", "pi05"]
    for name, theirs in answers.items():
        for backend in ("torch", "jax"):
            ours = actions_of(f"written/{name}", task=task, backend=backend)
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
