"""The rows that people have: other tools' formats, and other spellings of the settings."""

import json

import pytest

from specjax import InputError, Settings
from specjax.tasks.prompt_file import read_requests, read_with_references

ASKED = [{"role": "user", "content": "Q"}]
DIALOGUE = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
BODY = {"model": "any", "messages": ASKED, "max_completion_tokens": 4, "n": 1}


def saved(folder, row, name="rows.jsonl"):
    (folder / name).write_text(row if isinstance(row, str) else json.dumps(row))
    return folder / name


@pytest.mark.parametrize(
    ("row", "prompt", "row_id", "reference"),
    [
        ({"custom_id": "a", "method": "POST", "body": BODY}, ASKED, "a", None),
        ({"custom_id": "a", "body": {"prompt": [5, 6]}}, [5, 6], "a", None),
        ({"question_id": 81, "category": "writing", "turns": ["Q", "More"]}, "Q", 81, None),
        ({"id": "a", "source": "web", "conversations": DIALOGUE}, ASKED, "a", "A"),
        ({"instruction": "Q", "input": "France", "output": "A"}, "Q\n\nFrance", 0, "A"),
        ({"instruction": "Q", "input": "", "output": "A", "source": "web"}, "Q", 0, "A"),
        ({"instruction": "Q", "context": "France", "response": "A"}, "Q\n\nFrance", 0, "A"),
        (
            {"instruction": "Q", "history": [["Q", "A"]]},
            [*ASKED, {"role": "assistant", "content": "A"}, *ASKED],
            0,
            None,
        ),
        ({"prompt": ASKED}, ASKED, 0, None),
        ({"prompt": "Q", "instruction": "the prompt's origin", "body": {}}, "Q", 0, None),
    ],
)
def test_other_formats(tmp_path, row, prompt, row_id, reference):
    [request], references = read_with_references(saved(tmp_path, row), Settings())
    assert (request.prompt, request.id, references) == (prompt, row_id, [reference])
    assert read_requests(saved(tmp_path, [row], "rows.json"), Settings()) == [request]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"body": BODY}, {"max_new_tokens": 4}),
        ({"prompt": "Q", "maxTokens": 4, "top-p": 0.5}, {"max_new_tokens": 4, "top_p": 0.5}),
        (
            {"prompt": "Q", "stop_sequences": ["."], "temperature": 1},
            {"stop": ".", "temperature": 1},
        ),
        ({"prompt": "Q", "eos_token_id": 3, "chat": True}, {"end_tokens": [3], "chat": True}),
        ({"prompt": "Q", "settings": {"topK": 5}, "system": ""}, {"top_k": 5}),
        ({"prompt": "Q", "parameters": {"max_gen_len": 4}}, {"max_new_tokens": 4}),
        ({"prompt": "Q", "options": {"A": "yes"}, "tools": "", "tool": "saw", "top": 3}, {}),
        ({"source": "Q", "turns": 2, "n_tokens": 5, "completion_tokens": 9}, {}),
        ({"prompt": "Q", "tools": '[{"name": "f"}]'}, {"tools": [{"name": "f"}]}),
        (
            'prompt,System,chat,Max Tokens,tools,n\nQ,"[""x""]",TRUE,4,"[{""name"": ""f""}]",1',
            {"system": '["x"]', "chat": True, "max_new_tokens": 4, "tools": [{"name": "f"}]},
        ),
        ("prompt,logit_bias,seed\nQ,{5: -1.5},2.0", {"logit_bias": {5: -1.5}, "seed": 2}),
    ],
)
def test_a_setting_is_used_under_any_of_its_names(tmp_path, row, settings):
    file = saved(tmp_path, row, "rows.csv" if isinstance(row, str) else "rows.jsonl")
    assert read_requests(file, Settings())[0].settings == Settings(**settings)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"max_length": 5}, "use max_new_tokens"),
        ({"temp": 23}, "use temperature"),
        ({"n": 3}, "--num-samples"),
        ({"response_format": {"type": "json_object"}}, "use structured_outputs"),
        ({"max_tokens": 4, "max_new_tokens": 5}, "max_new_tokens is given twice"),
        ({"settings": {"colour": "red"}}, "no setting 'colour'"),
        ({"prompt": None, "body": None}, "its prompt is empty"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(tmp_path, fields, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_requests(saved(tmp_path, {"prompt": "Q"} | fields), Settings())


def test_a_dialogue_is_continued_if_that_is_asked_for(tmp_path):
    file = saved(tmp_path, {"conversations": DIALOGUE, "continue_final_message": True})
    assert read_requests(file, Settings())[0].prompt[-1] == {"role": "assistant", "content": "A"}


def test_a_source_that_may_be_what_the_instruction_is_about_is_not_dropped(tmp_path):
    file = saved(tmp_path, {"instruction": "Summarise.", "source": "An article", "output": "A"})
    with pytest.raises(InputError, match="it has source, instruction"):
        read_requests(file, Settings())


def test_tool_calls_are_neither_quoted_twice_nor_dropped(tmp_path):
    call = {"function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    answer = {"role": "assistant", "content": "A", "tool_calls": [call]}
    file = saved(tmp_path, {"messages": [*ASKED, answer]})
    [request], (_, [reference]) = (
        read_requests(file, Settings()),
        read_with_references(file, Settings()),
    )
    assert request.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"port": "Brest"}
    assert reference != "A"
    with pytest.raises(InputError, match="write it as tool_calls"):
        read_requests(
            saved(tmp_path, {"messages": [ASKED[0] | {"function_call": call}]}), Settings()
        )
