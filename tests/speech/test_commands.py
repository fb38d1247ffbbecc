import json
from pathlib import Path

import pytest

import specjax
from specjax import InputError, Settings
from specjax.engine.prefixes import nodes_in
from specjax.models import Whisper
from specjax.tasks import load_task
from specjax.tasks.prompt_file import read_requests
from tests import test_docs
from tests.speech.sounds import TINY, VARIED, engine, saved, sound

FLAGS = ["--target", TINY, "--dtype=float32", "--batch-size=2", "--frequency-penalty=1"]
FLAGS += ["--max-new-tokens=14"]


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("talk.wav", 4.5)
    saved("short.wav", 1, seed=1)
    Path("bad.wav").touch()


@pytest.mark.thorough
def test_generate_gives_every_format_and_goes_on_past_a_bad_file(run):
    whole = engine().generate("talk.wav", **VARIED)
    code, out, err = run("generate", *FLAGS, "--json", "bad.wav", "talk.wav")
    bad, talk = map(json.loads, out.splitlines())
    assert (code, bad["finish_reason"], talk["audio"]) == (2, "error", "talk.wav")
    assert f"{bad['audio']} is empty" in bad["error"] in err
    assert (talk["text"], talk["segments"]) == (whole.text, list(map(vars, whole.segments)))

    code, *_ = run("generate", *FLAGS, "--format=srt", "--output=o", "talk.wav", "bad.wav")
    assert (code, [file.name for file in Path("o").iterdir()]) == (2, ["talk.srt"])
    assert Path("o/talk.srt").read_bytes().decode() == specjax.audio.srt(whole.segments)
    assert run("generate", *FLAGS, "--output=a.vtt", "talk.wav")[:2] == (0, "")
    assert Path("a.vtt").read_bytes().decode() == specjax.audio.vtt(whole.segments)

    for arguments, cause in (
        (["--output=a.vtt", "short.wav"], "exists already"),
        (["--output=new", "short.wav", "./short.wav"], "would both be"),
        (["--format=vtt", "short.wav", "talk.wav"], "give --output"),
        (["--output=a.tsv", "short.wav"], "is no folder"),
        (["bad.wav"], "is empty"),
    ):
        code, out, err = run("generate", *FLAGS, *arguments)
        assert (code, out, cause in err) == (2, "", True), err


def test_a_rows_audio_lies_beside_its_file_and_only_it_has_a_language():
    Path("in").mkdir()
    saved("in/talk.wav", 1)
    Path("in/rows.csv").write_text(
        "Audio;Language;Timestamps;Source\ntalk.wav;de;TRUE;a\nshort.wav;;;b\n"
    )
    first, second = read_requests("in/rows.csv", Settings())
    assert (first.prompt.name, second.prompt.name) == ("in/talk.wav", "short.wav")
    assert (first.settings, second.settings) == (
        Settings(language="de", timestamps=True),
        Settings(),
    )
    Path("in/list.txt").write_text("talk.wav \nshort.wav\n")
    assert [row.seconds for row in engine().encode(read_requests("in/list.txt", Settings()))] == [
        1,
        1,
    ]
    Path("text.csv").write_text("prompt,language,task,timestamp,audio\na,Python,sort,1,b.wav\n")
    [text] = read_requests("text.csv", Settings())
    assert (text.prompt, text.settings) == ("a", Settings())


def test_the_word_error_rate_is_over_all_words_whatever_their_case_and_punctuation():
    said = ["Don't stop, Zoë!", "one two three four five", ""]
    rows = (json.dumps({"audio": "talk.wav", "text": text}) for text in said)
    Path("speech_test.jsonl").write_text("\n".join(rows))
    heard = ["don’t STOP zoë", "one 2 three five", "um"]
    assert load_task("speech", data_dir=".").score(heard)["wer"].value == 100 * 3 / 8


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["distill", "dflash"])
def test_a_draft_learns_from_unlabelled_audio_and_needs_no_encoder_of_its_own(method):
    clips = ["talk.wav", "bad.wav", *(sound(1, seed) for seed in range(3))]
    options = {"settings": Settings(max_new_tokens=12), "batch_size": 2, "dtype": "float32"}
    done = specjax.train(TINY, clips, "draft", method=method, steps=30, evaluations=1, **options)
    assert done.metrics[-1]["held_out_loss"] < 0.8 * done.metrics[0]["held_out_loss"]
    drafted = specjax.load(TINY, "draft", dtype="float32", k=2)
    ours, plain = (one.generate("talk.wav", max_new_tokens=12) for one in (drafted, engine()))
    assert (ours.tokens, ours.accepted > 0) == (plain.tokens, True)
    if method == "distill":
        assert nodes_in(drafted.drafter, Whisper)[0].config.encoder_layers == 0
        assert specjax.load_model("draft").config.encoder_layers == 2
    with pytest.raises(InputError, match="needs its language"):
        specjax.train(TINY, clips, "other", method="finetune", references=["a"] * 5)


@pytest.mark.thorough
def test_measurements_hear_every_window():
    drafted, clips = engine(TINY), ["talk.wav", " short.wav "]
    report = specjax.bench(drafted, clips, max_new_tokens=14)
    assert (report.prompts, report.identical, report.alpha) == (4, 1, pytest.approx(1))
    checked = specjax.check(drafted, clips, max_new_tokens=14, sampled_tokens=200)
    assert (checked.passed, checked.greedy.identical) == (True, 4)
    with pytest.raises(InputError, match="no built-in prompts"):
        specjax.bench(drafted)


@pytest.mark.thorough
def test_the_manuals_examples_run(run, capsys):
    def shrunk(text):
        return text.replace("openai/whisper-small", TINY).replace(
            "openai/whisper-tiny", f"{TINY}:1"
        )

    Path("clips.txt").write_text("talk.wav\nshort.wav\n")
    exec(shrunk("\n".join(test_docs.python_in("docs/speech.md"))), {})
    assert capsys.readouterr().out
    for command in test_docs.commands_in("docs/speech.md", "specjax(?! run| serve)"):
        code, _, err = run(*test_docs.shrunk(shrunk(command)).split(), "--max-new-tokens=8")
        assert code == 0, (command, err)
