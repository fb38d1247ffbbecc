"""The prompt that the model sees is the one that the user gave."""

import json

import pytest
import tokenizers

from specjax import Engine, InputError, Request, Settings
from specjax.checkpoints import ByteTokenizer
from specjax.checkpoints.tokenizers import load_tokenizer
from specjax.tasks import Example, Task
from specjax.tasks.task import PromptTemplate
from tests import toys

USER = {"role": "user", "content": "a"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "tide"}}]}
TURNS = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "[{{ m.role }}]{{ (m.content or '') | trim }}CALLS</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PLAIN = TURNS.replace("CALLS", "")
WITH_TOOLS = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}" + TURNS.replace(
    "CALLS", "{% for c in m.tool_calls or [] %}!{{ c.function.name }}{% endfor %}"
)


def tokenizer_of(folder, template, splits=r"[\s\S]", words=()):
    """Has a token for each character and each of `words`, with spaces as in SentencePiece."""
    pieces = ["<unk>", "</s>", "▁", "\n", *map(chr, range(33, 127)), *words]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({p: i for i, p in enumerate(pieces)}, "<unk>")
    )
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(splits), "isolated")
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["</s>"])
    inner.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(str(folder), for_encoder=False)


def seen(tokenizer, request):
    [row] = Engine(toys.scripted([4], 259), tokenizer=tokenizer).encode([request])
    return tokenizer.decode_all(row.prompt)


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("a", {"system": "b"}, "[system]b</s>[user]a</s>[assistant]"),
        ("a", {"tools": TOOLS}, "(tide)[user]a</s>[assistant]"),
        ([USER, CALL, USER], {}, "[user]a</s>[assistant]!tide</s>[user]a</s>[assistant]"),
        (
            [
                {
                    "role": "user",
                    "content": [{"type": "text", "text": "3"}, {"type": "text", "text": "1"}],
                }
            ],
            {},
            "[user]3\n1</s>[assistant]",
        ),
        (
            [USER, {"role": "assistant", "content": "So"}],
            {"continue_final_message": True},
            "[user]a</s>[assistant]So",
        ),
    ],
)
def test_all_of_a_chat_reaches_the_template(tmp_path, prompt, settings, expected):
    assert (
        seen(tokenizer_of(tmp_path, WITH_TOOLS), Request(prompt, Settings(**settings))) == expected
    )


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([{"role": "developer", "content": "a"}, USER], {}, "message 1, whose role is 'developer'"),
        ([USER, {"role": "tool", "content": "a"}], {}, "leaves out message 2"),
        ([USER], {"tools": TOOLS}, "no place for tools"),
        ([USER, CALL, USER], {}, "tool_calls of message 2"),
        ([USER, {"role": "user"}], {}, "message 2 needs text"),
        ([USER, {"role": "assistant", "content": "b"}], {}, "set continue_final_message"),
        ([USER], {"continue_final_message": True}, "end with the assistant's"),
        ([{"role": "system", "content": "a"}, USER], {"system": "b"}, "give one"),
        ([5], {"system": "b"}, "system needs text or messages"),
        ([USER], {"chat_template_kwargs": {"chat_template": "x"}}, "no variable of the template"),
    ],
)
def test_what_the_template_would_drop_is_refused(tmp_path, prompt, settings, message):
    with pytest.raises(InputError, match=message):
        seen(tokenizer_of(tmp_path, PLAIN), Request(prompt, Settings(**settings)))


def test_a_template_gets_its_variables_and_the_same_date_every_day(tmp_path):
    tokenizer = tokenizer_of(tmp_path, "{{ strftime_now('%Y') }}{{ mood }}" + PLAIN)
    request = Request("a", Settings(chat_template_kwargs={"mood": "!"}))
    assert seen(tokenizer, request).startswith("2024![user]")


def test_an_answer_starts_without_a_space_and_ends_with_its_turn(tmp_path):
    tokenizer = tokenizer_of(tmp_path, "{{ messages[-1].content }}", words=["▁so"])
    word = tokenizer.vocabulary()["▁so"]
    engine = Engine(toys.scripted([word, word, 1, word], 259), None, tokenizer, end_tokens=(0,))
    answer, text = engine.generate([USER]), engine.generate("a", max_new_tokens=4)
    assert (answer.text, answer.finish_reason, text.text) == ("so so", "eos", " so so so")
    kept = engine.generate("a", max_new_tokens=4, keep_special_tokens=True)
    assert kept.text == " so so</s> so"
    assert engine.generate([USER], end_tokens=[], max_new_tokens=4).finish_reason == "length"


@pytest.mark.parametrize(
    ("splits", "words", "ending"),
    [(r"\s[▁]*|[\s\S]", ["\n▁▁▁▁"], '"""'), (r'"+\n*|[\s\S]', ['"""', '"""\n'], '"""\n')],
    ids=["joins-the-indent", "joins-the-quotes"],
)
def test_code_ends_between_two_tokens_of_what_follows(tmp_path, splits, words, ending):
    tokenizer = tokenizer_of(tmp_path, None, splits, words)
    task = Task("code", [Example(0, '"""a"""')], PromptTemplate(before_indent=True))
    for given in (None, tokenizer):
        assert seen(tokenizer, *task.requests(Settings(), tokenizer=given)) == f'"""a{ending}'


def test_a_lone_sentencepiece_model_knows_its_special_tokens(tmp_path):
    model = toys.sentencepiece_model(tmp_path, model_type="char")
    tokenizer = load_tokenizer(str(model), for_encoder=True)
    (*a, end), (*b, _), size = (
        tokenizer.encode("a"),
        tokenizer.encode("b"),
        len(tokenizer.vocabulary()),
    )
    ids = tokenizer.encode("a <extra_id_1> b </s>")
    assert ids == [*a, size + 98, *b, end, end]
    assert (tokenizer.decode(ids), tokenizer.decode_all(ids)) == ("a b", "a<extra_id_1> b</s></s>")


def test_the_byte_tokenizer_keeps_its_template():
    assert seen(ByteTokenizer(), Request([USER])) == "user: a\nassistant: "
