"""Time a server of `pi05_libero`, with random weights, over its socket: one client, a fleet, and guidance.

    python benchmarks/serving.py --backend torch

Each client is a process that sends its next request as soon as it has an answer, with two pictures of 480x640 or of
the model's size. Any override of `train` is accepted.
"""

import argparse
import json
import multiprocessing
import signal
import time

import numpy as np
from websockets.sync.client import connect

from robots import wire


def ask(url: str, pictures: tuple[int, int], guided: bool, seconds: float) -> list[tuple[float, float]]:
    """For each request, the milliseconds that the client waited and those that the model took."""
    rng, times = np.random.default_rng(0), []
    request = {key: rng.integers(0, 256, (*pictures, 3), np.uint8) for key in ("image", "wrist_image")}
    request = {f"observation/{key}": value for key, value in (request | {"state": np.zeros(8)}).items()}
    request |= {"prompt": "pick up the bowl"} | ({wire.REMAINING: np.zeros((4, 7)), wire.DELAY: 2} if guided else {})
    with connect(url, proxy=None, compression=None, max_size=None) as socket:
        socket.recv()
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            socket.send(wire.pack(request))
            if isinstance(reply := socket.recv(), str):
                raise RuntimeError(reply)
            times.append((1000 * (time.perf_counter() - start), wire.unpack(reply)["policy_timing"]["infer_ms"]))
    return times


def measure(url: str, side: int, clients: int, seconds: float) -> dict[str, dict[str, float]]:
    cases = {
        "one client": (1, (side, side), False),
        "one client, 480x640": (1, (480, 640), False),
        "one client, guided": (1, (side, side), True),
        f"{clients} clients": (clients, (side, side), False),
    }
    report = {}
    with multiprocessing.get_context("spawn").Pool(clients) as pool:
        while not is_up(url):
            time.sleep(0.5)
        for name, (count, *case) in cases.items():
            waited, model = np.concatenate(pool.starmap(ask, [(url, *case, seconds)] * count, chunksize=1)).T
            report[name] = {
                "chunks_per_second": len(waited) / seconds,
                "median_ms": np.median(waited),
                "p99_ms": np.quantile(waited, 0.99),
                "model_ms": np.median(model),
                "beside_the_model_ms": np.median(waited - model),
            }
    return report


def is_up(url: str) -> bool:
    try:
        with connect(url, proxy=None):
            return True
    except ConnectionRefusedError:
        return False


def main() -> None:
    import workload

    import registry
    from robots.norm_stats import Stats
    from robots.tokenizers import ByteTokenizer
    from trainers.backends import interface as backends
    from trainers.core.guidance import Guidance
    from trainers.inference.policy import Policy
    from trainers.inference.serving.server import Server, reserve
    from trainers.system.threads import in_background

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    parser.add_argument("--no-jacobian", action="store_true")
    options, overrides = parser.parse_known_args()
    config = registry.get("pi05_libero")
    config = registry.override(registry.tiny(config) if options.tiny else config, ["--batch-size=1", *overrides])

    spec, _ = workload.random_batches(config, 1, np.random.default_rng(0))
    blueprint = spec.blueprint(backends.RunOptions(backend=config.backend, served=True))
    model = spec.loaded(backends.load(config.backend).network(blueprint, workload.random_weights))
    spans = {"state": np.ones(8), "actions": np.ones(7)}
    stats = {name: Stats(mean=0 * span, std=span, q01=-span, q99=span) for name, span in spans.items()}
    tokenizer = ByteTokenizer()
    policy = Policy(model, config, stats, tokenizer, spec.shape.cameras, spec.shape.prompt_length)
    policy.guidance = Guidance(jacobian=not options.no_jacobian)

    socket = reserve("127.0.0.1", 0)
    url = f"ws://127.0.0.1:{socket.getsockname()[1]}"
    report = in_background(lambda: measure(url, config.model.image_size, options.clients, options.seconds))
    report.add_done_callback(lambda _: signal.raise_signal(signal.SIGTERM))
    Server(policy, api_key=None, max_message_bytes=2**24, max_batch=options.clients, real_time=True).run(socket)
    print(json.dumps(report.result()))


if __name__ == "__main__":
    main()
