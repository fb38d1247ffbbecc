"""With the real package. TensorFlow may ask for cloud metadata, so run these with no network."""

import pytest

import specjax
from specjax import InputError, Settings
from specjax.tasks import load_seqio_task

pytestmark = pytest.mark.seqio
MODULE = "tests.tasks.seqio_example"


def test_a_task_gives_its_tokens_vocabulary_and_metrics():
    task = load_seqio_task("greet", MODULE, max_source_tokens=12)
    short, long = (example.source for example in task.examples)
    assert short == task.tokenizer.encode("say hello")
    assert (len(long), long[-1]) == (12, 1)
    assert task.tokenizer.vocabulary()["</s>"] == 1
    assert {name: s.value for name, s in task.score(["Hello", "no"]).items()} == {"accuracy": 50}

    engine = specjax.load("random:t5-tiny", "random:t5-tiny:1", dtype="float32")
    results = engine.replace(tokenizer=task.tokenizer).generate(
        task.requests(Settings(max_new_tokens=12))
    )
    assert [result.id for result in results] == ["greet/0", "greet/1"]
    assert [r.text for r in results] == [task.tokenizer.decode(r.tokens) for r in results]


def test_a_mixture_is_scored_task_by_task():
    task = load_seqio_task("both", MODULE, count=1)
    scores = task.score(["bye", "bye"])
    assert {name: s.value for name, s in scores.items()} == {
        "greet/accuracy": 0,
        "part/accuracy": 100,
    }
    assert list(task.by_category()["part"].score(["bye"])) == ["part/accuracy"]


@pytest.mark.parametrize(
    ("name", "module", "split", "message"),
    [
        ("absent", MODULE, "test", "cannot find the SeqIO task 'absent'"),
        ("greet", "no_such_module", "test", "no_such_module"),
        ("greet", MODULE, "train", "no split 'train'"),
    ],
)
def test_bad_names(name, module, split, message):
    with pytest.raises(InputError, match=message):
        load_seqio_task(name, module, split=split)
