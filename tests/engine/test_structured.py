import collections
import json
import re

import jsonschema
import numpy as np
import pytest

from specjax import Engine, InputError, Request, Settings, check, core
from specjax.checkpoints import ByteTokenizer
from specjax.checkpoints.tokenizers import SentencePieceTokenizer, token_bytes
from specjax.engine import guiding
from specjax.engine.grammar import Constraint
from tests import toys

PIECES, END, LIMIT = ["", "a", "b", "ab", "c", "cc"], 0, 5
TEXTS = [start + end for start in ("ab", "ba", "b") for end in ("", "ccab", "a")]


class Letters:
    """Some texts have several tokenisations."""

    end_token = END

    def vocabulary(self):
        return {piece or "<end>": index for index, piece in enumerate(PIECES)}

    def special_tokens(self):
        return {"<end>": END}

    def encode(self, text):
        return [PIECES.index(piece) for piece in re.findall("ab|cc|[abc]", text)]

    def decode(self, ids):
        return "".join(PIECES[token] for token in ids)

    decode_all = decode


LETTERS = Letters()


def enumerated(target, output=()):
    """The masked distribution of whole outputs, written apart from the library."""
    if len(output) == LIMIT or END in output:
        return {output: 1.0}
    text, logits = LETTERS.decode(output), target.logits_after([1, *output])
    allowed = [text in TEXTS, *(any(t.startswith(text + one) for t in TEXTS) for one in PIECES[1:])]
    p = toys.reference_probs(np.where(allowed, logits, -np.inf), top_k=3)
    return {
        sequence: p[token] * rest
        for token in np.flatnonzero(p).tolist()
        for sequence, rest in enumerated(target, (*output, token)).items()
    }


def p_value(verifier, count=1500, **settings):
    target = toys.random_toy(0, len(PIECES))
    drafter = verifier and toys.drafting(toys.random_toy(1, len(PIECES)), 3)
    engine = Engine(target, drafter, LETTERS, (END,), verifier, batch_size=64)
    settings |= {"temperature": 1.0, "top_k": 3, "seed": 0, "max_new_tokens": LIMIT}
    done = engine.sample([1], count, structured_outputs={"choice": TEXTS}, **settings)
    seen, expected = collections.Counter(tuple(one.tokens) for one in done), enumerated(target)
    assert seen.keys() <= expected.keys()
    assert sum(one.accepted for one in done) > count / 10
    return toys.fit([seen[sequence] for sequence in expected], list(expected.values()))


@pytest.mark.parametrize("verifier", [None, *core.verifiers.VERIFIERS])
def test_constrained_samples_follow_the_masked_distribution(verifier):
    assert p_value(core.verifiers.VERIFIERS.get(verifier)) > 1e-3


def test_so_they_do_with_a_prediction():
    assert p_value(core.verify_block, predicted_output="abccab") > 1e-3


def test_the_same_test_fails_for_a_biased_verifier():
    assert p_value(toys.redraw_from_p) < 1e-6


def sampler(**changes):
    target = toys.random_toy(0, 259)
    ends_strings = np.eye(259, dtype=np.float32)[ord('"') + 3] * 3
    target = target.replace(table=target.table + ends_strings)
    return Engine(
        target, toys.drafting(toys.random_toy(1, 259), 2), ByteTokenizer(), (1,), **changes
    )


def test_two_hundred_answers_fit_a_schema_or_say_that_they_were_cut():
    tags = {"type": "array", "items": {"enum": ["é", 1, None]}, "maxItems": 3}
    fields = {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": tags,
    }
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    done = sampler(batch_size=32).sample(
        "a", 200, structured_outputs={"json": schema}, temperature=1.0, seed=0, max_new_tokens=56
    )
    whole = [one for one in done if one.finish_reason == "eos"]
    assert 50 < len(whole) < 200
    for one in whole:
        jsonschema.validate(json.loads(one.text), schema)
    assert {(one.finish_reason, len(one.tokens)) for one in done if one not in whole} == {
        ("length", 56)
    }


def test_forced_text_is_drafted():
    text = "All of this is forced."
    done = sampler().replace(drafter=None).generate("a", structured_outputs={"choice": [text]})
    assert (done.text, done.finish_reason, done.rounds) == (text, "eos", 2)


def test_other_rows_keep_their_text_and_then_their_loop(monkeypatch):
    engine, guided = sampler(), []
    free = Request("b", Settings(temperature=1.0, seed=1, max_new_tokens=100, end_tokens=[]))
    held = Request("a", Settings(structured_outputs="regex=[0-9]{3}-forced"))
    alone = engine.generate(free)
    monkeypatch.setattr(
        "specjax.engine.batch.guided_round",
        lambda *given: guided.append(1) or guiding.guided_round(*given),
    )
    first, second = engine.generate([free, held])
    assert first.tokens == alone.tokens
    assert re.fullmatch("[0-9]{3}-forced", second.text)
    assert len(guided) == second.rounds < first.rounds


def test_a_grammar_wins_over_rules_that_would_leave_it_nothing():
    done = sampler().generate(
        "a", structured_outputs='choice=["aa"]', min_new_tokens=9, no_repeat_ngram_size=1
    )
    assert (done.text, done.finish_reason) == ("aa", "eos")


def test_the_space_that_sentencepiece_drops_is_no_part_of_the_text(tmp_path):
    file = toys.sentencepiece_model(
        tmp_path, ["yes no yes no"], vocab_size=12, hard_vocab_limit=False
    )
    tokenizer = SentencePieceTokenizer(file, for_encoder=True)
    engine = Engine(toys.tiny("t5"), None, tokenizer, (tokenizer.end_token,))
    done = engine.sample(
        "no", 8, structured_outputs={"choice": ["yes", "no"]}, temperature=5.0, seed=0
    )
    assert {one.text for one in done} == {"yes", "no"}
    scheduler = engine.new_scheduler()
    for structure in ({"json": {"type": "object"}}, {"regex": "no"}):
        scheduler.add(Request("no", Settings(structured_outputs=structure)), stream=False)
    outputs = {}
    while scheduler.has_requests:
        outputs |= {one.id: one for one in scheduler.step()}
    assert "no token of the model's fits" in str(outputs[0].error)
    assert outputs[1].text == "no"


def test_every_node_of_a_tree_gets_the_mask_of_its_own_path():
    engine = Engine(toys.random_toy(0, len(PIECES)), None, LETTERS, (END,))
    [row] = engine.encode([Request([1], Settings(structured_outputs={"regex": "abc|b"}))])
    constraint = Constraint(row.grammar, LETTERS, len(PIECES), [END])
    for _ in range(2):
        masks = np.full((8, 1), 63, np.uint32)
        constraint.fill(masks, [1, 2, 4, 2, END, 4, 1], [0, 0, 0, 1, 2, 4, -1])
        allowed = [
            [PIECES[at] for at in range(6) if mask >> at & 1] for mask in masks[:, 0].tolist()
        ]
        assert allowed == [["a", "b", "ab"], ["b"], [""], PIECES, ["c"], PIECES, [""], PIECES]


def test_a_dead_end_harms_only_an_output_that_enters_it():
    engine = Engine(toys.scripted([2, END], len(PIECES)), None, LETTERS, (END,))
    structure = {"structured_outputs": {"choice": ["b", "cax"]}}
    assert engine.generate([1], predicted_output="caab", **structure).text == "b"
    with pytest.raises(InputError, match="no token of the model's fits"):
        engine.generate([1], logit_bias={4: 9}, **structure)
    with pytest.raises(InputError, match="only an end token fits"):
        engine.generate([1], structured_outputs="regex=ca", end_tokens=[1])


@pytest.mark.parametrize(
    ("structure", "text"),
    [
        ({"choice": ['\x7f"/😀']}, '\x7f"/😀'),
        ({"regex": r"^a/\d$"}, "a/7"),
        ('grammar=root ::= "x"', "x"),
    ],
    ids=["choice", "regex", "gbnf"],
)
def test_text_in_a_structure_stays_text_and_a_digit_is_ascii(structure, text):
    favoured = {0xD9 + 3: 99, ord("7") + 3: 50}  # Arabic digits start with that byte.
    assert sampler().generate("a", structured_outputs=structure, logit_bias=favoured).text == text


def test_a_tokens_bytes_need_not_be_a_character():
    assert token_bytes(ByteTokenizer(), 259) == {byte + 3: bytes([byte]) for byte in range(256)}


@pytest.mark.parametrize(
    "structure",
    [
        *("[0-9]", "json=[1]", "choice=a", {"choice": []}, {"choice": [1]}, {"xml": "a"}, {}),
        *({"regex": "a", "choice": ["a"]}, {"regex": "("}, {"grammar": "start: absent"}),
        *({"json": {"type": "text"}}, {"json": {"uniqueItems": True}}, {"regex": "\ud800"}),
    ],
    ids=ascii,
)
def test_a_bad_structure_is_refused(structure):
    with pytest.raises(InputError, match="structured_outputs"):
        sampler().generate("a", structured_outputs=structure)


def test_a_measurement_refuses_it():
    with pytest.raises(InputError, match="do not take structured_outputs"):
        check(sampler(), ["a"], structured_outputs="regex=a", sampled_tokens=1)


def test_generate_takes_it_as_a_flag_and_in_a_row(run, tmp_path):
    rows = [{"prompt": "a", "choice": 2}, {"prompt": "a", "structured_outputs": {"choice": ["x"]}}]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ("--target", "random:llama-tiny", "--structured-outputs", "regex=[1]{2}")
    assert run("generate", *flags, "--input", file)[:2] == (0, "11\nx\n")
