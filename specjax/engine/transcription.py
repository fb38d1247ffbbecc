"""A request for a speech model, which is decoded one window after another."""

import dataclasses
import logging
from typing import Any, Self

from specjax.audio import AudioError, Segment, Window, segments
from specjax.engine.completion import Completion
from specjax.engine.report import Report
from specjax.engine.request_state import RequestOutput, RequestState
from specjax.engine.seeds import seed_at
from specjax.engine.tokenizing import RequestTokenizer, TokenizedRequest
from specjax.models import SpeechConfig

logger = logging.getLogger(__name__)

_CUT_SHORT = "%s: max_new_tokens cut short the text from %.0f to %.0f s, so words may be missing"
_BY_TOKEN = ("tokens", "logprobs", "origins", "rejected_tokens", "top_logprobs", "details")


@dataclasses.dataclass
class _Transcript:
    """What the windows that have ended add up to."""

    request: TokenizedRequest  # That of the first window.
    parts: list[Completion] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class WindowState(RequestState):
    """One window of a recording. Its `completion` is the window's own, and its outputs the whole's.

    Text is reported when a window ends, since until then its last segment may yet be dropped.

    Attributes:
        prompt: The decoder's prompt, with the language once that has been detected.
    """

    _transcript: _Transcript | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reports_windows, self.stream, self.detokenizer = self.stream, False, None
        self._transcript = self._transcript or _Transcript(self.request)
        self.prompt, self._seconds = list(self.request.prompt), 0.0
        self._next: Window | None = None
        if self.request.unreadable:
            self._fail(str(self.request.unreadable))

    def _fail(self, error: str) -> None:
        self.completion = dataclasses.replace(self._completed("error"), error=error, segments=[])

    def check_input(self) -> None:
        try:
            if self.request.audio:
                self.request.audio.features()
        except AudioError as error:
            self._fail(str(error))

    @property
    def _config(self) -> SpeechConfig:
        assert self.tokenizer.speech is not None
        return self.tokenizer.speech

    def read(self, report: Report, slot: int) -> None:
        if self._config.languages:
            self.prompt[-report.prompt_end.shape[1] :] = report.prompt_end[slot].tolist()
        super().read(report, slot)
        if self.completion is not None:
            self.completion = self._segmented(self.completion)

    def _segmented(self, whole: Completion) -> Completion:
        """Returns the window's completion as far as its segments go, and finds the next window."""
        window, config, tokenizer = self.request.audio, self._config, self.tokenizer.tokenizer
        assert window is not None
        tokens = whole.tokens[: len(whole.tokens) - (whole.finish_reason == "eos")]
        reason, is_cut = whole.finish_reason, whole.finish_reason == "length"
        spans, frames = segments.split(tokens, config.first_timestamp, window.frames, is_cut)
        kept = len(whole.tokens)
        if window.is_alone or whole.finish_reason == "error":
            rest = segments.Span(slice(spans[-1].tokens.stop, None), spans[-1].end, window.frames)
            spans, frames = [*spans, rest], window.frames
        elif window.start + frames < window.recording.frames:
            self._next, kept = (
                Window(window.recording, window.start + frames),
                spans[-1].tokens.stop,
            )
        if is_cut and window.recording.is_long and not window.is_alone:
            if frames < window.frames:  # The next window makes up for it.
                reason = "eos"
            else:
                times = window.seconds_at(0), window.seconds_at(frames)
                logger.warning(_CUT_SHORT, window.recording.audio.name, *times)
        self._seconds = window.seconds_at(frames if self._next else window.recording.window)
        self._seconds -= window.seconds_at(0)

        def text_of(span: segments.Span) -> str:
            words = [token for token in tokens[span.tokens] if token < config.end_token]
            return tokenizer.decode(words) if tokenizer else ""

        texts, languages = (
            list(map(text_of, spans)),
            dict(zip(config.language_tokens, config.languages, strict=True)),
        )
        by_token: dict[str, Any] = {name: vars(whole)[name] for name in _BY_TOKEN}
        return dataclasses.replace(
            whole,
            **{name: values and values[:kept] for name, values in by_token.items()},
            text="".join(texts),
            finish_reason=reason,
            segments=[
                Segment(window.seconds_at(span.start), window.seconds_at(span.end), text.strip())
                for span, text in zip(spans, texts, strict=True)
                if text.strip()
            ],
            language=next((languages[one] for one in self.prompt if one in languages), "en"),
            duration=window.recording.seconds,
        )

    def output(self) -> RequestOutput | None:
        if (part := self.completion) is None or (transcript := self._transcript) is None:
            return None
        if not any(earlier.text for earlier in transcript.parts):
            self.completion = part = dataclasses.replace(part, text=part.text.lstrip())
        transcript.parts.append(part)
        whole = None if self._next else _joined(transcript.parts)
        if (new := part if self._reports_windows else whole) is None:
            return None
        likeliest = [{one.token: one.logprob for one in top} for top in new.top_logprobs or ()]
        return RequestOutput(
            self.id,
            transcript.request,
            new.text,
            new.tokens,
            whole,
            logprobs=new.logprobs,
            top_logprobs=None if new.top_logprobs is None else likeliest,
            seconds=self._seconds if self._reports_windows else transcript.request.seconds,
        )

    def following(self) -> Self | None:
        if self._next is None or self._transcript is None:
            return None
        first = self._transcript.request
        request = dataclasses.replace(first, prompt=self.prompt, audio=self._next)
        seeded = request.with_seed(seed_at(first.seed, self._next.start) or 0)
        shared = (self.tokenizer, self.id, self._reports_windows, self.group)
        return type(self)(seeded, *shared, _transcript=self._transcript)


def state_of(request: TokenizedRequest, tokenizer: RequestTokenizer, *fields: Any) -> RequestState:
    """Starts the host's record of a request. The arguments are those of `RequestState`."""
    return (WindowState if tokenizer.speech else RequestState)(request, tokenizer, *fields)


def _joined(parts: list[Completion]) -> Completion:
    """The rounds are all that were run, even those whose tokens a later window has replaced."""
    lists: dict[str, Any] = {
        name: [entry for part in parts for entry in vars(part)[name]]
        for name in (*_BY_TOKEN, "by_round", "segments")
        if vars(parts[0])[name] is not None
    }
    reasons = {part.finish_reason for part in parts}
    return dataclasses.replace(
        parts[0],
        **lists,
        text="".join(part.text for part in parts),
        error=parts[-1].error,
        finish_reason="error" if "error" in reasons else "length" if "length" in reasons else "eos",
    )
