"""Turns a request for a speech model into a window of audio and the decoder's prompt."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator

from specjax.audio import Audio, AudioError, Recording, Window
from specjax.audio.source import located
from specjax.checkpoints import Tokenizer
from specjax.engine.prompts import FOR_CHATS, MAX_CHARACTERS_PER_TOKEN, continuation_ids
from specjax.engine.request import Request
from specjax.errors import InputError
from specjax.models import SpeechConfig
from specjax.options.languages import TASKS, language_code
from specjax.settings import GUIDING, Settings

logger = logging.getLogger(__name__)

_FOR_TEXT = ("chat", "stop", "encoder_no_repeat_ngram_size", *FOR_CHATS, *GUIDING)


def first_window(request: Request, config: SpeechConfig) -> Window:
    """Checks a request's audio, and returns its first window. Text is the path of a file."""
    if isinstance(prompt := request.prompt, Window):
        return prompt
    if not isinstance(prompt, str | Audio):
        raise InputError(
            "a speech model's prompt is a file's path, or an Audio(samples, sample_rate); not "
            "token ids or messages"
        )
    if isinstance(prompt, str):
        prompt = Audio(located(prompt, request.folder))
    return Window(Recording.of(prompt, config.mel_bins, config.frames))


def settled(settings: Settings, config: SpeechConfig) -> Settings:
    """Checks the settings, and fills in the model's own language and task."""
    if unused := [name for name in _FOR_TEXT if vars(settings)[name]]:
        raise InputError(f"{unused[0]} is not for a speech model")
    language, task = settings.language or config.language, settings.task or config.task
    if language == "auto":
        language = None
    elif language is not None:
        language = language_code(language, config.languages or ["en"])
    if not config.languages and task != TASKS[0]:
        raise InputError(f"an English-only model cannot {task}")
    return settings.replace(language=language, task=task)


def decoder_prompt(
    settings: Settings, config: SpeechConfig, tokenizer: Tokenizer | None
) -> list[int]:
    """Returns any earlier text, the start, the language, the task, and perhaps "no timestamps"."""
    ids = [config.start_token]
    if config.languages:  # As `AudioPrompt` says, the start token asks for the language.
        by_code = dict(zip(config.languages, config.language_tokens, strict=True))
        ids.append(by_code.get(settings.language or "", config.start_token))
        ids.append(config.task_tokens[TASKS.index(settings.task or config.task)])
    ids += [] if settings.timestamps else [config.no_timestamps_token]
    if text := (settings.initial_prompt or "").strip():
        most = config.context_length // 2 - 1
        earlier = continuation_ids(f" {text[-most * MAX_CHARACTERS_PER_TOKEN :]}", tokenizer, None)
        words = [token for token in earlier if token < config.end_token]
        return [config.previous_token, *words[-most:], *ids]
    return ids


def in_windows(requests: Iterable[Request], config: SpeechConfig | None) -> Iterator[list[Request]]:
    """Cuts each recording into requests of one window, which measurements and training need.

    A recording that cannot be read gives a warning, and no request. Text is left as it is.
    """
    for request in requests:
        if config is None or isinstance(request.prompt, Window):
            yield [request]
            continue
        try:
            windows = first_window(request, config).recording.windows()
        except AudioError as error:
            logger.warning("%s, so it is left out", error)
            yield []
        else:
            yield [dataclasses.replace(request, prompt=window) for window in windows]
