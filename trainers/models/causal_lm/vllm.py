"""A vLLM server: one that is started here from its own environment, or one at a URL. Only JSON passes to it."""

import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import requests

from trainers.checkpoint.folder import TENSORS
from trainers.checkpoint.tensor_file import TensorFile
from trainers.errors import RunFailedError
from trainers.models.generation import Completion, Sampling
from trainers.system.processes import start_kept

log = logging.getLogger(__name__)

FLAGS = ("--tokens-only", "--logprobs-mode=processed_logprobs", "--generation-config=vllm")
"""What a server must be started with."""

_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # opens the routes for weights and sleep
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # it would look for its address by a route to an outside one
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_OURS_ALONE = (
    "PYTHONPATH",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_",
    "RAY_",
    "TORCHINDUCTOR_",
    "TRITON_CACHE_DIR",
)
_ENTRY = "vllm.entrypoints.launchers.api_server.entry"
_PACKED = hashlib.sha256().hexdigest()  # of a matrix that vLLM has moved into a kernel's own form, as on a CPU
_START_SECONDS, _ANSWER_SECONDS = 1800, 4 * 3600


class ServerLostError(RunFailedError):
    """The server has died, or cannot be reached."""


class Client:
    """The calls to a server at `url`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def generate(self, prompt: np.ndarray, keys: np.ndarray, settings: Sampling) -> list[Completion]:
        parameters = {
            "n": len(keys),
            "seed": int(keys[0]),
            "temperature": settings.temperature,
            "top_k": settings.top_k or 0,
            "top_p": settings.top_p or 1.0,
            "max_tokens": settings.max_tokens,
            "min_tokens": min(settings.min_tokens, settings.max_tokens),
            "stop_token_ids": list(settings.end_ids),
            "ignore_eos": True,
            "detokenize": False,
            "logprobs": 0,
        }
        answer = self.post("inference/v1/generate", token_ids=prompt.tolist(), sampling_params=parameters)
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        if len(choices) != len(keys) or any(choice["finish_reason"] not in ("stop", "length") for choice in choices):
            raise ServerLostError(f"vLLM at {self.url} has broken off a response.")
        log_probs = [
            np.array([token["logprob"] for token in own["logprobs"]["content"]], np.float32) for own in choices
        ]
        return [*map(Completion, (np.array(own["token_ids"]) for own in choices), log_probs)]

    def load(self, folder: Path) -> None:
        """Have the server take the weights in a folder that it can read, and forget what the old ones computed."""
        self.post("weight_checker", action="reset")  # so that no old tensor can pass for a new one
        self.post("collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
        if not self.post("reset_prefix_cache")["success"]:
            raise RunFailedError(f"vLLM at {self.url} is busy with other requests. Give the run a server of its own.")

    def check_holds(self, folder: Path) -> None:
        """Prove by their checksums that the server has the folder's weights."""
        file, theirs = TensorFile(folder / TENSORS), self.post("weight_checker", action="checksum")["checksums"]
        shards = len({key.split(":")[-2] for key in theirs})
        names = [name for name in file.tensors if name.endswith(("norm.weight", "o_proj.weight", "down_proj.weight"))]
        digests: dict[str, set[tuple[str, str]]] = {}
        for key, digest in theirs.items():
            *_, shard, name = key.split(":")
            digests.setdefault(name, set()).add((shard, digest))
        for name in names:  # the others are fused or padded, in ways that depend on the model
            whole = file.read(name)
            parts = np.split(whole, shards, axis=1) if whole.ndim == 2 else [whole] * shards
            ours = {(f"tp{shard}", hashlib.sha256(part.tobytes()).hexdigest()) for shard, part in enumerate(parts)}
            if digests.get(name) not in (ours, {(shard, _PACKED) for shard, _ in ours if whole.ndim == 2} or ours):
                raise RunFailedError(
                    f"vLLM at {self.url} does not hold the trainer's weights: {name} differs. It must be able to read "
                    f"{folder}, and serve this model in {whole.dtype} without quantisation."
                )

    def post(self, route: str, **content: Any) -> Any:
        try:
            with requests.Session() as session:
                session.trust_env = False  # a proxy of the environment's would not reach loopback
                reply = session.post(f"{self.url}/{route}", json=content, timeout=(10, _ANSWER_SECONDS))
        except requests.RequestException as error:
            raise ServerLostError(f"vLLM at {self.url} does not answer: {type(error).__name__}.") from error
        if reply.status_code == 404:
            raise RunFailedError(
                f"{self.url} has no /{route}. Start vLLM with VLLM_SERVER_DEV_MODE=1 and {' '.join(FLAGS)}."
            )
        if not reply.ok:
            kind = ServerLostError if reply.status_code >= 500 else RunFailedError
            raise kind(f"vLLM at {self.url} answered /{route} with {reply.status_code}: {reply.text[:500]}")
        return reply.json()


class Server(Client):
    """A server on loopback for the model in `folder`. It ends with this process."""

    def __init__(self, python: str, folder: Path, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        command = [python, "-m", _ENTRY, f"--model={folder}", "--host=127.0.0.1", f"--port={port}"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OURS_ALONE)}
        log.info("Starting vLLM at %s.", self.url)
        self._log = folder / "vllm.log"
        with self._log.open("w") as output:
            self.process = start_kept(
                [*command, *FLAGS, *flags], inherited | _ENVIRONMENT | dict(environment), output, folder
            )
        self._deadline = time.monotonic() + _START_SECONDS

    def is_ready(self) -> bool:
        """Whether the server answers yet. It raises if it never will."""
        if self.process.poll() is not None or time.monotonic() > self._deadline:
            raise RunFailedError(
                f"vLLM has not started. Check --algorithm.vllm-python. Its log says:\n{self.last_words()}"
            )
        with contextlib.suppress(ServerLostError):
            return bool(self.post("reset_prefix_cache"))
        return False

    def last_words(self) -> str:
        """The errors in its log, or else that log's end."""
        lines = self._log.read_text(errors="replace").splitlines()
        return "\n".join(([line for line in lines if "Error: " in line] or lines)[-10:])

    def close(self) -> None:
        self.process.communicate()
