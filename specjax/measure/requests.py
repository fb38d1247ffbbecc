"""The requests that a measurement runs on."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

from specjax.audio import Audio
from specjax.engine import Engine, Request, Settings
from specjax.engine.request import Prompt, as_requests, seeded
from specjax.engine.speech import in_windows
from specjax.errors import InputError
from specjax.factory.samples import sample_prompts

logger = logging.getLogger(__name__)

_SINGLE = (str, Request, Audio, os.PathLike)


def requests_or_samples(
    engine: Engine,
    prompts: Sequence[Prompt | Request] | None,
    settings: Settings,
    warn_if_no_draft: bool = True,
) -> list[Request]:
    """Builds the requests for a measurement.

    Args:
        engine: The engine that will be measured.
        prompts: The user's prompts or requests. If there are none, the built-in samples are used.
        settings: The settings for prompts that have none of their own.
        warn_if_no_draft: Whether to warn if the engine has no drafter.

    Returns:
        One request for each prompt, or for each window of a recording. Each has a seed, so that
        the measurement can be repeated.

    Raises:
        InputError: If the samples need a tokenizer that the engine lacks, or no request asks for
            any token.
    """
    if not isinstance(engine, Engine):
        raise InputError(f"an Engine is needed, such as load returns; not {engine!r}")
    if engine.drafter is None and warn_if_no_draft:
        logger.warning("There is no draft, so plain decoding is compared with itself")
    given: Any = [] if prompts is None else [prompts] if isinstance(prompts, _SINGLE) else prompts
    speech = engine.request_tokenizer.speech
    requests = list(itertools.chain(*in_windows(as_requests(given, settings), speech)))
    if speech and not requests:
        raise InputError("give audio that can be read; a speech model has no built-in prompts")
    if not requests and engine.tokenizer is None:
        raise InputError("the built-in prompts need a tokenizer; name one, or give token ids")
    samples = sample_prompts(engine.target.is_encoder_decoder, settings.chat)
    requests = seeded(requests or as_requests(samples, settings), settings.seed or 0)
    if all(request.settings.max_new_tokens == 0 for request in requests):
        raise InputError("there is nothing to measure when max_new_tokens is 0")
    return requests
