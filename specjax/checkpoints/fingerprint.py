"""Tells checkpoints apart without loading them, whatever they are called."""

import hashlib

import jax.numpy as jnp
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.layers import declared_weights

CORNER = 16


def fingerprint(checkpoint: Checkpoint) -> str:
    """Of a corner of each weight but those of the earlier layers. Any usual training moves one."""
    config, read = checkpoint.open_weights()
    last_layer = f"blocks.{getattr(config, 'layers', 1) - 1}."
    digest = hashlib.sha256()
    for path, weight in declared_weights(config.build(jnp.float32)).items():
        shape = weight.get_value().shape
        digest.update(f"{path}{shape}".encode())
        if path.startswith(last_layer) or not path.startswith(("blocks.", "encoder.")):
            corner = tuple(slice(0, min(size, CORNER)) for size in shape)
            digest.update(np.asarray(read(path, weight, corner), np.float32).tobytes())
    return digest.hexdigest()[:16]
