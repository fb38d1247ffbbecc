"""Finds which inputs of each matrix are large on a little text, so that int4 rounds those best.

A few of a model's activations are hundreds of times the rest, and the error of the weights that
they meet does most of the harm.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoints.tokenizers import Tokenizer
from specjax.core import Tokens
from specjax.models import Transformer
from specjax.models.layers import declared_weights
from specjax.models.projection import Projection, watching
from specjax.models.speech import AudioPrompt, speech_config

TOKENS = 64  # In the prompt, and again after it.
FLOOR, CEILING = 0.3, 1e4  # In medians. Other text uses inputs that this leaves idle.
TEXT = """The harbour froze in January 1963, and for six weeks nobody could sail. "Why wait?" \
asked Maria, who had 12 crates to deliver. She walked across the ice, which was about 0.4 m thick, \
and sold them all by noon. Am nächsten Morgen taute es.

def median(values: list[float]) -> float:
    ordered, half = sorted(values), len(values) // 2
    return (ordered[half] + ordered[~half]) / 2

Water expands as it freezes, because its molecules lock into an open lattice. So ice floats, and \
lakes freeze from the top: {"density": 917, "unit": "kg/m3"}.
"""


def calibration_text(tokenizer: Tokenizer | None) -> list[int]:
    """Returns the ids of `TEXT`; or, with no tokenizer, ids that are spread over the vocabulary."""
    return tokenizer.encode(TEXT) if tokenizer else [97 * at for at in range(2 * TOKENS)]


def importances(model: Transformer, text: list[int]) -> dict[str, np.ndarray]:
    """Returns how much each input [..., in] counts, by the path of the weight that reads it.

    Args:
        model: A first rounding of the model, with no joined matrices. It is spent.
        text: Its `calibration_text`.
    """
    count = min(TOKENS, model.context_length // 2)
    ids = np.resize(text, 2 * count) % model.vocab_size
    batch = model.partitioning.row_groups
    prompt, output = (Tokens.of([one.tolist()] * batch) for one in np.split(ids, 2))
    if speech := speech_config(model):  # Noise shows which of the encoder's inputs are large too.
        noise = np.random.default_rng(0).standard_normal
        features = 0.4 * noise((batch, speech.frames, speech.mel_bins), np.float32)
        encoded = noise((batch, speech.frames // 2, speech.width), np.float32)  # If it has none.
        prompt = AudioPrompt(prompt.ids, prompt.length, *map(jnp.asarray, (features, encoded)))
    prompt, output = model.partitioning.place((prompt, output), "batch")
    weights, squares = declared_weights(model), collections.defaultdict(list)
    for path, weight in weights.items():
        weight.set_metadata(path=path)

    def record(steps: Projection, x: jax.Array) -> None:
        total = jnp.square(x if steps.norm is None else steps.norm(x)).sum((0, 1))
        for linear in steps.linears:
            squares[linear.weight.path].append(np.asarray(model.partitioning.constrain(total)))

    with jax.disable_jit(), watching(record):
        model.extend(model.prefill(prompt, count + 1).cache, output)

    def importance(path: str) -> np.ndarray:
        layers = weights[path].get_value().scale.shape[:-1]  # Stacked ones take turns.
        total = np.reshape(squares[path], (-1, *layers, len(squares[path][0]))).sum(0)
        relative = total / np.maximum(np.median(total, -1, keepdims=True), 1e-30)
        return np.fmin(relative + FLOOR, CEILING).astype(np.float32)

    return {path: importance(path) for path in squares}
