"""A trained model behind its robot's own message format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import registry
from registry.schema import RobotConfig, for_robots
from registry.schema.model import Precision
from robots import SLOTS, UserError
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, ReadRequest
from trainers import chain, statistics
from trainers.batches import stack
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.model import Model, load_model


class Policy:
    """Raw requests in, actions in the robot's own units out.

    Args:
        slots: The cameras that the model was trained with. Others in a request are masked.
    """

    def __init__(
        self, model: Model, config: RobotConfig, stats: NormStats, tokenizer: Tokenizer, slots: Collection[str]
    ) -> None:
        assert config.data.robot is not None
        self.model, self.config = model, config
        self.metadata = config.policy_metadata or {}
        self._chain = Chain(ReadRequest(config.data.robot, slots), chain.model_chain(config, stats, tokenizer))

    def infer(self, observation: Mapping[str, Any], *, noise: np.ndarray | None = None) -> dict[str, Any]:
        """`{"actions": [T, robot's width]}` for one request, from `noise` [T, A] or a new draw."""
        return {"actions": self.infer_batch([observation], noise=None if noise is None else noise[None])[0]}

    def infer_batch(self, observations: Sequence[Mapping[str, Any]], *, noise: np.ndarray | None = None) -> np.ndarray:
        """Actions [B, T, robot's width]."""
        batch = stack([self._chain.forward(observation) for observation in observations])
        actions = self.model.sample_actions(batch, noise=noise)
        return self._chain.inverse({"state": batch["state"], "actions": actions})["actions"]


def load_policy(
    path: PathLike,
    backend: str | None = None,
    dtype: Precision | None = None,
    *,
    config: registry.TrainConfig | str | None = None,
) -> Policy:
    """Open a checkpoint for inference.

    Args:
        config: The entry, or its name, for a checkpoint of openpi's. Ours carry their own.
    """
    checkpoint = Checkpoint(path)
    given = registry.get(config) if isinstance(config, str) else config or checkpoint.config
    entry = for_robots(given) if given else None
    if entry is None or entry.data.robot is None:
        raise UserError(
            f"{checkpoint.folder} does not say which robot it is for. Pass config= with an entry that does."
        )
    stats = statistics.read_fitting(checkpoint.stats_file(statistics.asset_id(entry.data)), entry).values
    tokenizer = checkpoint.tokenizer if checkpoint.manifest else chain.open_tokenizer(entry.model, fetch=True)
    assert tokenizer is not None
    model = load_model(path, backend, dtype)
    model.action_horizon = entry.model.action_horizon
    return Policy(
        model, entry, stats, tokenizer, checkpoint.manifest["batch_shape"]["cameras"] if checkpoint.manifest else SLOTS
    )
