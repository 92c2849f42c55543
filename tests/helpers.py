"""What tests of several packages share."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import registry
from robots.datasets import Dataset, read_metadata, resolve_layout
from robots.datasets.writer import Recording, write_dataset
from trainers.cli import main
from trainers.launch.preflight import Preflight
from trainers.models.interface import family_of
from trainers.system import host

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared" / "data" / "lerobot"

slow_on_jax = pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.slow), "torch"])
"""In place of the `backend` fixture, for a test in which JAX spends long compiling."""


def sample_dataset(name):
    """One of the public recordings, which are not part of the repository."""
    if not (SAMPLES / name).is_dir():
        pytest.skip(f"the sample dataset {name} is not in ../shared/data/lerobot")
    return SAMPLES / name


def open_dataset(root, **layout):
    metadata = read_metadata(Path(root))
    return Dataset(metadata, resolve_layout(metadata, **layout))


def record(
    root, lengths=(5, 3, 4), cameras=("observation.images.top",), width=3, task="task {}", names=None, **options
):
    """A dataset in which row r has the state r, the action r + 0.5, and pictures of grey level 10 r + 20."""
    recordings = []
    for episode, start in enumerate(np.cumsum([0, *lengths[:-1]])):
        rows = start + np.arange(lengths[episode])
        state = rows[:, None] + np.zeros(width)
        pictures = (10 * rows[:, None, None, None] + 20 + np.zeros((32, 48, 3))).astype(np.uint8)
        numbers = {"observation.state": state, "action": state + 0.5}
        recordings.append(Recording(task.format(episode), numbers, dict.fromkeys(cameras, pictures)))
    write_dataset(Path(root), recordings, fps=10, robot_type="test", names=dict.fromkeys(numbers, names), **options)
    return Path(root)


def request_for(robot):
    """What a robot with one state key sends."""
    rng = np.random.default_rng(0)
    pictures = {camera.key: rng.integers(0, 256, (24, 32, 3), np.uint8) for camera in robot.cameras}
    return {robot.state_keys[0]: rng.random(len(robot.state)), **pictures, "prompt": "pick up the bowl"}


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


QUICK = ("--exp-name=x", "--backend=torch", "--no-wandb-enabled", "--num-workers=0", "--num-train-steps=2")


def tiny(entry="pi05_libero", *overrides):
    """An entry at its smallest, on the backend that starts soonest."""
    return registry.override(registry.tiny(registry.get(entry)), [*QUICK, *map(str, overrides)])


def train_args(*overrides, entry="pi05_libero"):
    """The command line for `tiny`."""
    return ["train", entry, "--tiny", *QUICK, *map(str, overrides)]


def train(*overrides, **entry):
    """The exit status of the command, run in this process."""
    return main(train_args(*overrides, **entry))


def start(*overrides, entry="pi05_libero", **options):
    """The command in a process of its own."""
    line = command_line(*train_args(*overrides, entry=entry))
    return subprocess.Popen(line, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options)


def read_until(process, text):
    line = next((line for line in process.stdout if text in line), None)
    assert line is not None, process.stderr.read()
    return line


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def have_ended(processes, seconds=10):
    """Zombies count: in a container nobody may be there to collect them."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(runs, processes)), seconds)


def outcome(run):
    """All of a run that must not depend on how often it was interrupted."""
    manifest = json.loads((run.checkpoint / "manifest.json").read_text())
    rows = [{name: value for name, value in row.items() if "second" not in name} for row in run.metrics]
    return {"steps": run.steps, "rows": rows, "arrays": manifest["arrays"], "tally": manifest["tally"]}


def flip_byte(file, position=-1):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def outline(config):
    """The config's model, as far as that is known without weights and data."""
    return family_of(config.model).outline(config)


def batches_of(config):
    return Preflight(config, fetch=True).ingredients.batches()


def column(run, name):
    return [row[name] for row in run.metrics if name in row]


def command_line(*args):
    """The installed command, with its arguments."""
    return [str(Path(sys.executable).with_name(args[0])), *map(str, args[1:])]


def command(*args, **options):
    return subprocess.run(command_line(*args), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)


def train_tokenizer(path):
    import sentencepiece

    lines = [
        "Task: pick up the bowl and put it on the plate, State: 0 1 2 3 4 5 6 7 8 9 -1; Action:",
        "open the drawer",
    ]
    with Path(path).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 20),
            model_writer=file,
            vocab_size=330,
            hard_vocab_limit=False,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    return Path(path)


@contextlib.contextmanager
def serving(*args, **variables):
    line = command_line("trainbook", "serve", *args, "--port=0")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **pipes, env=os.environ | variables) as server:
        try:
            host, port = read_until(server, "Serving").split("ws://")[1].strip().split(":")
            assert host == "127.0.0.1"
            yield host, int(port)
            server.send_signal(signal.SIGTERM)
            out, errors = server.communicate(timeout=30)
            assert (server.returncode, "Traceback" in out + errors, "A request failed" in out) == (0, False, False), out
        finally:
            server.kill()


needs_gpu = pytest.mark.skipif(not host.nvidia_driver(), reason="needs a GPU")
needs_hopper = pytest.mark.skipif(
    "not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0)", reason="needs an H100 or H200"
)
needs_triton = pytest.mark.skipif(not (host.nvidia_driver() or "TRITON_INTERPRET" in os.environ), reason="needs Triton")
needs_lerobot = pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="LEROBOT_PYTHON is not set")


def ask_lerobot(what, path):
    """What a function of `lerobot_side.py` gives, in LeRobot's own environment."""
    subprocess.run(
        [os.environ["LEROBOT_PYTHON"], "-P", ROOT / "tests/lerobot_side.py", what, path, "answer.npz"], check=True
    )
    return dict(np.load("answer.npz"))
