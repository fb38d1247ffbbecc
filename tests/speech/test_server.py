import concurrent.futures
from pathlib import Path

import openai
import pytest

import specjax
from specjax.server import transcriptions
from tests.server.serving import MODEL, serving
from tests.speech.sounds import TINY, engine, saved

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def client():
    with serving(engine(f"{TINY}:1"), warm=True) as client:
        yield client


def test_each_client_gets_its_own_recordings_text_in_its_format(client, tmp_path):
    talk, short = Path(saved(tmp_path / "talk.wav", 4.5)), Path(saved(tmp_path / "a.wav", 1, 1))
    audio, plain = client.openai.audio, engine()
    whole = plain.generate(talk, language="de", initial_prompt="Zoë")
    fields = {"model": MODEL, "file": talk, "language": "de", "prompt": "Zoë"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        translated = pool.submit(audio.translations.create, model=MODEL, file=short)
        bare, verbose, text, srt, vtt = pool.map(
            lambda kind: audio.transcriptions.create(**fields, response_format=kind),
            ("json", "verbose_json", "text", "srt", "vtt"),
        )
    assert bare.text == verbose.text == text[:-1] == whole.text
    assert (verbose.language, verbose.duration) == ("de", 4.5)
    assert [(one.start, one.end, one.text) for one in verbose.segments] == [
        (one.start, one.end, one.text) for one in whole.segments
    ]
    assert (srt, vtt) == (specjax.audio.srt(whole.segments), specjax.audio.vtt(whole.segments))
    assert translated.result().text == plain.generate(short, task="translate").text


def test_bad_requests_are_refused_and_no_text_is_taken_for_a_path(client, tmp_path, monkeypatch):
    file = Path(saved(tmp_path / "a.wav", 1))
    for fields, status, cause in (
        ({"file": ("a.wav", b"")}, 400, "is empty"),
        ({"file": ("a.mp3", b"no sound" * 99)}, 400, "damaged"),
        ({"language": "xx"}, 400, "no language"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": "xml"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "not supported"),
        ({"model": "other"}, 404, "no model"),
    ):
        with pytest.raises(openai.APIStatusError, match=cause) as refused:
            client.openai.audio.transcriptions.create(**{"model": MODEL, "file": file} | fields)
        assert refused.value.status_code == status
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.call("/v1/audio/transcriptions", f"file={file}".encode(), **form)[0] == 400
    for ask in (client.complete, client.chat):
        with pytest.raises(openai.BadRequestError, match="a speech model answers at"):
            ask(str(file))
    monkeypatch.setattr(transcriptions, "MAX_UPLOAD", 9)
    assert client.call("/v1/audio/transcriptions", b"0123456789")[0] == 413
