import concurrent.futures
import functools
import json
import re

import numpy as np
import openai
import pytest

from specjax import Engine
from specjax.checkpoints import ByteTokenizer
from specjax.server import protocol
from tests import toys
from tests.server.serving import MODEL, serving

VOCABULARY = 259


@functools.cache
def engine():
    """Mostly letters, with some bytes that are no character, and an end now and then."""
    target, likely = toys.random_toy(0, VOCABULARY), np.zeros(VOCABULARY, np.float32)
    likely[[*range(100, 110), 1, 198, 172]] = 5
    target = target.replace(table=target.table + likely)
    drafter = toys.drafting(toys.perturbed(target, 0.05).replace(hashed=target.hashed), 3)
    return Engine(target, drafter, ByteTokenizer(), (1,), batch_size=4)


@pytest.fixture(scope="module")
def client():
    with serving(engine()) as client:
        yield client


def streamed(chunks, index=0):
    parts = [one for chunk in chunks for one in chunk.choices if one.index == index]
    text = "".join(
        (one.delta.content or "") if hasattr(one, "delta") else one.text for one in parts
    )
    assert [one.finish_reason is None for one in parts] == [True] * (len(parts) - 1) + [False]
    return text, parts[-1].finish_reason


def test_the_text_is_generates_alone_and_among_sixteen_others_streamed_and_whole(client):
    def ask(seed):
        is_chat, stream, prompt = seed % 2, seed % 4 > 1, f"Prompt {seed}"
        fields = {"seed": seed, "temperature": seed % 3 / 2, "max_tokens": 10 + seed, "stop": "ab"}
        answer = (client.chat if is_chat else client.complete)(prompt, stream=stream, **fields)
        if stream:
            return streamed(answer)
        [choice] = answer.choices
        return choice.message.content if is_chat else choice.text, choice.finish_reason

    def generated(seed):
        settings = {"seed": seed, "temperature": seed % 3 / 2, "stop": "ab", "chat": seed % 2 > 0}
        done = engine().generate(f"Prompt {seed}", max_new_tokens=10 + seed, **settings)
        return done.text, done.finish_reason.replace("eos", "stop")

    expected = list(map(generated, range(17)))
    assert {reason for _, reason in expected} == {"stop", "length"}
    assert list(map(ask, range(17))) == expected
    with concurrent.futures.ThreadPoolExecutor(17) as threads:
        assert list(threads.map(ask, range(17))) == expected


def test_choices_come_by_prompt_and_then_by_sample_with_generates_seeds(client):
    fields = {"prompt": ["one", "three"], "n": 3, "seed": 5, "extra_body": {"ignore_eos": True}}
    answer, settings = client.complete(**fields), {"temperature": 1.0, "end_tokens": []}
    firsts = engine().generate(fields["prompt"], seed=5, max_new_tokens=20, **settings)
    expected = [
        one.text
        for prompt, first in zip(fields["prompt"], firsts, strict=True)
        for one in engine().sample(prompt, 3, seed=first.seed, max_new_tokens=20, **settings)
    ]
    assert [(one.index, one.text) for one in answer.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 120, 128)
    chunks = list(client.complete(**fields, stream=True, stream_options={"include_usage": True}))
    assert [streamed(chunks, index)[0] for index in range(6)] == expected
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], 128)


def test_a_stream_is_written_as_the_benchmarks_read_it(client):
    body = {
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}],
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        **{"max_completion_tokens": 9, "ignore_eos": True, "stop": None, "logprobs": None},
        **{"user": "u", "best_of": 1, "repetition_penalty": 1.0, "top_k": -1, "seed": -1},
    }
    status, text, headers = client.call("/v1/chat/completions", body)
    assert (status, headers["content-type"]) == (200, "text/event-stream")
    assert re.fullmatch(r"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", text)
    chunks = [json.loads(line) for line in re.findall(r"data: (\{.*)", text)]
    assert {(one["id"], one["object"]) for one in chunks} == {
        (chunks[0]["id"], "chat.completion.chunk")
    }
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert all("usage" in chunk for chunk in chunks)
    usage = chunks[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        len("system: Hi\nassistant: "),
        9,
    )


def test_echo_scores_prompts_as_lm_eval_needs(client):
    prompts = [[100, 101, 105, 7, 103], [102], list(range(100, 140))]
    answer = client.complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        logits = np.array(
            [engine().target.logits_after(prompt[: n + 1]) for n in range(len(prompt))]
        )
        logprobs, tokens = (
            logits - np.log(np.exp(logits).sum(1))[:, None],
            [*prompt[1:], logits[-1].argmax()],
        )
        found = choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        assert found.token_logprobs[1:] == pytest.approx(
            logprobs[range(len(tokens)), tokens], abs=1e-4
        )
        pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
        assert [own == max(top.values()) for own, top in pairs] == list(logits.argmax(1) == tokens)
    found = client.complete("abc", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (found.text, found.logprobs.tokens, found.logprobs.text_offset) == (
        "abc",
        [*"abc"],
        [0, 1, 2],
    )


def test_offsets_count_characters_of_the_text(client):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"100": 100}}
    [found] = client.complete("日é", **fields).choices
    assert (found.text, found.logprobs.text_offset) == ("日éaa", [0, 0, 0, 1, 1, 2, 3])


def test_logprobs_are_the_targets_whatever_the_bias_and_the_temperature(client):
    fields = {"temperature": 0.5, "seed": 3, "logit_bias": {"198": 3, "1": -100}}
    done = engine().generate("a", chat=True, max_new_tokens=20, top_logprobs=3, **fields)
    entries = client.chat(logprobs=True, top_logprobs=3, **fields).choices[0].logprobs.content
    assert [one.bytes for one in entries] == [[token - 3] for token in done.tokens]
    assert [one.logprob for one in entries] == pytest.approx(done.logprobs, abs=1e-5)
    tops = [[top.logprob for top in one] for one in done.top_logprobs]
    assert [[top.logprob for top in one.top_logprobs] for one in entries] == tops
    chunks = client.chat(logprobs=True, top_logprobs=3, stream=True, **fields)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    assert [one for part in parts if part for one in part.content] == entries


def test_models_tokens_and_health(client):
    [card] = client.openai.models.list()
    assert (card.id, card.root, card.max_model_len) == (MODEL, "the/root", 10_000)
    assert client.openai.models.retrieve(MODEL) == card
    assert client.call("/health")[0] == 200
    found = client.call("/tokenize", {"prompt": "ab", "add_special_tokens": False})[1]
    assert found == {"tokens": [100, 101], "count": 2, "max_model_len": 10_000}
    assert client.call("/detokenize", {"tokens": [100, 1]})[1] == {"prompt": "a</s>"}
    assert client.call("/detokenize", {"tokens": [VOCABULARY]})[0] == 400
    assert client.call("/tokenizer_info")[1]["eos_token"] == "</s>"
    with pytest.raises(openai.NotFoundError, match="no model"):
        client.complete(model="other")
    assert [client.call(path)[0] for path in ("/docs", "/v1/completions")] == [404, 405]


def test_the_metrics_count_what_was_drafted_and_accepted(client):
    names = [
        f"vllm:{name}_total"
        for name in (
            *("prompt_tokens", "generation_tokens", "spec_decode_num_drafts"),
            *("spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"),
            "spec_decode_num_accepted_tokens_per_pos",
        )
    ]
    before = np.array(list(map(client.metric, names)))
    client.complete("abc", seed=1, extra_body={"ignore_eos": True})
    done = engine().generate("abc", seed=1, temperature=1.0, end_tokens=[], max_new_tokens=20)
    counted = np.array(list(map(client.metric, names))) - before
    assert done.accepted > 0
    assert counted.tolist() == [3, 20, done.rounds, done.drafted, done.accepted, done.accepted]
    assert client.metric("vllm:time_to_first_token_seconds_count") > 0


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("", {"temperature": -1}, "temperature"),
        ("", {"temperature": "1"}, "temperature"),
        ("", {"temperature": float("nan")}, "temperature"),
        ("", {"max_tokens": 2**70}, "max_tokens"),
        ("", {"max_tokens": 10_000}, "prompt"),
        ("", {"best_of": 2}, "best_of"),
        ("", {"suffix": "b"}, "suffix"),
        ("", {"draft": "os:system"}, "draft"),
        ("", {"n": protocol.MAX_CHOICES + 1}, "n"),
        ("", {"prompt": ["a"] * 65, "n": 2}, "n"),
        ("", {"prompt": []}, "prompt"),
        ("", {"prompt": ["a", 1]}, "prompt"),
        ("", {"prompt": [VOCABULARY]}, "prompt"),
        ("", {"prompt": "\ud800"}, "prompt"),
        ("", {"logprobs": 21}, "logprobs"),
        ("", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("", {"stop": ["a"] * 65}, "stop"),
        ("", {"stream_options": {"other": 1}}, "stream_options.other"),
        ("", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("", {"structured_outputs": {"json": {"title": "a" * 10**5}}}, "structured_outputs"),
        ("", {"structured_outputs": {"json": {"$ref": "file:///a.json"}}}, "structured_outputs"),
        ("chat/", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("chat/", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/", {"messages": []}, "messages"),
        ("chat/", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ("chat/", {"tool_choice": "required"}, "tool_choice"),
        ("chat/", {"response_format": {"type": "json_schema"}}, "response_format"),
        (
            "chat/",
            {"response_format": {"type": "json_object"}, "ignore_eos": True},
            "response_format",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_refused_by_name(client, route, fields, name):
    good = {"messages": [{"role": "user", "content": "a"}]} if route else {"prompt": "a"}
    status, body, _ = client.call(f"/v1/{route}completions", good | fields | {"stream": True})
    assert (status, body["error"]["param"]) == (400, name), body


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"\xff", b"[" * 10**5], ids=lambda body: str(body[:3])
)
def test_a_body_that_is_no_object_is_refused(client, body):
    status, answer, _ = client.call("/v1/completions", body)
    assert (status, "JSON" in answer["error"]["message"]) == (400, True)


def test_a_large_body_is_refused_before_it_is_sent(client):
    size = {"Content-Length": str(protocol.MAX_BODY + 1)}
    assert client.call("/v1/completions", b"", **size)[0] == 413
    chunks = iter([b" " * protocol.MAX_BODY, b"{}"])
    assert client.call("/v1/completions", chunks)[0] == 413


def test_structured_output_and_a_prediction(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    answer = client.chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    )
    assert json.loads(answer.choices[0].message.content) in ({"ok": True}, {"ok": False})
    assert answer.choices[0].finish_reason == "stop"
    letters = {"temperature": 0, "logit_bias": {"1": -100, "198": -100, "172": -100}}
    text = client.chat(**letters).choices[0].message.content
    answer = client.chat(prediction={"type": "content", "content": text + "XYZ"}, **letters)
    details = answer.usage.completion_tokens_details
    assert answer.choices[0].message.content == text
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (20, 3)


def test_a_required_tool_is_called_with_valid_arguments_streamed_and_whole(client):
    parameters = {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"enum": [1, 2]}}}
    parameters |= {"required": ["n"], "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": one, "parameters": parameters}} for one in "fg"
    ]
    fields = {"tools": tools, "max_tokens": 50, "seed": 0}
    for choice in ("required", {"type": "function", "function": {"name": "g"}}):
        [whole] = client.chat(tool_choice=choice, **fields).choices
        [call] = whole.message.tool_calls
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        assert call.function.name in ("fg" if choice == "required" else "g")
        assert json.loads(call.function.arguments) in ({"n": 1}, {"n": 2})
        chunks = list(client.chat(tool_choice=choice, stream=True, **fields))
        assert streamed(chunks) == ("", "tool_calls")
        assert (
            chunks[-1].choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
        )
    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    messages = [{"role": "user", "content": "a"}, whole.message, result]
    assert client.chat(messages=messages, tools=tools, max_tokens=2).usage.completion_tokens > 0
