"""Imitation's metrics on the held-out frames."""

import numpy as np

from robots.errors import DataError
from robots.randomness import generator
from trainers.algorithms.supervised.objective import row_means
from trainers.backends.interface import Network
from trainers.backends.placement import Placement
from trainers.core.batch import Metrics, stack
from trainers.data.action_error import action_error
from trainers.data.batches import Batches
from trainers.data.damage import Damage
from trainers.models.interface import PolicySpec
from trainers.system import watchdog


def val_loss(batches: Batches, network: Network, placement: Placement, size: int, damage: Damage) -> Metrics:
    """The model's own loss, on `size` frames at a time."""
    own = watchdog.paced(batches.validation(size, placement.team.share(size), damage))
    losses = [
        placement.gather(row_means(network.call("loss", batch, seed=number).astype(np.float32)).tolist())[:real]
        for number, (batch, real) in enumerate(own)
    ]
    return {"val_loss": float(np.concatenate(losses).mean(dtype=np.float64))}


def val_action_error(
    batches: Batches, model: PolicySpec, network: Network, placement: Placement, size: int, damage: Damage
) -> Metrics:
    """The error of the actions that a robot would be given, over the steps of each chunk that lie in its episode.

    An answer that is no chunk of finite actions is counted, and is scored as the mean of the held-out actions.
    """
    algorithm, places, recorded = model.config.algorithm, placement.team.share(size), batches.held_out_actions
    squares, counts = np.zeros(recorded.shape[1]), np.zeros(2)
    for rows, real in watchdog.paced(batches.validation_rows_by(size, places)):
        frames = [batches.held_out_frame(row, damage) for row in rows]
        batch = stack([frame.observation for frame in frames])
        noise = [generator(0, "action error", *frame.place).standard_normal(model.noise_shape) for frame in frames]
        answers = model.predict(network, batch, np.stack(noise), **algorithm.predict_options)
        for index, frame in enumerate(frames[: max(0, real - places.start)]):
            wanted = frame.actions[: getattr(algorithm, "val_action_steps", None)]
            try:
                output = {"state": batch["state"][index], **{name: own[index] for name, own in answers.items()}}
                actions = batches.chain.inverse(output)["actions"][: len(wanted), : wanted.shape[1]]
            except DataError:
                actions = np.full(wanted.shape, np.nan)
            if is_unusable := not np.isfinite(actions).all():
                actions = recorded.mean(axis=0, dtype=np.float64)
            squares += np.square(actions - wanted.astype(np.float64)).sum(axis=0)
            counts += len(wanted), is_unusable
    (steps, unusable), squares = placement.total(counts), placement.total(squares)
    error = action_error(squares / steps, batches.spreads)
    metrics = {} if error is None else {"val_action_error": error}
    return metrics | ({"val_unusable_answers": int(unusable)} if unusable else {})
