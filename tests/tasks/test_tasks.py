import json
import sys
from pathlib import Path

import pytest
import sacrebleu

from specjax import InputError, Settings
from specjax.checkpoints import ByteTokenizer
from specjax.engine.seeds import seed_at
from specjax.tasks import load_task, metrics

SHARED = Path(__file__).parents[3] / "shared" / "data"
PAIRS = [
    {
        "id": "a",
        "source": "The {cat} sleeps on the mat.",
        "target": "Die Katze schläft auf der Matte.",
    },
    {"id": "b", "source": "It rains a lot today.", "target": "Es regnet heute sehr viel."},
]
PROBLEM = {
    "task_id": "Toy/0",
    "prompt": "def double(x):\n",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(3) == 6\n",
    "entry_point": "double",
}
QUESTIONS = [
    {
        "question_id": index,
        "category": category,
        "turns": [f"q{index}", "more"],
        "reference": reference,
    }
    for index, (category, reference) in enumerate(
        [("writing", "a"), ("coding", ["b"]), ("stem", [["c"]]), ("qa", None)]
    )
]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "wmt_ende_newstest2014.jsonl", PAIRS)
    write(tmp_path / "wmt_ende_train.jsonl", [{"source": "Yes.", "target": "Ja."}])
    write(tmp_path / "xsum_test.jsonl", PAIRS)
    write(tmp_path / "humaneval.jsonl", [PROBLEM])
    write(tmp_path / "spec_bench.jsonl", QUESTIONS)
    return tmp_path


@pytest.mark.parametrize(
    ("style", "prompt"),
    [
        ("t5", "translate English to German: The {cat} sleeps on the mat."),
        ("flan", "Translate this sentence into German.\n\nThe {cat} sleeps on the mat."),
        ("chat", "Translate this sentence into German.\n\nThe {cat} sleeps on the mat."),
        (
            "few_shot",
            "English: Yes.\nGerman: Ja.\n\nEnglish: The {cat} sleeps on the mat.\nGerman:",
        ),
    ],
)
def test_prompts_suit_the_model(data, style, prompt):
    request = load_task("wmt_ende", style, data_dir=data).requests(Settings())[0]
    assert (request.id, request.prompt, request.settings.chat) == ("a", prompt, style == "chat")
    if style == "few_shot":
        assert "\n\n" in request.settings.stop
    else:  # The model's own stop strings still apply.
        assert request.settings.stop is None


def test_a_long_source_is_cut_and_its_wording_kept(data):
    task = load_task("xsum", "few_shot", shots=0, data_dir=data)
    requests = task.requests(
        Settings(seed=5), samples=2, tokenizer=ByteTokenizer(), max_source_tokens=21
    )
    assert [r.prompt for r in requests[1:3]] == [
        "Article: The {cat} sleeps on t\nSummary:",
        "Article: It rains a lot today.\nSummary:",
    ]
    assert [r.settings.seed for r in requests] == [seed_at(5, place) for place in range(4)]
    task = load_task("wmt_ende", "few_shot", data_dir=data)
    request = task.requests(Settings(), tokenizer=ByteTokenizer(), max_source_tokens=2)[0]
    assert request.prompt == "English: Ye\nGerman: Ja.\n\nEnglish: Th\nGerman:"


def test_prompts_take_turns_with_the_shots(data):
    write(data / "xsum_train.jsonl", [{"source": "x", "target": target} for target in "AB"])
    requests = load_task("xsum", "few_shot", data_dir=data).requests(Settings())
    assert {request.prompt.splitlines()[1] for request in requests} == {"Summary: A", "Summary: B"}
    assert len(load_task("xsum", count=99, allow_fewer=True, data_dir=data).examples) == 2


def test_a_sample_is_even_over_categories_and_nested(data):
    def drawn(count):
        return load_task("spec_bench", "chat", count=count, data_dir=data)

    assert {name: len(part.examples) for name, part in drawn(2).by_category().items()} == {
        "mt_bench": 1,
        "qa": 1,
    }
    assert drawn(4).examples[:2] == drawn(2).examples
    assert drawn(2).score(["x", "y"]) == {}


def test_a_users_file_keeps_each_rows_settings(tmp_path):
    path = write(
        tmp_path / "mine.jsonl", [{"prompt": "a", "temperature": 0}, {"prompt": "b", "seed": 9}]
    )
    requests = load_task(f"file:{path}").requests(Settings(temperature=1))
    assert [(r.settings.temperature, r.settings.seed) for r in requests] == [(0, None), (1, 9)]
    with pytest.raises(InputError, match="line 1: scoring needs"):
        load_task(f"file:{path}", metric="bleu")


def test_code_runs_only_when_asked(data, monkeypatch):
    answers = ["\n    return x + x\n", "\n    return x\n"]
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("it started a process"))
        assert load_task("humaneval", data_dir=data).score(answers) == {}
    task = load_task("humaneval", data_dir=data, run_code=True)
    assert task.score(answers)["pass@1"].value == 50
    (request,) = task.requests(Settings())
    assert request.prompt == "def double(x):"
    assert "\ndef" in request.settings.stop


def test_pass_at_k():
    assert metrics.pass_at_k(5, 2, 2) == pytest.approx(0.7)
    assert (metrics.pass_at_k(100, 1, 100), metrics.pass_at_k(100, 0, 100)) == (1, 0)
    rates = metrics.pass_rates([[True] + [False] * 9, [False] * 10])
    assert {name: score.value for name, score in rates.items()} == pytest.approx(
        {"pass@1": 5, "pass@10": 50}
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wmt", {}, "unknown task 'wmt'"),
        ("xsum", {"style": "gpt"}, "style must be"),
        ("xsum", {"count": 3}, "3 examples are asked for.* has 2"),
        ("xsum", {"split": "dev"}, "no split 'dev'"),
        ("cnn_dailymail", {}, r"cannot read .*cnn_dailymail_test\.jsonl"),
        ("humaneval", {"style": "chat", "run_code": True}, "plain code"),
        ("humaneval", {"run_code": "no"}, "run_code.* must be True or False"),
        ("humaneval", {"allow_unconfined_code": "no"}, "allow_unconfined_code must be True or"),
    ],
)
def test_bad_input(data, name, options, message):
    with pytest.raises(InputError, match=message):
        load_task(name, data_dir=data, **options)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install 'datasets>=.*'$"):
        load_task("xsum")


@pytest.mark.slow
def test_bleu_is_sacrebleus_and_rouge_is_as_counted_by_hand(data):
    texts = ["Die Katze schläft auf dem Sofa.", "Es regnet heute sehr viel."]
    references = [pair["target"] for pair in PAIRS]
    expected = sacrebleu.corpus_bleu(texts, [references]).score
    score = load_task("wmt_ende", data_dir=data).score(texts)["bleu"]
    assert score.value == pytest.approx(expected)
    assert score.interval[0] < expected < score.interval[1] == pytest.approx(100)

    scores = metrics.rouge(["the cats sat down"], [["down the cat sat"]])
    assert [scores[kind].value for kind in ("rouge1", "rouge2", "rougeL")] == pytest.approx(
        [100, 200 / 3, 75]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "subset", "row"),
    [
        ("wmt_ende", "de-en", {"translation": {"de": "right", "en": "given"}}),
        ("cnn_dailymail", "3.0.0", {"id": "x", "article": "given", "highlights": "right"}),
        ("xsum", "default", {"id": "x", "document": "given", "summary": "right"}),
        (
            "humaneval",
            "openai_humaneval",
            PROBLEM | {"prompt": "given", "canonical_solution": "right"},
        ),
    ],
)
def test_a_mirror_of_the_public_home(tmp_path, datasets, name, subset, row):
    (tmp_path / subset).mkdir()
    datasets.Dataset.from_list([row] * 3).to_parquet(
        tmp_path / subset / "test-00000-of-00001.parquet"
    )
    files = [{"split": "test", "path": f"{subset}/test-*"}]
    card = json.dumps([{"config_name": subset, "data_files": files}])
    (tmp_path / "README.md").write_text(f"---\nconfigs: {card}\n---\n")
    for count in (None, 2):
        examples = load_task(name, home=str(tmp_path), count=count).examples
        assert [(e.source, e.reference) for e in examples] == [("given", "right")] * (count or 3)


@pytest.mark.slow
@pytest.mark.usefixtures("datasets")
def test_spec_bench_from_a_mirror_and_a_home_that_cannot_be_reached(data):
    mirrored = load_task("spec_bench", home=str(data / "spec_bench.jsonl"))
    assert mirrored.examples == load_task("spec_bench", data_dir=data).examples
    with pytest.raises(InputError, match="give a data_dir"):
        load_task("xsum")


def xsum_mirror(folder, datasets, row=None):
    """Its card lists two splits with their sizes, as the hub's cards do."""
    folder.mkdir(exist_ok=True)
    for split in ("test", "train"):
        rows = [row or {"id": "x", "document": split, "summary": "right"}]
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("test", "train")]
    sizes = [{"name": split, "num_bytes": 9, "num_examples": 1} for split in ("test", "train")]
    card = {"configs": [{"config_name": "default", "data_files": files}]}
    (folder / "README.md").write_text(
        f"---\n{json.dumps(card | {'dataset_info': {'splits': sizes}})}\n---\n"
    )
    return str(folder)


@pytest.mark.slow
def test_one_split_is_fetched_and_the_librarys_own_cache_stays_whole(tmp_path, datasets):
    home = xsum_mirror(tmp_path / "mirror", datasets)
    assert load_task("xsum", home=home).examples[0].source == "test"
    prepared = Path(datasets.config.HF_DATASETS_CACHE).rglob("*.arrow")
    assert [file.name for file in prepared] == ["mirror-test.arrow"]
    assert load_task("xsum", split="train", home=home).examples[0].source == "train"
    assert set(datasets.load_dataset(home)) == {"test", "train"}


@pytest.mark.slow
def test_offline_a_cached_split_or_a_cached_whole_is_used(tmp_path, datasets, monkeypatch):
    # The library caches a folder under its name, as it does a data set of the hub.
    monkeypatch.setattr("specjax.tasks.downloads._stamp", lambda home: "")
    load_task("xsum", home=xsum_mirror(tmp_path / "part", datasets))
    datasets.load_dataset(xsum_mirror(tmp_path / "whole", datasets))
    for name in ("part", "whole"):
        assert load_task("xsum", home=name).examples[0].source == "test"
    with pytest.raises(InputError, match="cannot load part"):
        load_task("xsum", split="train", home="part")


@pytest.mark.slow
def test_a_mirror_that_has_changed_is_read_again(tmp_path, datasets):
    for text in ("old", "new"):
        home = xsum_mirror(tmp_path, datasets, {"id": "x", "document": text, "summary": "right"})
        assert load_task("xsum", home=home).examples[0].source == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("script", "cannot load .*scripts"),
        ("damage", "cannot load .*Parquet"),
        ("size", "cannot load .*expected"),
        ("split", "no split 'validation', only test, train"),
        ("column", "row 1: the field 'document' is missing"),
    ],
)
def test_a_bad_mirror(tmp_path, datasets, fault, message):
    mirror = tmp_path / "mirror"
    home = xsum_mirror(mirror, datasets, {"id": "x"} if fault == "column" else None)
    if fault == "script":
        (mirror / "mirror.py").touch()
    elif fault == "damage":
        (mirror / "test.parquet").write_text("not a table")
    elif fault == "size":
        datasets.Dataset.from_list([{"id": "x"}] * 2).to_parquet(mirror / "test.parquet")
    with pytest.raises(InputError, match=message):
        load_task("xsum", home=home, split="validation" if fault == "split" else "test")


def test_a_row_of_the_wrong_form_is_named(data):
    write(data / "humaneval.jsonl", [PROBLEM, PROBLEM | {"prompt": 7}])
    with pytest.raises(InputError, match="line 2: not a row of this data set"):
        load_task("humaneval", data_dir=data)


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    return module


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the data folder")
def test_the_real_files_and_all_164_canonical_solutions():
    task = load_task("humaneval", data_dir=SHARED, run_code=True)
    assert len(task.examples) == 164
    # With some tokenizers the newline before the solution is in the prompt.
    solutions = [e.reference[index % 2 :] for index, e in enumerate(task.examples)]
    assert task.score(solutions)["pass@1"].value == 100
    parts = load_task("spec_bench", data_dir=SHARED).by_category()
    assert [len(part.examples) for part in parts.values()] == [80] * 6
    for name in ("wmt_ende", "cnn_dailymail", "xsum"):
        assert (
            len(load_task(name, "few_shot", count=50, data_dir=SHARED).requests(Settings())) == 50
        )


def test_mbpp_is_put_as_humaneval_is(tmp_path):
    code = "import re\r\ndef helper(): pass\r\ndef twice(x, y=1):\r\n\treturn 2 * x"
    row = {"task_id": 1, "text": "Double it.", "code": code, "test_list": ["assert twice(2)==4"]}
    write(tmp_path / "mbpp.jsonl", [row])
    (example,) = load_task("mbpp", split="train", data_dir=tmp_path).examples
    docstring = '    """ Double it.\n    >>> twice(2)\n    4\n    """'
    assert (
        example.source == f"import re\n\ndef helper():\n    pass\n\ndef twice(x, y=1):\n{docstring}"
    )
    assert example.reference == "\n    return 2 * x\n"


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the data folder")
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_every_mbpp_problem_is_python_with_its_reference():
    examples = load_task("mbpp", split="train", data_dir=SHARED).examples
    assert len([compile(e.source + e.reference, "mbpp", "exec") for e in examples]) == 974


def test_mt_bench_and_code_are_asked_of_a_chat_model(data):
    assert [one.source for one in load_task("mt_bench", data_dir=data).examples] == [
        "q0",
        "q1",
        "q2",
    ]
    (request,) = load_task("humaneval", "chat", data_dir=data).requests(Settings())
    assert request.prompt.endswith("```python\ndef double(x):\n```")
    assert (request.settings.chat, request.settings.stop) == (True, None)
