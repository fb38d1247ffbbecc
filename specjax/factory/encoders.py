"""Finds out whether a speech draft can read its target's encoding of the audio."""

import jax.numpy as jnp
import numpy as np

from specjax.checkpoints import Checkpoint
from specjax.errors import InputError
from specjax.models import SpeechConfig
from specjax.models.config import weight_shapes
from specjax.models.layers import declared_weights

COMPARED_ROWS = 16  # Of each weight. Training would have changed them all.


def require_same_audio(target: Checkpoint, draft: Checkpoint) -> None:
    """Raises an `InputError` if the draft is a speech model that cannot hear the target's input."""
    ours, theirs = target.config, draft.config
    if not isinstance(theirs, SpeechConfig):
        return
    if not isinstance(ours, SpeechConfig):
        raise InputError(f"{draft.name} is a speech model, and cannot draft for a model of text")
    for name in ("mel_bins", "frames", "no_timestamps_token"):
        if vars(ours)[name] != vars(theirs)[name]:
            raise InputError(
                f"{draft.name} cannot draft for {target.name}: its {name} is "
                f"{vars(theirs)[name]}, and not {vars(ours)[name]}; use a draft that was made for "
                "the same generation of models"
            )


def sharing_encoder(target: Checkpoint, draft: Checkpoint) -> Checkpoint:
    """Returns the draft without its encoder if that is the target's, and otherwise as it is."""
    ours, theirs = target.config, draft.config
    if not (isinstance(ours, SpeechConfig) and isinstance(theirs, SpeechConfig)):
        return draft
    if (weights := _encoder_shapes(theirs)) != _encoder_shapes(ours) or ours.heads != theirs.heads:
        return draft
    (_, read_ours), (config, read) = target.open_weights(), draft.open_weights()
    declared = declared_weights(theirs.build(jnp.float32))
    for path, (rows, *rest) in weights.items():
        part = (slice(0, min(rows, COMPARED_ROWS)), *(slice(0, size) for size in rest))
        a, b = (one(path, declared[path], part).astype(np.float32) for one in (read, read_ours))
        if not np.allclose(a, b, rtol=2**-7, atol=1e-6):  # Either may be stored in 16 bits.
            return draft
    return draft.with_weights(config.without_encoder(), read)


def _encoder_shapes(config: SpeechConfig) -> dict[str, tuple[int, ...]]:
    decoder = weight_shapes(config.without_encoder())
    return {path: shape for path, shape in weight_shapes(config).items() if path not in decoder}
