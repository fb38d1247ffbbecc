"""The options of `train`. Each is also a flag, and a field of an experiment's training."""

import dataclasses
import math
from collections.abc import Sequence

from specjax import defaults
from specjax.options.fields import (
    SWITCH,
    Kind,
    Options,
    is_list_of,
    is_number,
    is_whole,
    one_of,
    option,
    whole,
)
from specjax.options.loading import LOAD

_TEXT = Kind("a name", lambda value: isinstance(value, str))
_AMOUNT = Kind("a number, 0 or more", lambda x: is_number(x) and 0 <= x < math.inf, float, "X")
_FRACTION = Kind("at least 0 and below 1", lambda x: is_number(x) and 0 <= x < 1, float, "X")
_COUNT = whole(1, 10**7)
_LAYERS = Kind(
    "a list of layer numbers, such as 0,5,11",
    lambda layers: is_list_of(is_whole, layers),
    lambda text: tuple(map(int, text.split(","))) if text else (),
    "I,J,...",
    store=lambda layers: tuple(map(int, layers)),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """What to train, and how. A field that is 0 or empty takes the method's default."""

    method: str = option(
        "distill",
        _TEXT,
        "distill, finetune, medusa, eagle, eagle3, dflash, or heads as package.module:NAME.",
    )
    loss: str = option(
        "fkl", one_of("fkl", "rkl", "jsd", "tvd"), "The divergence from the target's distribution."
    )
    data: str = option("", _TEXT, "Whose text to train on: target, draft, reference or mix.")
    steps: int = option(0, whole(0, 10**9), "Steps to take; 0 makes three passes over the prompts.")
    minutes: float = option(0.0, _AMOUNT, "Train for this long, in place of a number of steps.")
    batch_size: int = option(
        defaults.TRAINING_BATCH_SIZE,
        LOAD.fields["batch_size"].metadata["kind"],
        "Prompts in a batch.",
    )
    accumulate: int = option(1, _COUNT, "Batches whose gradients are summed for one step.")
    learning_rate: float = option(
        0.0, _AMOUNT, "The peak rate, relative to each weight's size; 0 is the method's default."
    )
    warm_up: float = option(0.05, _FRACTION, "The fraction of the run over which the rate rises.")
    clip: float = option(1.0, _AMOUNT, "Clip the gradient to this norm; 0 turns clipping off.")
    top_logits: int = option(
        defaults.TOP_LOGITS, _COUNT, "How many of the target's likeliest tokens the loss compares."
    )
    layers: Sequence[int] = option((), _LAYERS, "Keep only these layers of the starting model.")
    encoder_layers: Sequence[int] = option((), _LAYERS, "Keep only these layers of its encoder.")
    from_scratch: bool = option(False, SWITCH, "Keep its shape, but start from random weights.")
    k: int = option(0, whole(0, 16), "How many tokens ahead heads are trained to draft.")
    draft_vocab: int = option(0, whole(0, 10**7), "How many frequent tokens heads can propose.")
    hidden_layers: Sequence[int] = option(
        (), _LAYERS, "The target's layers whose inputs heads read."
    )
    held_out: int = option(
        defaults.HELD_OUT, _COUNT, "Prompts to hold out for evaluation, up to a fifth of all."
    )
    evaluations: int = option(10, _COUNT, "How many times to evaluate and save a checkpoint.")
    save_minutes: float = option(5.0, _AMOUNT, "Also save a checkpoint at least this often.")
