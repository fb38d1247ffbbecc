"""Small runs on the contract's target, which has four tokens and is quick to learn from."""

import jax
import numpy as np

import specjax
from specjax.testing import VOCAB_SIZE, tiny_checkpoint

SETTINGS = specjax.Settings(max_new_tokens=12, temperature=1.0, end_tokens=())
PROMPTS = [
    np.random.default_rng(index).integers(VOCAB_SIZE, size=4 + index % 8).tolist()
    for index in range(80)
]


def train(folder, family="llama", prompts=PROMPTS, **fields):
    defaults = {"settings": SETTINGS, "dtype": "float32", "steps": 40, "evaluations": 1}
    if fields.get("method", "distill") in ("distill", "finetune"):
        defaults |= {"learning_rate": 0.03}
    return specjax.train(tiny_checkpoint(family), prompts, folder, **defaults | fields)


def weights_in(folder):
    return np.concatenate(
        [np.ravel(leaf) for leaf in jax.tree.leaves(specjax.load_model(folder, "float32"))]
    )
