import json

import numpy as np
import pytest

from specjax.checkpoints import ByteTokenizer
from specjax.engine.grammar import Constraint, grammar_of, mask_words
from specjax.server.errors import ApiError
from specjax.server.protocol import ChatGeneration
from specjax.server.tools import ToolCalling

CALL = '{"name": "f", "arguments": {"n": 1}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA = CALL.replace("arguments", "parameters")


def calling(template="<tool_call>", strict=False, **fields):
    schema = {"properties": {"n": {"type": "integer"}}} | ({} if strict else {"not": {"const": 1}})
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    ]
    return ToolCalling(ChatGeneration(messages=[{}], tools=tools, **fields), template, ())


@pytest.mark.parametrize(
    ("template", "text", "content", "count"),
    [
        ("<tool_call>", TAGGED, "", 1),
        ("<tool_call>", f"Let me see.\n{TAGGED}\n{TAGGED}", "Let me see.\n", 2),
        ("<tool_call>", f"[1] says {TAGGED} then {TAGGED}", "[1] says then ", 2),
        ("<tool_call>", TAGGED[:-1], "", 1),
        ("<tool_call>", TAGGED + TAGGED[:20], TAGGED[:20], 1),
        ("<tool_call>", "a < b", None, 0),
        ("<tool_call>", CALL, None, 0),
        ("<tool_call>", TAGGED.replace('"f"', '"other"'), None, 0),
        ("", LLAMA, "", 1),
        ("", f" [{CALL}, {CALL}]", "", 2),
        ("", f"{CALL}; {CALL}", "", 2),
        ("", '{"name": "f", "description": "A tool"}', None, 0),
        ("", "[]", None, 0),
    ],
)
def test_calls_are_found_and_no_part_of_one_is_streamed(template, text, content, count):
    found, calls = calling(template).split(text)
    assert found == (text if content is None else content)
    assert [one["function"] for one in calls] == [{"name": "f", "arguments": '{"n": 1}'}] * count
    shown = [calling(template).safe_to_show(text[:size]) for size in range(len(text) + 1)]
    assert shown == sorted(shown)
    assert found.startswith(text[: shown[-1]])
    assert len(calling(template, parallel_tool_calls=False).split(text)[1]) == min(count, 1)


@pytest.mark.parametrize("template", ["<tool_call>", ""])
def test_plain_text_is_streamed_at_once(template):
    assert calling(template).safe_to_show("[1] It") == 6


def allows(calling, text):
    grammar = grammar_of(json.dumps({"grammar": calling.grammar}), False)
    constraint, mask = (
        Constraint(grammar, ByteTokenizer(), 259, [1]),
        np.zeros((1, mask_words(259)), np.uint32),
    )
    constraint.add(ByteTokenizer().encode(text))
    constraint.fill(mask, [], [])
    return bool(mask[0, 0] & 2)


def test_the_grammars_allow_only_the_models_own_form():
    wrong = TAGGED.replace("1", '"1"')
    texts = (TAGGED, f"{TAGGED}\n{TAGGED}", f"So: {TAGGED}", "No need.", wrong, LLAMA)
    for one, expected in (
        (calling(tool_choice="required"), [1, 1, 0, 0, 0, 0]),
        (calling(tool_choice="required", parallel_tool_calls=False), [1, 0, 0, 0, 0, 0]),
        (calling(response_format={"type": "json_object"}), [1, 1, 0, 0, 0, 1]),
        (calling(strict=True), [1, 1, 1, 1, 0, 1]),
        (calling('"parameters": ', tool_choice="required"), [0, 0, 0, 0, 0, 1]),
    ):
        assert [allows(one, text) for text in texts] == expected
    bare = calling("", strict=True)
    assert [allows(bare, text) for text in (CALL, "No need.", LLAMA)] == [1, 1, 0]
    assert calling().grammar is None
    with pytest.raises(ApiError, match="XML"):
        calling("<tool_call><function=")
