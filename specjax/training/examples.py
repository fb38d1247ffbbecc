"""A run's prompts and references, checked and tokenized."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from specjax.engine import Engine, Request
from specjax.engine.prompts import before_indent
from specjax.engine.request import iterable_of, seeded, valid_text
from specjax.engine.speech import in_windows
from specjax.engine.tokenizing import TokenizedRequest
from specjax.errors import InputError
from specjax.options.fields import is_list_of, is_whole
from specjax.settings import Settings

logger = logging.getLogger(__name__)

Reference = str | Sequence[int] | None


def paired(
    engine: Engine, requests: Sequence[Request], references: Sequence[Reference] | None
) -> tuple[list[Request], list[Reference]]:
    """Gives each request a reference. A long recording becomes several requests, with none."""
    given = (
        [None] * len(requests) if references is None else [*iterable_of(references, "references")]
    )
    if len(given) != len(requests):
        raise InputError(f"there are {len(requests)} prompts but {len(given)} references")
    windows, kept = list[Request](), list[Reference]()
    for own, reference in zip(
        in_windows(requests, engine.request_tokenizer.speech), given, strict=True
    ):
        windows += own
        kept += [reference if len(own) == 1 else None] * len(own)
    return windows, kept


def require_languages(engine: Engine, rows: Sequence[TokenizedRequest]) -> None:
    """Refuses speech whose language is not given, as only the target's decoding detects it."""
    speech = engine.request_tokenizer.speech
    for row in rows if speech and speech.languages else ():
        if row.settings.language is None:
            raise InputError(f"prompt {row.id!r}: learning from this text needs its language")


def encode_prompts(
    engine: Engine, requests: Sequence[Request], settings: Settings
) -> list[TokenizedRequest]:
    """Tokenizes the prompts. Each without a seed gets one from the run's, so the run can resume."""
    seed = settings.seed or 0
    rows = engine.encode(seeded(requests, seed))
    if empty := [row.id for row in rows if not row.max_new_tokens]:
        raise InputError(f"prompt {empty[0]!r}: there is nothing to learn when max_new_tokens is 0")
    if odd := [row for row in rows if row.settings.temperature != settings.temperature]:
        logger.warning(
            "%d prompts, such as %r, have their own temperature. It shapes their text, but the "
            "loss and alpha are for %g",
            *(len(odd), odd[0].id, settings.temperature),
        )
    # A greedy row's seed only names its files in the cache, where format 1 had it as this.
    return [
        row if row.settings.temperature else row.with_seed(seed + place)
        for place, row in enumerate(rows)
    ]


def encode_references(
    engine: Engine,
    requests: Sequence[Request],
    rows: Sequence[TokenizedRequest],
    references: Sequence[Reference],
    needed: bool,
) -> list[list[int]]:
    """Tokenizes whole references as the target would write them, with an end token.

    A missing or bad reference is an error only if they are `needed`, and is otherwise left empty.
    """
    encoded = []
    for request, row, reference in zip(requests, rows, references, strict=True):
        try:
            is_empty = isinstance(reference, str | list) and not reference
            encoded.append(
                [] if is_empty and not needed else _encode(engine, request, row, reference)
            )
        except InputError as error:
            if needed:
                raise InputError(f"prompt {row.id!r}: {error}") from error
            encoded.append([])  # They would only have helped to choose a vocabulary.
    return encoded


def require_room(
    engine: Engine, rows: Sequence[TokenizedRequest], references: Sequence[list[int]]
) -> None:
    """Refuses a reference that the target's context cannot hold after its prompt."""
    for row, ids in zip(rows, references, strict=True):
        room = engine.request_tokenizer.room_after(row.prompt)
        if len(ids) > room:
            raise InputError(
                f"prompt {row.id!r}: its reference has {len(ids)} tokens, and the target's context "
                f"has room for {room}; shorten it"
            )


def _encode(
    engine: Engine, request: Request, row: TokenizedRequest, reference: Reference
) -> list[int]:
    if isinstance(reference, str) and row.settings.timestamps:
        raise InputError("a reference as text has no timestamps; leave that setting out")
    if reference is None:
        if row.audio and row.audio.recording.is_long:
            raise InputError("a reference needs a recording of one window; cut it into clips")
        raise InputError("its reference is missing; in a file, that is the field `target`")
    if isinstance(reference, str) and (tokenizer := engine.tokenizer) is not None:
        if request.before_indent and before_indent(str(request.prompt), tokenizer).endswith("\n"):
            reference = reference.removeprefix("\n")  # The prompt has it.
        reference = str(engine.request_tokenizer.as_written(reference))
        start = [token for token in tokenizer.encode("") if token not in row.end_tokens]
        ids = list(itertools.dropwhile(start.__contains__, tokenizer.encode(valid_text(reference))))
    elif is_list_of(is_whole, reference):
        ids = np.asarray(reference).tolist()
    else:
        raise InputError(
            "its reference, a file's field `target`, must be token ids, or text if there is a "
            f"tokenizer; not {str(reference)[:80]!r}"
        )
    if foreign := [token for token in ids if not 0 <= token < engine.target.vocab_size]:
        raise InputError(f"its reference has the id {foreign[0]}, which the target lacks")
    if not row.end_tokens or (ids and ids[-1] in row.end_tokens):
        return ids
    # If there are several end tokens, prefer the one that ends the turns of a chat prompt.
    return [*ids, next((t for t in row.end_tokens if t in row.prompt), row.end_tokens[0])]
