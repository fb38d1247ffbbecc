"""Turns a request into token ids that the target is known to have room for."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from specjax.audio import Audio, AudioError, Window
from specjax.checkpoints import Tokenizer
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.tokenizers import drops_first_space
from specjax.core import Model
from specjax.core.token_rules import TokenRule
from specjax.engine import speech
from specjax.engine.completion import Completion
from specjax.engine.detokenizer import IncrementalDetokenizer
from specjax.engine.grammar import Constraint, grammar_of
from specjax.engine.prompts import MAX_CHARACTERS_PER_TOKEN, chat_of, continuation_ids, token_ids
from specjax.engine.request import Prompt, Request
from specjax.engine.rules import rules_for
from specjax.engine.seeds import fresh_seed
from specjax.engine.token_details import TokenDetails, token_details
from specjax.errors import InputError
from specjax.models.speech import SpeechConfig, speech_config
from specjax.options.fields import check_whole
from specjax.settings import FOR_SPEECH, GUIDING, Settings

MAX_SAMPLES = 1_000_000


@dataclasses.dataclass(frozen=True)
class TokenizedRequest:
    """A request that has been checked against the target, with its prompt as token ids.

    Attributes:
        id: Its name in completions and messages.
        prompt: The token ids.
        settings: Its settings, with a seed, a limit and the model's defaults filled in.
        end_tokens: The ids that end its output.
        rules: What its settings bias, ban or force.
        starts_turn: Whether its output starts a chat message, and so continues no text.
        grammar: What its output must fit, in llguidance's form.
        prediction: The ids of its predicted output.
        audio: What a speech model's encoder reads. `prompt` is then the decoder's.
        unreadable: Why its audio cannot be read. Such a request ends at once, with that error.
    """

    id: str | int
    prompt: list[int]
    settings: Settings
    end_tokens: tuple[int, ...]
    rules: tuple[TokenRule, ...] = ()
    starts_turn: bool = False
    grammar: str | None = None
    prediction: tuple[int, ...] = ()
    audio: Window | None = None
    unreadable: AudioError | None = None

    @property
    def model_input(self) -> tuple:
        """All that the target reads. Requests in which it is equal can share a prefill."""
        return tuple(self.prompt), self.audio

    @property
    def seconds(self) -> float:
        """The length of its recording, or 0."""
        return self.audio.recording.seconds if self.audio else 0.0

    @property
    def is_guided(self) -> bool:
        """Whether the host has a part in each of its rounds."""
        return bool(self.grammar or self.prediction)

    @property
    def seed(self) -> int:
        return self.settings.seed or 0

    @property
    def max_new_tokens(self) -> int:
        return self.settings.max_new_tokens or 0

    def with_seed(self, seed: int) -> "TokenizedRequest":
        return dataclasses.replace(self, settings=self.settings.replace(seed=seed % 2**63))


@dataclasses.dataclass(frozen=True)
class RequestTokenizer:
    """Tokenizes requests for one target, given its end tokens and its generation config."""

    target: Model
    tokenizer: Tokenizer | None
    end_tokens: tuple[int, ...]
    generation_config: GenerationConfig

    @property
    def speech(self) -> SpeechConfig | None:
        """The target's config, if its input is audio."""
        return speech_config(self.target)

    def tokenize(
        self, request: Prompt | Request, index: int, tolerant: bool = False
    ) -> TokenizedRequest:
        """Tokenizes and checks a request, whose id is `index` unless it has one.

        If `tolerant`, audio that cannot be read gives an `unreadable` request, and no error.

        Raises:
            InputError: The target cannot decode it, as when it exceeds the context.
        """
        request = request if isinstance(request, Request) else Request(request)
        request_id = index if request.id is None else request.id
        try:
            return self._tokenize(request, request_id)
        except InputError as error:
            message = f"{request.origin or f'prompt {request_id!r}'}: {error}"
            if tolerant and isinstance(error, AudioError):
                return TokenizedRequest(
                    request_id, [], Settings(), (), unreadable=AudioError(message, error.name)
                )
            raise InputError(message) from error

    def tokenize_all(
        self, requests: Iterable[Prompt | Request], tolerant: bool = False
    ) -> Iterator[TokenizedRequest]:
        """Tokenizes each request when the iterator reaches it."""
        return map(self.tokenize, requests, itertools.count(), itertools.repeat(tolerant))

    def detokenizer(
        self, request: TokenizedRequest, stops: bool = True
    ) -> IncrementalDetokenizer | None:
        """Returns what turns the request's output into text, or None if there is no tokenizer."""
        if self.tokenizer is None:
            return None
        settings, is_new = request.settings, self.target.is_encoder_decoder or request.starts_turn
        return IncrementalDetokenizer(
            self.tokenizer,
            (settings.stop or ()) if stops else (),
            () if is_new else request.prompt,
            settings.keep_special_tokens,
        )

    def constraint(self, request: TokenizedRequest) -> Constraint | None:
        """Returns what holds the request's output to its grammar, if it has one."""
        if request.grammar is None or self.tokenizer is None:
            return None
        vocab_size = self.target.vocab_size
        return Constraint(request.grammar, self.tokenizer, vocab_size, request.end_tokens)

    def with_output(
        self, request: Request, row: TokenizedRequest, text: str | Sequence[int] | None
    ) -> tuple[TokenizedRequest, list[int]]:
        """Returns a request and the ids to score after it. Without a text, the prompt is split."""
        target, prompt = self.target, request.prompt
        if text is None and target.is_encoder_decoder:
            raise InputError("an encoder-decoder scores an output; give it after the prompt")
        if text is None:
            row, ids = dataclasses.replace(row, prompt=row.prompt[:1]), row.prompt[1:]
        else:
            text = self.as_written(text)
            continues = not (target.is_encoder_decoder or chat_of(request))
            after = prompt if continues and isinstance(prompt, str) else None
            ids = continuation_ids(text, self.tokenizer, after)
        if len(ids) > (room := self.room_after(row.prompt)):
            raise InputError(f"prompt {row.id!r}: its text has {len(ids)} tokens; {room} would fit")
        if foreign := [token for token in ids if not 0 <= token < target.vocab_size]:
            raise InputError(
                f"token id {foreign[0]} is outside the vocabulary of {target.vocab_size}"
            )
        return row, ids

    def as_written(self, text: str | Sequence[int]) -> str | Sequence[int]:
        """Returns a given output as the target would write it. Speech starts with a space."""
        return f" {text.lstrip()}" if self.speech and text and isinstance(text, str) else text

    def room_after(self, prompt: Sequence[int]) -> int:
        """Returns the most tokens that an output of this prompt can have."""
        is_encoded = self.target.is_encoder_decoder and not self.speech
        return room_for_output(self.target.context_length, is_encoded, len(prompt))

    def describe(self, request: TokenizedRequest, completion: Completion) -> list[TokenDetails]:
        """Returns a completion's `details`, without p, q and the entropy if it has none."""
        columns = (
            completion.tokens,
            completion.origins,
            completion.rejected_tokens,
            completion.logprobs,
        )
        log: dict = dict(zip(("token", "origin", "rejected", "logprob"), columns, strict=True))
        stream, has_ended = self.detokenizer(request, False), completion.finish_reason == "eos"
        return completion.details or list(token_details(log, stream, self.tokenizer, has_ended))

    def _tokenize(self, request: Request, request_id: str | int) -> TokenizedRequest:
        target, tokenizer, settings = self.target, self.tokenizer, request.settings
        defaults, chat, window = self.generation_config, None, None
        if config := self.speech:
            settings, window = (
                speech.settled(settings, config),
                speech.first_window(request, config),
            )
            settings = settings.replace(timestamps=settings.timestamps or window.recording.is_long)
            ids = speech.decoder_prompt(settings, config, tokenizer)
            defaults = GenerationConfig(
                {"max_new_tokens": target.context_length, **defaults.fields}
            )
        else:
            _check_is_text(request)
            ids = token_ids(request, chat := chat_of(request), tokenizer, target.context_length)
        context_tokens = target.context_length - (room := self.room_after(ids))
        settings = defaults.filled(settings, context_tokens, room)
        if settings.seed is None:  # Greedy decoding needs none, and its output then never varies.
            settings = settings.replace(seed=fresh_seed() if settings.temperature else 0)
        ends = self.end_tokens if settings.end_tokens is None else tuple(settings.end_tokens)
        # A tuned model's config often names only its base model's end token, and not the turn's.
        turn_end = tokenizer.end_token if chat and tokenizer else None
        if settings.end_tokens is None and turn_end is not None and turn_end not in ends:
            ends = (*ends, turn_end)
        rules = tuple(rules_for(settings, ids, context_tokens, ends))
        starts_turn = chat is not None and not chat.continues
        tokenized = TokenizedRequest(
            request_id, ids, settings, ends, rules, starts_turn, audio=window
        )
        _check_stops(settings, tokenizer)
        _check_fit(tokenized, target, room)
        if settings.structured_outputs or settings.predicted_output:
            is_text = isinstance(request.prompt, str) and not (chat or target.is_encoder_decoder)
            return self._guided(tokenized, str(request.prompt) if is_text else None)
        return tokenized

    def _guided(self, request: TokenizedRequest, text_before: str | None) -> TokenizedRequest:
        target, tokenizer, settings = self.target, self.tokenizer, request.settings
        if tokenizer is None:
            raise InputError(f"{' and '.join(GUIDING)} need a tokenizer, and the target has none")
        if text := settings.predicted_output:
            if len(text) > MAX_CHARACTERS_PER_TOKEN * target.context_length:
                raise InputError("its predicted output is far beyond the target's context")
            ids = continuation_ids(text, tokenizer, text_before)[: target.context_length]
            known = tuple(token for token in ids if token < target.vocab_size)
            request = dataclasses.replace(request, prediction=known)
        if settings.structured_outputs:
            if not request.end_tokens:
                raise InputError("structured_outputs needs an end token, to end a complete text")
            is_new = target.is_encoder_decoder or request.starts_turn
            grammar = grammar_of(
                str(settings.structured_outputs), is_new and drops_first_space(tokenizer)
            )
            request = dataclasses.replace(request, grammar=grammar)
            self.constraint(request)  # This refuses a grammar that is not valid.
        return request


def samples_of(request: TokenizedRequest, count: int) -> Iterator[TokenizedRequest]:
    """Returns copies of a request. The first has its seed; the others' are far from it."""
    count = check_whole("num_samples", count, 1, MAX_SAMPLES)
    return (request.with_seed(request.seed + index * 2**32) for index in range(count))


def room_for_output(context: int, is_encoder_decoder: bool, prompt_tokens: int) -> int:
    """Returns the most new tokens. An encoder-decoder's decoder holds only a start token."""
    return context - (1 if is_encoder_decoder else prompt_tokens)


def require_single_windows(requests: Iterable[TokenizedRequest]) -> None:
    """Refuses a long recording where only its first window would be heard."""
    for request in requests:
        if (audio := request.audio) and audio.recording.is_long and not audio.is_alone:
            raise InputError(
                f"prompt {request.id!r}: {audio.recording.audio.name} lasts {request.seconds:.0f} "
                "s, and this takes one window of audio; cut it into shorter clips"
            )


def _check_is_text(request: Request) -> None:
    if isinstance(request.prompt, Audio | Window):
        raise InputError(
            "a path or an array of floats is audio, and the target is no speech model; give text, "
            "token ids or messages"
        )
    if given := [name for name in FOR_SPEECH if vars(request.settings)[name]]:
        raise InputError(f"{given[0]} is for a speech model, and the target is none")


def _check_stops(settings: Settings, tokenizer: Tokenizer | None) -> None:
    if settings.stop and tokenizer is None:
        raise InputError("stop strings need a tokenizer, and the target has none")
    is_hidden = settings.stop and not settings.keep_special_tokens
    for special in tokenizer.special_tokens() if tokenizer and is_hidden else ():
        if any(special in stop and special != stop for stop in settings.stop or ()):
            raise InputError(
                f"{special} has no text in an output, so it must be a whole stop string"
            )


def _check_fit(request: TokenizedRequest, target: Model, room: int) -> None:
    prompt, settings, context = request.prompt, request.settings, target.context_length
    if not prompt:
        raise InputError("it is empty; the model needs at least one token to continue from")
    ruled = (token for rule in request.rules for token in rule.ngram)
    for token in (*prompt, *(settings.end_tokens or ()), *dict(settings.logit_bias), *ruled):
        if not 0 <= token < target.vocab_size:
            raise InputError(f"token id {token} is outside the vocabulary of {target.vocab_size}")
    if len(prompt) > context:
        raise InputError(
            f"its {len(prompt)} tokens exceed the target's context of {context}; shorten it"
        )
    if request.max_new_tokens > room:
        raise InputError(
            f"its {len(prompt)} tokens and {request.max_new_tokens} new ones exceed the target's "
            f"context of {context}; lower max_new_tokens to {room}"
        )
