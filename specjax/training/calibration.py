"""Chooses the vocabulary and the initial scales of new heads, from a run's first batches."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.checkpoints import Checkpoint
from specjax.checkpoints.random_weights import Index
from specjax.core import rows
from specjax.drafters.heads.losses import DistillBatch
from specjax.drafters.trimmed import draft_vocabulary
from specjax.errors import InputError
from specjax.models import Transformer
from specjax.models.layers import declared_weights
from specjax.models.reading import decoder_text

CALIBRATION_TOKENS = 4096


def calibrate(
    start: Checkpoint,
    target: Transformer,
    batches: Iterable[DistillBatch],
    references: Sequence[Sequence[int]],
) -> Checkpoint:
    """Returns the heads of `start` with a vocabulary of frequent tokens, and `initial_weights`.

    All the teacher's top tokens are counted, since they show more of its vocabulary than its text.
    """
    seen, tokens = list(references), 0
    states: list[list[np.ndarray]] = []
    for batch in batches:
        seen.append(_unpadded(batch.top_ids, batch.output.length).ravel().tolist())
        text = decoder_text(target, batch.prompt, batch.output)[0]
        sampled = [(hidden, text.length) for hidden in batch.hidden]
        sampled += [] if batch.encoded is None else [(batch.encoded, batch.prompt.encoded_length)]
        states.append([_unpadded(*pair)[:CALIBRATION_TOKENS] for pair in sampled])
        if (tokens := tokens + int(batch.output.length.sum())) >= CALIBRATION_TOKENS:
            break

    config, read = start.open_weights()
    vocabulary = draft_vocabulary(target.config, len(config.vocabulary), seen).tolist()
    config = dataclasses.replace(config, vocabulary=tuple(vocabulary))
    samples = [np.concatenate(parts).astype(np.float32) for parts in zip(*states, strict=True)]
    encoded = samples.pop() if len(samples) > len(config.hidden_layers) else None
    heads = config.build(jnp.float32)
    chosen, declared = heads.initial_weights(samples, encoded), declared_weights(heads)
    norm = declared.get(path := "final_norm.weight")
    if path not in chosen and norm is not None and norm.get_value().shape == (config.target.width,):
        chosen[path] = _head_scale(target)
    for path, value in chosen.items():
        if path not in declared or declared[path].get_value().shape != value.shape:
            raise InputError(
                f"initial_weights gives {path} of shape {value.shape}, but the heads of "
                f"{config.method} have no such weight"
            )

    def read_calibrated(path: str, weight: nnx.Param, index: Index) -> np.ndarray:
        return chosen[path][index] if path in chosen else read(path, weight, index)

    return start.with_weights(config, read_calibrated)


def _head_scale(target: Transformer) -> np.ndarray:
    """Returns the factor of each dimension between a normalised state and the LM head's input."""
    signs = np.resize(
        np.float32([1, -1]), (1, 1, target.config.width)
    )  # Its mean is 0, its size 1.
    up, down = jax.jit(lambda model: [model.head_input(x) for x in (signs, -signs)])(target)
    return ((np.asarray(up) - np.asarray(down)) / 2 * signs)[0, 0]


def _unpadded(array: jax.Array, length: jax.Array) -> np.ndarray:
    return np.asarray(array)[np.asarray(rows.first(length, array.shape[1]))]
