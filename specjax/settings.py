"""The settings of one request. Importing this does not import JAX.

A field of `Settings` is at once a keyword of `generate`, a flag of the commands, a column of an
input file and a field of a study's config. Its `Kind` checks it, and says how its flag is parsed.
"""

# ruff: noqa: RUF009 (`option` returns a dataclass field, not a shared default.)

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from specjax.options import setting_kinds as kinds
from specjax.options.fields import (
    SWITCH,
    Kind,
    Options,
    number,
    one_of,
    option,
    optional,
    refuse_unknown,
    whole,
)
from specjax.options.languages import TASKS

Ids = Sequence[int]
MAX_BIASED_TOKENS = 300
MAX_TOP_LOGPROBS = 20
# With these the host takes part in every round, so measurements and training do not take them.
GUIDING = ("structured_outputs", "predicted_output")
FOR_SPEECH = ("language", "task", "timestamps", "initial_prompt")


def _is_logit_bias(bias: object) -> bool:
    pairs = kinds.pairs_of(bias)
    is_valid = all(whole(0).accepts(t) and number(-1e6, 1e6).accepts(value) for t, value in pairs)
    return is_valid and len(pairs) == len(dict(pairs)) <= MAX_BIASED_TOKENS


_LOGIT_BIAS = Kind(
    f'a mapping from up to {MAX_BIASED_TOKENS} token ids to numbers within ±1e6, as {{"42": -5}}',
    _is_logit_bias,
    json.loads,
    "JSON",
    store=lambda bias: tuple(sorted((int(t), float(value)) for t, value in kinds.pairs_of(bias))),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """How one request is decoded, like vLLM's `SamplingParams`.

    Each field is described by its help text below. `specjax.core.Sampling` holds the sampling
    fields for a whole batch. Beyond their ranges, float32 would overflow or would round different
    logits to the same value.

    A field that is None is unset. The model's generation config then decides, if it has that field.

    Raises:
        InputError: A value is of the wrong type, or out of its range.
    """

    temperature: float = option(0.0, number(0, 1e3), "Divides the logits; 0 is greedy decoding.")
    top_k: int = option(0, whole(0), "Sample from the k likeliest tokens; 0 keeps all.")
    top_p: float = option(
        1.0, number(1e-30, 1), "Sample from the likeliest tokens that add up to this probability."
    )
    min_p: float = option(
        0.0, number(0, 1), "Drop tokens whose probability is below this fraction of the highest."
    )
    repetition_penalty: float | None = option(
        None,
        optional(number(1e-6, 1e6)),
        "Above 1, lowers the logits of tokens in the prompt or the output.",
    )
    presence_penalty: float = option(
        0.0, number(-1e6, 1e6), "Subtracted from the logit of each token that is in the output."
    )
    frequency_penalty: float = option(
        0.0, number(-1e6, 1e6), "Subtracted from a token's logit for each time it is in the output."
    )
    # It is kept as sorted (id, bias) pairs.
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = option(
        (),
        _LOGIT_BIAS,
        "Numbers to add to the logits of some token ids; -100 all but bans one.",
    )
    seed: int | None = option(
        None,
        optional(whole(0, 2**63 - 1)),
        "The random seed, which is mixed with each prompt's place. Without one, samples vary.",
    )
    max_new_tokens: int | None = option(
        None,
        optional(whole(0)),
        "The most tokens to generate; by default the model's own, or 128; for speech, all.",
    )
    stop: str | Sequence[str] | None = option(
        None, optional(kinds.STOP), "End the output at this string."
    )
    # None stands for the model's own end tokens. With an empty list, decoding runs to the limit.
    end_tokens: Sequence[int] | None = option(
        None,
        kinds.END_TOKENS,
        "End the output at this token, in place of the model's EOS.",
        "--end-token",
    )
    chat: bool = option(
        False, SWITCH, "Put a text prompt into the model's chat template, as the user's turn."
    )
    system: str | None = option(None, kinds.TEXT, "A system prompt. It implies chat.")
    # These two are kept as JSON text.
    tools: str | Sequence[Mapping[str, Any]] | None = option(
        None, kinds.TOOLS, "The schemas of the functions that the model may call."
    )
    chat_template_kwargs: str | Mapping[str, Any] | None = option(
        None, kinds.VARIABLES, "Other variables for the chat template."
    )
    continue_final_message: bool = option(
        False, SWITCH, "Go on with the assistant's last message, and do not start a new one."
    )
    # It is kept as JSON text.
    structured_outputs: str | Mapping[str, Any] | None = option(
        None,
        kinds.STRUCTURE,
        "Allow only text that fits a JSON schema (json), a regex, a choice of texts or a grammar.",
    )
    predicted_output: str | None = option(
        None, kinds.TEXT, "A text that the output is likely to resemble, as a source of drafts."
    )
    keep_special_tokens: bool = option(
        False, SWITCH, "Show special tokens in the text, apart from the end token."
    )
    top_logprobs: int = option(
        0, whole(0, MAX_TOP_LOGPROBS), "Report so many of the likeliest tokens at each position."
    )
    token_details: bool = option(
        False, SWITCH, "Report each token's depth and entropy, and p and q of what was drafted."
    )
    language: str | None = option(
        None, kinds.TEXT, "The language that a speech model hears, such as de. It is else detected."
    )
    task: str | None = option(
        None, optional(one_of(*TASKS)), "Whether speech is transcribed, or translated into English."
    )
    timestamps: bool = option(
        False, SWITCH, "Time the segments of a short recording. A long one's always are."
    )
    initial_prompt: str | None = option(
        None, kinds.TEXT, "Text that a speech model takes to come before, such as names to spell."
    )
    # The rest have the names and meanings that they have in transformers.
    min_new_tokens: int | None = option(
        None, optional(whole(0)), "Ban the end tokens until the output has so many tokens."
    )
    no_repeat_ngram_size: int | None = option(
        None, kinds.NGRAM_SIZE, "Let no n-gram of this size come twice."
    )
    encoder_no_repeat_ngram_size: int | None = option(
        None, kinds.NGRAM_SIZE, "Ban the prompt's n-grams of this size."
    )
    bad_words_ids: Sequence[Ids] | None = option(None, kinds.NGRAMS, "Ban these token sequences.")
    sequence_bias: Sequence[tuple[Ids, float]] | None = option(
        None, kinds.BIASED_NGRAMS, "Add to the logit of each token that completes one of these."
    )
    suppress_tokens: Ids | None = option(None, kinds.TOKENS, "Ban these tokens.")
    begin_suppress_tokens: Ids | None = option(None, kinds.TOKENS, "Ban these as the first token.")
    forced_bos_token_id: Ids | None = option(
        None, kinds.TOKENS, "Start an encoder-decoder's output with this token."
    )
    forced_eos_token_id: Ids | None = option(
        None, kinds.TOKENS, "End an output that reaches its limit with this token."
    )

    def __new__(cls, *_: object, **settings: object) -> Self:
        refuse_unknown("setting", settings, cls.__dataclass_fields__)
        return super().__new__(cls)

    def replace(self, **changes: Any) -> "Settings":
        """Returns a copy with some settings changed. An unknown name is an `InputError`."""
        return dataclasses.replace(self, **changes)


Settings.__new__.__wrapped__ = Settings.__init__  # type: ignore[attr-defined]  # For its signature.
