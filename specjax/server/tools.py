"""Tool calls: the grammar that makes a model write them, and finding them in what it has written.

A call is a JSON object with a name and arguments. Qwen, Hermes and SmolLM3 put each between tags.
Llama 3 and Mistral write nothing else, apart from special tokens, which have no text.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from specjax.engine.grammar import JSON_STYLE
from specjax.server.errors import ApiError
from specjax.server.protocol import ChatGeneration, Function, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_START = re.compile(rf"\A\s*(?:[\[{{]|\Z)|{OPEN}")
_BETWEEN = re.compile(rf"(?:[\s;]|{OPEN}|{CLOSE})*")


class ToolCalling:
    """How one request's answers may call its tools.

    Args:
        body: The request.
        template: The source of the model's chat template.
        special_tokens: The tokens that have no text.

    Attributes:
        grammar: What an answer must fit, in Lark's syntax; or None if the model is free.
    """

    def __init__(
        self, body: ChatGeneration, template: str, special_tokens: Collection[str]
    ) -> None:
        if "<function=" in template:
            raise ApiError("this model writes tool calls as XML, which is not supported", "tools")
        choice, functions = body.tool_choice, [tool.function for tool in body.tools]
        if isinstance(choice, Tool):
            functions = [one for one in functions if one.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice needs a function that tools has", "tool_choice")
        self._names = [function.name for function in functions]
        self._takes_several = body.parallel_tool_calls and not isinstance(choice, Tool)
        self._has_tags = OPEN in template and OPEN not in special_tokens
        self._key = (
            "parameters" if '"parameters": ' in template and not self._has_tags else "arguments"
        )
        is_free = choice == "auto" and not any(function.strict for function in functions)
        self.grammar = None if is_free else "\n".join(self._rules(functions, choice == "auto"))

    def safe_to_show(self, text: str) -> int:
        """Returns how much of an unfinished text cannot be part of a call."""
        if start := _START.search(text):
            return start.start()
        return len(text) - max(n for n in range(len(OPEN)) if text.endswith(OPEN[:n]))

    def split(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """Returns a whole text's content and its calls. If a call is broken, all is content."""
        for start in _START.finditer(text):
            at, found = start.start(), list[Any]()
            try:
                while text.startswith(("{", "["), at := _after_tags(text, at)):
                    value, at = json.JSONDecoder().raw_decode(text, at)
                    found += value if isinstance(value, list) else [value]
                calls = list(map(self._call, found))
            except (ValueError, RecursionError):
                continue
            if calls:
                return text[: start.start()] + text[at:], calls[
                    : None if self._takes_several else 1
                ]
        return text, []

    def _call(self, written: Any) -> dict[str, Any]:
        if not isinstance(written, dict) or written.get("name") not in self._names:
            raise ValueError("no function of the request's")
        if not isinstance(
            arguments := written.get("arguments", written.get("parameters", {})), dict
        ):
            raise ValueError("no arguments")
        function = {"name": written["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _rules(self, functions: list[Function], may_answer: bool) -> Iterator[str]:
        if not self._has_tags:
            yield "start: call" + r" | /\s*[^\s{\[](?s:.*)/" * may_answer
        else:
            more = rf' ("\n{OPEN}" tagged)*' * self._takes_several
            yield (
                f"start: TEXT | before tagged{more}"
                if may_answer
                else f'start: "{OPEN}" tagged{more}'
            )
            yield rf'tagged: "\n" call "\n{CLOSE}"'
            yield f'before[lazy]: TEXT "{OPEN}"'
            yield "TEXT: /(?s:.*)/"
        yield "call: " + " | ".join(f"call_{at}" for at in range(len(functions)))
        # Each schema stays a document of its own, so that its references hold.
        for at, function in enumerate(functions):
            head = f'{{"name": {json.dumps(function.name)}, "{self._key}": '
            schema = {"type": "object", "x-guidance": JSON_STYLE} | function.parameters
            yield f'call_{at}: {json.dumps(head)} arguments_{at} "}}"'
            yield f"arguments_{at}: %json {json.dumps(schema)}"


def _after_tags(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    return match.end() if match else at
