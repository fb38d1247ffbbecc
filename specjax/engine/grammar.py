"""Structured output: which tokens a JSON schema, a regex or a list of choices allows next.

A token is allowed if some valid text goes on with its bytes, so every tokenisation of a valid text
is. llguidance does the parsing.
"""

import functools
import json
import types
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.tokenizers import token_bytes
from specjax.engine.prompts import continuation_ids
from specjax.errors import InputError

# With free whitespace, a model can write it for ever, and little text is forced.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # In llguidance, it starts the name of a token that matches no text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # A verbose error quotes the output.


def grammar_of(structured_outputs: str, drops_first_space: bool) -> str:
    """Turns the setting into llguidance's form.

    Args:
        structured_outputs: The setting, as it is stored.
        drops_first_space: Whether the output starts with a space that its text leaves out.
    """
    [(kind, value)] = json.loads(structured_outputs).items()
    try:
        if kind == "json":
            body = LLMatcher.grammar_from_json_schema(value, defaults=JSON_STYLE)
        elif kind == "choice":
            body = f"start: {' | '.join(map(json.dumps, value))}"
        elif kind == "regex":  # Here \d is 0 to 9, as it is in a schema's pattern.
            body = f"start: /{llguidance.regex_to_lark(value, 'd')}/"
        else:
            body = llguidance.grammar_from(kind, value)
        parts = json.loads(body)["grammars"] if body.startswith("{") else [{"lark_grammar": body}]
        parts = [parts[0] | {"name": "body"}, *parts[1:]]
    except Exception as error:  # Its converter of GBNF raises a bare Exception.
        raise InputError(f"structured_outputs: its {kind} is not valid: {error}") from error
    # llguidance would otherwise allow only one tokenisation of the text that is forced.
    main = '%llguidance {"no_forcing": true}\nstart: ' + '" " ' * drops_first_space + "@body"
    return json.dumps({"grammars": [{"lark_grammar": main}, *parts]})


class Constraint:
    """One output's place in its grammar.

    Args:
        grammar: The result of `grammar_of`.
        tokenizer: The target's tokenizer.
        vocab_size: The target's number of logits.
        end_tokens: The ids that are allowed where the text is complete, and nowhere else.

    Raises:
        InputError: The grammar is not valid, or is too large.
    """

    def __init__(
        self, grammar: str, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]
    ) -> None:
        self._start = _compiled(grammar, tokenizer, vocab_size)
        self._matcher, self._output = self._start.deep_copy(), list[int]()
        self._tokenizer, self._end_tokens = tokenizer, frozenset(end_tokens)
        self._ends = np.zeros(mask_words(vocab_size), np.uint32)
        self._last_word = (1 << vocab_size % 32) - 1  # Its bits that stand for tokens.
        for token in end_tokens:
            self._ends[token // 32] |= 1 << token % 32

    def why_stuck(self) -> str | None:
        """Says why no token is allowed next, or returns None if one is."""
        if self._mask().any():
            return None
        cause = self._matcher.get_error().partition("\n")[0]
        if not cause:
            return "only an end token fits next, and the text is not complete"
        return "no token of the model's fits next" if "NoExtension" in cause else cause

    def add(self, tokens: Sequence[int]) -> None:
        """Moves past some tokens of the output."""
        self._matcher.consume_tokens(text := [one for one in tokens if one not in self._end_tokens])
        self._output += text

    def forced(self) -> list[int]:
        """Returns the likeliest tokens for the text that must come next, if there is any."""
        if not (text := self._matcher.compute_ff_bytes().decode(errors="ignore")):
            return []
        tokens = continuation_ids(text, self._tokenizer, after="\n")
        tokens = [token for token in tokens if token < 32 * len(self._ends)]
        return tokens[: self._matcher.validate_tokens(tokens)]

    def fill(self, masks: np.ndarray, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """Writes the mask [W] of each node that an output could reach, and leaves the others.

        Args:
            masks: [N + 1, W] uint32, as in `Draft.allowed`.
            tokens: The drafted tokens.
            parents: The node that each of them follows. The root is node 0.
        """

        def visit(node: int, path: list[int]) -> None:
            masks[node] = self._mask()
            for child, (token, parent) in enumerate(zip(tokens, parents, strict=False), 1):
                is_allowed = parent == node and int(masks[node, token // 32]) >> token % 32 & 1
                if is_allowed and token not in self._end_tokens:
                    self._matcher.consume_token(token)
                    visit(child, [*path, token])
                    self._matcher.rollback(1)
                    # A matcher never leaves a dead end, which the output may well not enter.
                    if self._matcher.is_error():
                        self._matcher = self._start.deep_copy()
                        self._matcher.consume_tokens(self._output + path)

        visit(0, [])

    def _mask(self) -> np.ndarray:
        mask, is_complete = np.zeros_like(self._ends), self._matcher.is_accepting()
        if not self._matcher.is_stopped():
            llguidance.numpy.fill_next_token_bitmask(self._matcher, mask.view(np.int32)[None])
        mask[-1] &= self._last_word
        if self._matcher.is_error():
            return np.zeros_like(mask)
        return mask | self._ends if is_complete else mask & ~self._ends


def mask_words(vocab_size: int) -> int:
    """Returns W, which has a bit for each token and one for llguidance's own end token."""
    return vocab_size // 32 + 1


@functools.lru_cache(maxsize=32)
def _compiled(grammar: str, tokenizer: Tokenizer, vocab_size: int) -> LLMatcher:
    matcher = LLMatcher(vocabulary_of(tokenizer, vocab_size), grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise InputError(f"structured_outputs: {matcher.get_error().strip()[:500]}")
    return matcher


@functools.lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """Returns the tokens as llguidance wants them. Its end token is an id that no model has."""

    class Vocabulary(types.SimpleNamespace):
        def __call__(self, text: str) -> list[int]:
            return continuation_ids(str.__str__(text), tokenizer, after="\n")

    known = token_bytes(tokenizer, vocab_size)
    tokens = [known.get(at) or _SPECIAL + b"<%d>" % at for at in range(vocab_size + 1)]
    described = Vocabulary(tokens=tokens, eos_token_id=vocab_size, bos_token_id=None)
    return LLTokenizer(llguidance.TokenizerWrapper(described))
