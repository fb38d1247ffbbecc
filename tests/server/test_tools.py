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
    schema = {"properties": {"n": {"type": "integer"}}}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    ]
    return ToolCalling(ChatGeneration(messages=[{}], tools=tools, **fields), template, ())


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (TAGGED, "", 1),
        (f"Let me see.\n{TAGGED}\n{TAGGED}", "Let me see.\n", 2),
        (LLAMA, "", 1),
        (f" [{CALL}, {CALL}]", "", 2),
        (f"[1] says {TAGGED}", "[1] says ", 1),
        ("a < b", None, 0),
        ('{"name": "Ada"}', None, 0),
        (TAGGED[:-16], None, 0),
        (TAGGED.replace('"f"', '"other"'), None, 0),
    ],
)
def test_calls_are_found_and_no_part_of_one_is_streamed(text, content, count):
    found, calls = calling().split(text)
    assert found == (text if content is None else content)
    assert [one["function"] for one in calls] == [{"name": "f", "arguments": '{"n": 1}'}] * count
    shown = [calling().safe_to_show(text[:size]) for size in range(len(text) + 1)]
    assert shown == sorted(shown)
    assert found.startswith(text[: shown[-1]])
    assert len(calling(parallel_tool_calls=False).split(text)[1]) == min(count, 1)


def test_plain_text_is_streamed_at_once():
    assert calling().safe_to_show("It is") == 5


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
        (calling(strict=True), [1, 1, 1, 1, 0, 1]),
        (calling('"parameters": ', tool_choice="required"), [0, 0, 0, 0, 0, 1]),
    ):
        assert [allows(one, text) for text in texts] == expected
    bare = calling("", strict=True)
    assert [allows(bare, text) for text in (CALL, "No need.", LLAMA)] == [1, 1, 0]
    assert calling().grammar is None
    with pytest.raises(ApiError, match="XML"):
        calling("<tool_call><function=")
