"""Time the data path beside openpi's and lerobot's, on copies of one single-camera v2.1 video recording.

    python benchmarks/data.py RECORDING --peer-python PYTHON

PYTHON is the interpreter of an environment with `rlinf-openpi` 0.1.1 and `lerobot` 0.3.3. Without it, only trainbook
is timed. docs/performance.md has the method and the figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import registry
from robots.datasets import read_metadata
from robots.datasets.writer import Recording, write_dataset
from robots.files import read_json, read_json_lines, write_json
from trainers.data.cache_filler import CacheFiller, cache_folder
from trainers.launch.preflight import Preflight

ALOHA_CAMERAS = [f"observation.images.{name}" for name in ("cam_high", "cam_left_wrist", "cam_right_wrist")]
NO_NETWORK = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
# A child's peak counts that of its parent, so a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def copy_recording(source: Path, root: Path, cameras: list[str], width: int, repeats: int) -> int:
    """The recording's episodes `repeats` times, renumbered, with its video linked under each camera's name."""
    metadata, info = read_metadata(source), read_json(source / "meta/info.json")
    (camera,) = metadata.episodes[0].clips
    features = info["features"] | dict.fromkeys(cameras, info["features"][camera])
    for key in ("observation.state", "action"):
        features[key] = {"dtype": "float32", "shape": [width], "names": None}
    stats = {row["episode_index"]: row["stats"] for row in read_json_lines(source / "meta/episodes_stats.jsonl")}
    episodes, episode_stats, frames = [], [], 0
    for index, episode in enumerate(list(metadata.episodes) * repeats):
        columns = pq.read_table(source / episode.data_file).to_pydict()
        columns |= {
            "episode_index": [index] * episode.length,
            "index": list(range(frames, frames := frames + episode.length)),
        }
        for key in ("observation.state", "action"):
            columns[key] = pa.array([row[:width] for row in columns[key]], pa.list_(pa.float32(), width))
        place = {"episode_chunk": 0, "episode_index": index}
        (table := root / info["data_path"].format(**place)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), table)
        for key in cameras:
            (link := root / info["video_path"].format(video_key=key, **place)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to((source / episode.clips[camera].file).resolve())
        episodes.append({"episode_index": index, "tasks": [episode.task], "length": episode.length})
        episode_stats.append({"episode_index": index, "stats": stats[episode.index]})
    write_json(
        root / "meta/info.json", info | {"features": features, "total_episodes": len(episodes), "total_frames": frames}
    )
    for name, rows in (
        ("episodes", episodes),
        ("episodes_stats", episode_stats),
        ("tasks", read_json_lines(source / "meta/tasks.jsonl")),
    ):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return frames


def statistics_command(root: Path) -> tuple[float, float]:
    """Seconds and peak GB of the whole command: 14 joints, deltas, a horizon of 50."""
    flags = ["pi0_aloha_pen_uncap", "--data.repo-id", root, "--assets-base-dir", root.parent / "assets"]
    if not (root / "videos").exists():
        flags += [f"--data.cameras.{name}=None" for name in ("base", "left-wrist", "right-wrist")]
    start, command = time.perf_counter(), Path(sys.executable).with_name("compute-norm-stats")
    peak_kib = int(subprocess.check_output([sys.executable, "-c", PEAK, command, *flags]))
    return time.perf_counter() - start, peak_kib * 1024 / 1e9


def samples_per_second(root: Path, *flags: str) -> float:
    """Whole training samples, as the model takes them, in one process."""
    common = ["exp_name=x", f"data.repo_id={root}", "model.tokenizer=builtin:bytes", "model.max_token_len=400"]
    common += [
        "weight_loader.params_path=None",
        "weight_loader.allow_random=True",
        f"frame_cache_dir={root.parent}/frames",
    ]
    common += [
        f"assets_base_dir={root.parent}/assets",
        f"checkpoint_base_dir={root.parent}",
        "num_train_steps=1",
        *flags,
    ]
    found = Preflight(registry.override(registry.get("pi05_lerobot_lora"), common), fetch=True).ingredients
    config, batches = found.config, found.batches()
    if folder := cache_folder(config):
        filler = CacheFiller(batches.frame_caches, folder, 10**10, 0)
        filler.wait()
        filler.close()
    batches.training(0, range(32))
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < 4:
        batches.training(steps := steps + 1, range(32))
    return 32 * steps / (time.perf_counter() - start)


def peer(python: str, home: Path, *args: str) -> float:
    environment = (
        os.environ | NO_NETWORK | {"HF_LEROBOT_HOME": str(home), "HF_HOME": str(home / "hf"), "JAX_PLATFORMS": "cpu"}
    )
    script = Path(__file__).with_name("data_peers.py")
    return float(subprocess.check_output([python, script, *args], env=environment, text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--peer-python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        frames = copy_recording(options.recording, home / "local/three", ALOHA_CAMERAS, 14, repeats=100)
        print(
            f"statistics, trainbook: {frames / statistics_command(home / 'local/three')[0]:.0f} frames/s over {frames}"
        )
        if options.peer_python:
            print(f"statistics, openpi: {peer(options.peer_python, home, 'statistics', 'local/three'):.1f} frames/s")

        metadata = read_metadata(options.recording)
        copy_recording(
            options.recording,
            home / "local/one",
            list(metadata.episodes[0].clips),
            metadata.features["action"].width,
            1,
        )
        for label, flags in {
            "warm cache": ["algorithm.augment=False"],
            "warm cache, augmented": [],
            "no cache": ["algorithm.augment=False", "frame_cache_gb=0"],
        }.items():
            print(f"samples, trainbook, {label}: {samples_per_second(home / 'local/one', *flags):.0f} /s")
        for decoder in ("torchcodec", "pyav") if options.peer_python else ():
            print(
                f"samples, lerobot, {decoder}: {peer(options.peer_python, home, 'samples', 'local/one', decoder):.0f} "
                "/s"
            )

        rng = np.random.default_rng(0)
        for episodes in (600, 6000):
            walks = (np.cumsum(rng.normal(0, 0.01, (501, 14)), axis=0) + 0.5 for _ in range(episodes))
            recordings = (Recording("move", {"observation.state": walk[:-1], "action": walk[1:]}, {}) for walk in walks)
            write_dataset(root := home / f"walks_{episodes}", recordings, fps=50, robot_type="aloha", names={})
            print(
                "statistics over {:,} frames: {:.1f} s, peak {:.2f} GB".format(
                    500 * episodes, *statistics_command(root)
                )
            )


if __name__ == "__main__":
    main()
