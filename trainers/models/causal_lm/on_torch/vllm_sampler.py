"""Samples with vLLM, which gets the learner's weights through a file before each rollout."""

import concurrent.futures
import functools
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robots.files import nearest_existing, write_json
from trainers.backends.on_torch.device import to_numpy
from trainers.backends.on_torch.learner import TorchLearner
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import CONFIG, TENSORS
from trainers.checkpoint.tensor_file import Stored, write_tensors
from trainers.errors import NoBatchError, RunFailedError
from trainers.models.causal_lm.architecture import EMBEDDING, HEAD
from trainers.models.causal_lm.on_torch.decoder import merged_weight
from trainers.models.causal_lm.vllm import FLAGS, Client, Server, ServerLostError
from trainers.models.generation import Completion, Packed, Sampling
from trainers.system.threads import in_background

log = logging.getLogger(__name__)

_ATTEMPTS, _PROBES = 3, 16
_LARGEST_GAP = {"float32": 1e-3, "bfloat16": 0.5}
_SHARE_OF_FREE_MEMORY = 0.85


class VLLMSampler:
    """Samples with a learner's present weights in vLLM.

    Each `vllm_devices` processes share a server on their cards, which the first of them leads. It sleeps between
    rollouts. All processes share a server that is named by its URL.
    """

    def __init__(self, learner: TorchLearner, placement: Placement, config: Any) -> None:
        self._learner, self._placement, self._settings = learner, placement, config.algorithm
        team, url = placement.team, self._settings.vllm_url
        self._sharing = sharing = team.size if url or team.size == 1 else self._settings.vllm_devices or 1
        if not url and team.local_size % sharing:
            raise RunFailedError(f"--algorithm.vllm-devices must divide the {team.local_size} workers of a node.")
        self._leader = team.rank - team.rank % sharing
        cards = placement.gather_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))[self._leader :][:sharing]
        self._environment = {"CUDA_VISIBLE_DEVICES": ",".join(cards)} if all(cards) else {}
        beside_run = nearest_existing(Path(config.run_dir or config.checkpoint_base_dir).absolute().parent)
        self._scratch = tempfile.TemporaryDirectory(prefix=".vllm-", dir=beside_run if url else None)
        self._client, self._folder = Client(url) if url else None, Path(self._scratch.name)
        learner.free_gradients()

    def sample(
        self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
    ) -> list[list[Completion]] | None:
        self._learner.free_gradients()
        self._write_weights()
        torch.cuda.empty_cache()
        for left in reversed(range(_ATTEMPTS)):
            try:
                urls = self._placement.gather_text(self._together(lambda: self._wake(go_on)))
                if not all(urls[:: self._sharing]):
                    return None
                self._compare(url := urls[self._leader], settings.temperature or 1.0)
                groups = self._together(functools.partial(_generate, url, prompts, keys, settings, go_on))
                self._together(self._sleep)
                return groups
            except ServerLostError as error:
                if isinstance(self._client, Server):
                    log.warning("vLLM's log says:\n%s", self._client.last_words())
                    self._stop()
                if not left:
                    raise NoBatchError(f"{error} That was attempt {_ATTEMPTS}. Mend it, and pass --resume.") from error
                log.warning("%s The rollout is repeated.", error)
                time.sleep(10 if self._settings.vllm_url else 0)
        raise AssertionError

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def _stop(self) -> None:
        if isinstance(self._client, Server):
            self._client.close()
            self._client = None

    def _together(self, work: Callable[[], Any]) -> Any:
        """The result of this process's `work`. If one process has lost its server, all raise."""
        result, lost = None, ""
        try:
            result = work()
        except ServerLostError as error:
            lost = str(error)
        if cause := max(self._placement.gather_text(lost)):
            raise ServerLostError(cause)
        return result

    def _write_weights(self) -> None:
        """Write the weights as transformers does. All processes gather them, and each leader writes."""
        learner, blueprint = self._learner, self._learner.blueprint
        earlier, self._folder = self._folder, Path(self._scratch.name, str(learner.updates))  # no name is used twice
        if self._folder == earlier:
            return
        (earlier / TENSORS).unlink(missing_ok=True)
        size = blueprint.architecture.size
        shapes = {leaf.name: leaf.shape for leaf in blueprint.leaves if not leaf.adapter}
        # The head is written apart, as vLLM on a CPU goes on with its old copy of a tied one.
        sources = {name: name for name in shapes} | ({HEAD: EMBEDDING} if size.tied else {})
        merged = merged_weight(blueprint, functools.partial(learner.whole, "params"))
        values = ((name, 0, to_numpy(merged(source))) for name, source in sources.items())
        if self._leader == self._placement.team.rank:
            write_json(self._folder / CONFIG, json.loads(size.config_json) | {"tie_word_embeddings": False})
            tensors = {name: Stored(shapes[source], np.dtype(blueprint.dtype)) for name, source in sources.items()}
            write_tensors(self._folder / TENSORS, tensors, values, {"format": "pt"})
        for _ in values:
            pass

    def _wake(self, go_on: Callable[[], bool]) -> str:
        """Give the leader's server the weights, and return its URL. That is empty if a signal came first."""
        if self._leader != self._placement.team.rank:
            return ""
        if self._client is None:
            self._client = server = Server(self._python, self._folder, self._flags(), self._environment)
            while not server.is_ready():
                if not go_on():
                    self._stop()
                    return ""
                time.sleep(0.25)
        elif isinstance(self._client, Server):
            self._client.post("wake_up?tags=weights")
            self._client.load(self._folder)
            self._client.post("wake_up")
        else:
            self._client.load(self._folder)
        self._client.check_holds(self._folder)
        return self._client.url

    def _compare(self, url: str, temperature: float) -> None:
        """Check that vLLM computes what the trainer does. Checksums cannot see the copies that its kernels keep."""
        settings, prompt = Sampling(temperature=temperature, max_tokens=1, end_ids=(), slots=_PROBES), np.arange(1, 2)
        theirs = self._together(lambda: Client(url).generate(prompt, np.zeros(_PROBES), settings))
        packed = Packed.of([(prompt, own.tokens) for own in theirs])
        ours = self._learner.served.call("log_probs", packed, temperature=temperature)
        gap = np.abs(ours - [own.log_probs[0] for own in theirs]).mean()
        if not gap <= _LARGEST_GAP[self._learner.blueprint.dtype]:
            raise RunFailedError(
                f"The log-probabilities of vLLM at {url} are {gap:.2g} from the trainer's. It must serve this model, "
                f"and be started with {' '.join(FLAGS)}."
            )

    def _sleep(self) -> None:
        if isinstance(self._client, Server):
            self._client.post("sleep?level=2")  # which drops the weights and the cache

    @property
    def _python(self) -> str:
        return os.path.abspath(os.path.expanduser(self._settings.vllm_python or sys.executable))  # noqa: PTH100, PTH111

    def _flags(self) -> list[str]:
        blueprint = self._learner.blueprint
        flags = [f"--dtype={blueprint.dtype}", f"--max-model-len={blueprint.architecture.max_length}"]
        flags.append(f"--tensor-parallel-size={self._settings.vllm_devices or 1}")
        if not torch.cuda.is_available():  # there, a seeded request crashes if its prompt is read in parts
            return [*flags, "--enforce-eager", "--no-enable-chunked-prefill", f"--kv-cache-memory-bytes={2**30}"]
        free, total = torch.cuda.mem_get_info()
        return [*flags, "--enable-sleep-mode", f"--gpu-memory-utilization={_SHARE_OF_FREE_MEMORY * free / total:.2f}"]


def _generate(
    url: str, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
) -> list[list[Completion]] | None:
    """Ask for every prompt's group, with at most `settings.slots` responses under way."""
    asked: list[concurrent.futures.Future[list[Completion]]] = []
    waiting: set[concurrent.futures.Future[list[Completion]]] = set()
    while go_on():
        while len(asked) < len(prompts) and len(waiting) * keys.shape[1] < settings.slots:
            asked.append(
                in_background(functools.partial(Client(url).generate, prompts[len(asked)], keys[len(asked)], settings))
            )
            waiting.add(asked[-1])
        if not waiting:
            return [group.result() for group in asked]
        done, waiting = concurrent.futures.wait(waiting, 1, concurrent.futures.FIRST_COMPLETED)
        for group in done:
            group.result()
    return None
