"""Tool calls: the grammar that makes a model write them, and finding them in what it has written.

A call is a JSON object with a name and arguments. Qwen, Hermes and SmolLM3 put each between tags.
Llama 3 and Mistral write nothing else, apart from special tokens, which have no text.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from specjax.engine.grammar import JSON_STYLE
from specjax.server.errors import ApiError
from specjax.server.protocol import ChatGeneration, Function, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_BARE_START = re.compile(r"\s*\[?\s*(\{|\Z)")
# The closing tag may have been cut short by the limit on tokens.
_CLOSING = re.compile(rf"\s*({CLOSE}|({'|'.join(CLOSE[:n] for n in range(len(CLOSE)))})\Z)?\s*")
_SEPARATOR = re.compile(r"[\s;]*")
Call = dict[str, Any]


class ToolCalling:
    """How one request's answers may call its tools.

    Args:
        body: The request.
        template: The source of the model's chat template.
        special_tokens: The tokens that have no text.

    Attributes:
        grammar: What an answer must fit, in Lark's syntax; or None if the model is free. It covers
            the request's `response_format`.
    """

    def __init__(
        self, body: ChatGeneration, template: str, special_tokens: Collection[str]
    ) -> None:
        if "<function=" in template:
            raise ApiError("this model writes tool calls as XML, which is not supported", "tools")
        choice, functions = body.tool_choice, [tool.function for tool in body.tools]
        if any(one.parameters.get("type", "object") != "object" for one in functions):
            raise ApiError("tools: a function's parameters must have the type object", "tools")
        if isinstance(choice, Tool):
            functions = [one for one in functions if one.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice needs a function that tools has", "tool_choice")
        self._names = [function.name for function in functions]
        self._takes_several = body.parallel_tool_calls and not isinstance(choice, Tool)
        self._has_tags = OPEN in template and OPEN not in special_tokens
        is_llamas = '"parameters": ' in template and not self._has_tags
        self._key = "parameters" if is_llamas else "arguments"
        schema, self.grammar = body.response_format.wanted_schema(), None
        if choice != "auto" or schema is not None or any(one.strict for one in functions):
            rules = *self._answers(choice == "auto", schema), *self._calls(functions)
            self.grammar = "\n".join(rules)

    def safe_to_show(self, text: str) -> int:
        """Returns how much of an unfinished text cannot be part of a call."""
        if not self._has_tags:
            return 0 if _BARE_START.match(text) else len(text)
        begun = max(size for size in range(len(OPEN)) if text.endswith(OPEN[:size]))
        return text.find(OPEN) if OPEN in text else len(text) - begun

    def split(self, text: str) -> tuple[str, list[Call]]:
        """Returns a whole text's content and its calls. A broken call stays in the content."""
        content, calls = self._tagged(text) if self._has_tags else self._bare(text)
        return content, calls if self._takes_several else calls[:1]

    def _tagged(self, text: str) -> tuple[str, list[Call]]:
        content, calls = "", list[Call]()
        while OPEN in text:
            before, _, text = text.partition(OPEN)
            found, rest = self._leading_calls(text)
            content, calls = content + before + OPEN * (not found), calls + found
            text = _without(_CLOSING, rest) if found else text
        return content + text, calls

    def _bare(self, text: str) -> tuple[str, list[Call]]:
        return self._leading_calls(text)[::-1] if _BARE_START.match(text) else (text, [])

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        """Returns the calls that a text starts with, and the rest of it."""
        calls = list[Call]()
        with contextlib.suppress(ValueError, RecursionError):
            while True:
                value, end = json.JSONDecoder().raw_decode(rest := _without(_SEPARATOR, text))
                several = value if value and isinstance(value, list) else [value]
                calls, text = [*calls, *map(self._call, several)], rest[end:]
        return calls, text

    def _call(self, written: Any) -> Call:
        if not isinstance(written, dict) or written.get("name") not in self._names:
            raise ValueError("no function of the request's")
        if not isinstance(arguments := written.get("arguments", written.get("parameters")), dict):
            raise ValueError("no arguments")
        function = {"name": written["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _answers(self, may_answer: bool, schema: dict[str, Any] | None) -> Iterator[str]:
        more = rf' ("\n{OPEN}" tagged)*' * self._takes_several
        calls = f'"{OPEN}" tagged{more}' if self._has_tags else "call"
        yield rf'tagged: "\n" call "\n{CLOSE}"'
        if not may_answer:
            yield f"start: {calls}"
        elif schema is not None:
            yield from (f"start: {calls} | answer", _json_rule("answer", schema, strict=True))
        elif self._has_tags:
            yield f"start: TEXT | before tagged{more}"
            yield from (f'before[lazy]: TEXT "{OPEN}"', "TEXT: /(?s:.*)/")
        else:
            yield r"start: call | /\s*[^\s{\[](?s:.*)/"

    def _calls(self, functions: list[Function]) -> Iterator[str]:
        yield "call: " + " | ".join(f"call_{at}" for at in range(len(functions)))
        # Each schema stays a document of its own, so that its references hold.
        for at, function in enumerate(functions):
            head = f'{{"name": {json.dumps(function.name)}, "{self._key}": '
            schema = {"type": "object"} | function.parameters
            yield f'call_{at}: {json.dumps(head)} arguments_{at} "}}"'
            yield _json_rule(f"arguments_{at}", schema, function.strict)


def _json_rule(name: str, schema: dict[str, Any], strict: bool) -> str:
    """Unless it is `strict`, a keyword that llguidance lacks is passed over."""
    style = {"x-guidance": JSON_STYLE | {"lenient": not strict}}
    return f"{name}: %json {json.dumps(style | schema)}"


def _without(start: re.Pattern[str], text: str) -> str:
    return text[match.end() :] if (match := start.match(text)) else text
