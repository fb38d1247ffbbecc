"""Which of the target's sublayers `--draft skip[:LAYERS]` leaves out."""

import logging

import jax

from specjax import drafters
from specjax.checkpoints import Tokenizer
from specjax.core import Model, Tokens, theory
from specjax.drafters.skip import Skipped, describe_skipped, skippable
from specjax.errors import InputError
from specjax.factory.samples import sample_prompts
from specjax.models.speech import speech_config

logger = logging.getLogger(__name__)

SEARCH_PROMPTS = 2


def skipped_sublayers(spec: str, model: Model, tokenizer: Tokenizer | None, k: int) -> Skipped:
    """Returns the sublayers that `spec` names. For a bare `skip`, it searches for the best."""
    target = skippable(model)
    if spec != "skip":
        named = drafters.parse_skipped(spec.removeprefix("skip:"), target.config.layers)
        if not (target.is_encoder_decoder or any(own or mlp for own, _, mlp in named)):
            raise InputError(f"{spec} skips nothing, since the target has no cross-attention")
        return named
    if tokenizer is None or isinstance(jax.tree.leaves(target)[0], jax.ShapeDtypeStruct):
        needed = "a tokenizer" if tokenizer is None else "weights, and a plan has none"
        raise InputError(
            f"the search for layers to skip needs {needed}; name the layers instead, as in skip:6-"
        )
    if speech_config(target):
        raise InputError("the search for layers to skip has no audio; name them, as in skip:6-")
    logger.info("Searching for the sublayers to skip")
    texts = sample_prompts(target.is_encoder_decoder)[:SEARCH_PROMPTS]
    prompts = Tokens.of([tokenizer.encode(text) for text in texts])
    found = drafters.search_skipped(target, prompts, k)
    speedup = float(theory.speedup(found.alpha, k, found.c))
    logger.log(
        logging.INFO if speedup > 1 else logging.WARNING,
        "Using skip:%s (name it to save the search); estimated speed-up %.2fx%s",
        describe_skipped(found.skipped),
        speedup,
        "" if speedup > 1 else ", so plain decoding is likely to be faster",
    )
    return found.skipped
