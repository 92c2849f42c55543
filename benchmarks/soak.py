"""Keeps a server busy with clients that ask, stall, send rubbish and vanish, and watches its answers and its memory.

python benchmarks/soak.py /scratch/soak --clients 64 --minutes 10

The policy has delta actions, so an answer lies near the state of its own request. Each request has a state of its own.
"""

import asyncio
import collections
import contextlib
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import tyro
from websockets.asyncio.client import connect

import registry
import trainers
from robots import wire


async def client(url: str, rng: random.Random, until: float, counts: collections.Counter) -> None:
    while time.monotonic() < until:
        async with connect(url, proxy=None, ping_interval=None) as socket:
            await socket.recv()
            while time.monotonic() < until:
                mark, habit = 1000.0 * rng.randrange(1, 1000), rng.choice(["ask"] * 5 + ["stall", "rubbish", "vanish"])
                request = {"state": np.full(14, mark), "images": {"cam_high": np.zeros((96, 128, 3), np.uint8)}}
                await socket.send(rng.randbytes(99) if habit == "rubbish" else wire.pack(request | {"prompt": "go"}))
                if habit == "vanish":
                    counts["vanished"] += 1
                    socket.transport.abort()
                    break
                await asyncio.sleep(rng.uniform(0, 5) * (habit == "stall"))
                if (reply := await socket.recv()) == wire.BUSY:
                    counts["busy"] += 1
                    await asyncio.sleep(0.1)
                elif isinstance(reply, str) or habit == "rubbish":
                    counts["refused" if isinstance(reply, str) and habit == "rubbish" else "WRONG"] += 1
                else:
                    counts["right" if abs(wire.unpack(reply)["actions"][0, 0] - mark) < 100 else "WRONG"] += 1


async def watch(server: psutil.Process, url: str, clients: int, minutes: int) -> bool:
    counts, until = collections.Counter(), time.monotonic() + 60 * minutes
    crowd = asyncio.gather(*(client(url, random.Random(number), until, counts) for number in range(clients)))
    for minute in range(1, minutes + 1):
        await asyncio.sleep(60)
        print(f"Minute {minute}: {server.memory_info().rss / 1e6:.0f} MB, {dict(counts)}", flush=True)
    await crowd
    return not counts["WRONG"]


def main(folder: Path, /, clients: int = 64, minutes: int = 10) -> None:
    """Exits with 1 if a client got an answer that was not its own."""
    flags = ["--exp-name=soak", "--backend=torch", "--no-wandb-enabled", "--overwrite", "--model.action-horizon=4"]
    flags += [f"--checkpoint-base-dir={folder}", f"--assets-base-dir={folder}/assets"]
    run = trainers.train(registry.override(registry.tiny(registry.get("pi05_aloha")), flags))
    line = [Path(sys.executable).with_name("trainbook"), "serve", run.path, "--backend=torch", "--port=0"]
    with (folder / "server.log").open("w") as log, contextlib.ExitStack() as ending:
        server = ending.enter_context(subprocess.Popen(line, stdout=log, stderr=log))
        ending.callback(server.terminate)
        while "ws://" not in (said := (folder / "server.log").read_text()) and server.poll() is None:
            time.sleep(0.5)
        url = said[said.index("ws://") :].split()[0]
        sys.exit(not asyncio.run(watch(psutil.Process(server.pid), url, clients, minutes)))


if __name__ == "__main__":
    tyro.cli(main)
