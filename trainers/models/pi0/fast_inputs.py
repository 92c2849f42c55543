"""Turns a batch into the arrays that pi0-FAST takes on a backend.

Pictures and prompt attend to each other in full, and never to the action tokens. So they are a prefix, as in pi0, and
the same transformer then runs over a suffix that reads their keys and values. The suffix starts with a copy of the
prompt's last token, which sees just what the original saw, and predicts the first action token.

The axes are those of `inputs`, with U for the suffix's tokens.
"""

from typing import NamedTuple

import numpy as np

from trainers.core.batch import Array, Batch, BatchShape, padded_length
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Prefix, prefix_of


class TokenBatch(NamedTuple):
    """A training batch of pi0-FAST: tokens, and the targets that follow them.

    A token's position is its index in the batch, whatever is masked.
    """

    prefix: Prefix
    tokens: Array  # int32 [B, U]
    positions: Array  # int32 [B, U]
    mask: Array  # bool [B, U, S + U]
    targets: Array  # int32 [B, U]
    loss_weight: Array  # float32 [B, U], with a sum of 1 in each sample that has a target


class Decoding(NamedTuple):
    """The plan for writing up to U tokens. Step u reads one, leaves its key in slot S + u, and picks the next."""

    prefix: Prefix
    first: Array  # int32 [B]
    positions: Array  # int32 [B, U]
    mask: Array  # bool [B, U, S + U + 1]; the last key is the step's own


def covering(batch: Batch) -> BatchShape:
    """The smallest shape that holds all tokens of `batch`."""
    prompts = {**batch, "tokenized_prompt_mask": _in_prompt(batch)}
    suffix = _end_of(batch["tokenized_prompt_mask"]) - 1 - _suffix_start(batch)
    length = BatchShape.covering(prompts, action_horizon=0).prompt_length
    return BatchShape(tuple(batch["image"]), length, 0, padded_length(max(1, int(suffix.max()))))


def token_batch(batch: Batch, shape: BatchShape, architecture: Architecture) -> TokenBatch:
    prefix, start = _prefix(batch, shape, architecture), _suffix_start(batch)
    if (_end_of(batch["tokenized_prompt_mask"]) - 1 - start > shape.action_tokens).any():
        raise ValueError(f"Some actions take more than the {shape.action_tokens} tokens of the batch's shape.")
    places = start[:, None] + np.arange(shape.action_tokens)

    def at(array: np.ndarray, offset: int = 0) -> np.ndarray:
        return np.take_along_axis(np.pad(array, ((0, 0), (0, shape.action_tokens + 1))), places + offset, axis=1)

    tokens, blocks = np.asarray(batch["tokenized_prompt"], np.int32), at(_blocks(batch))
    is_new = at(batch["tokenized_prompt_mask"]).astype(bool) & (blocks > 0)  # the others are in the prefix already
    among_suffix = is_new[:, None] & (blocks[:, None] <= blocks[:, :, None])
    counts = at(batch["token_loss_mask"], offset=1).astype(np.float32)
    return TokenBatch(
        prefix=prefix,
        tokens=at(tokens),
        positions=(len(batch["image"]) * architecture.tokens_per_image + places).astype(np.int32),
        mask=_with_prefix(prefix, among_suffix),
        targets=at(tokens, offset=1),
        loss_weight=counts / np.maximum(1, counts.sum(axis=1, keepdims=True)),
    )


def decoding(batch: Batch, shape: BatchShape, architecture: Architecture, steps: int) -> Decoding:
    prefix, step = _prefix(batch, shape, architecture), np.arange(steps)
    written = np.hstack([(step > 0) & (step < step[:, None]), step[:, None] > 0])
    last = _end_of(_in_prompt(batch)) - 1
    return Decoding(
        prefix=prefix,
        first=np.asarray(batch["tokenized_prompt"], np.int32)[np.arange(len(last)), last],
        # openpi leaves out one position after the prompt, unlike in training, and its models are scored so.
        positions=(prefix.length[:, None] + np.where(step, step, -1)).astype(np.int32),
        mask=_with_prefix(prefix, np.broadcast_to(written, (len(last), *written.shape))),
    )


def _prefix(batch: Batch, shape: BatchShape, architecture: Architecture) -> Prefix:
    """The batch's pictures and prompt, with the cameras in the order of their names.

    No camera is left out, as the positions count its tokens.
    """
    prompts = {**batch, "tokenized_prompt_mask": _in_prompt(batch)}
    return prefix_of(prompts, sorted(batch["image"]), shape.prompt_length, architecture)


def _blocks(batch: Batch) -> np.ndarray:
    """The attention block of each token. A token sees its own block and the earlier ones. The prompt is block 0."""
    return np.cumsum(batch.get("token_ar_mask", np.zeros_like(batch["tokenized_prompt"])), axis=1)


def _in_prompt(batch: Batch) -> np.ndarray:
    return np.asarray(batch["tokenized_prompt_mask"], bool) & (_blocks(batch) == 0)


def _end_of(mask: np.ndarray) -> np.ndarray:
    """One past each row's last true entry."""
    return (np.asarray(mask, bool) * np.arange(1, np.shape(mask)[1] + 1)).max(axis=1)


def _suffix_start(batch: Batch) -> np.ndarray:
    """Where each row's suffix starts: at the prompt's last token, or at an earlier one whose prediction counts."""
    start = _end_of(_in_prompt(batch))
    if "token_loss_mask" in batch:
        counted = np.asarray(batch["token_loss_mask"], bool)
        start = np.where(counted.any(axis=1), np.minimum(start, counted.argmax(axis=1)), start)
    return np.maximum(0, start - 1)


def _with_prefix(prefix: Prefix, mask: np.ndarray) -> np.ndarray:
    valid = np.arange(prefix.order.shape[1]) < prefix.length[:, None, None]
    return np.concatenate([np.broadcast_to(valid, (*mask.shape[:2], valid.shape[2])), mask], axis=2)
