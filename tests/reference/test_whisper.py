"""Whisper against transformers on torch, in float32, on real speech."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import soundfile

import specjax
from scripts.speech import data
from specjax import Request, Settings

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)

TINY, SMALL = "openai/whisper-tiny", "openai/whisper-small"


@pytest.fixture(scope="module")
def speech():
    if not (folder := Path(os.environ["SPECJAX_CACHE_DIR"], "speech")).exists():
        if not shutil.which("apt-get"):
            pytest.skip("the recordings come from Debian's packages")
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        data.main(partial)
        partial.rename(folder)
    return folder


@functools.cache
def reference(name):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.WhisperProcessor.from_pretrained(name)


@torch.no_grad()
def theirs(name, request):
    (model, processor), settings = reference(name), request.settings
    samples, rate = soundfile.read(request.prompt, dtype="float32")
    is_long = len(samples) > 30 * rate
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=rate, return_tensors="pt", **padding).input_features
    prompt = settings.initial_prompt and processor.get_prompt_ids(settings.initial_prompt, "pt")
    output = model.generate(
        features,
        language=settings.language,
        task=settings.task,
        return_timestamps=settings.timestamps or is_long,
        prompt_ids=prompt,
        max_new_tokens=settings.max_new_tokens,
        return_segments=True,
    )
    return output["sequences"][0].tolist(), output["segments"][0]


def assert_equal(name, engine, requests):
    for request, ours in zip(requests, engine.generate(requests), strict=True):
        tokens, segments = theirs(name, request)
        assert [token for token in ours.tokens if token not in engine.end_tokens] == tokens
        assert ours.text == reference(name)[1].decode(tokens, skip_special_tokens=True).strip()
        if ours.duration > 30:
            times = [float(one[edge]) for one in segments for edge in ("start", "end")]
            assert [t for one in ours.segments for t in (one.start, one.end)] == pytest.approx(
                times
            )


def request(folder, name, **settings):
    return Request(str(folder / f"{name}.wav"), Settings(**settings))


def test_whisper_tiny_in_a_batch(speech):
    requests = [
        request(speech, "long_0"),
        request(speech, "test_0"),
        request(speech, "test_1", timestamps=True, initial_prompt="Asterisk, Digium"),
        request(speech, "test_2", language="de", task="translate", max_new_tokens=40),
    ]
    assert_equal(TINY, specjax.load(TINY, "lookup", dtype="float32", k=3, batch_size=2), requests)


def test_whisper_small_with_tiny_as_its_draft(speech):
    requests = [request(speech, "test_0", language="en"), request(speech, "long_0", language="en")]
    assert_equal(SMALL, specjax.load(SMALL, TINY, dtype="float32", k=6, batch_size=1), requests)


@torch.no_grad()
def test_the_native_kernels_round_what_transformers_gets_from_an_export(speech, tmp_path):
    clip = request(speech, "test_1", language="en", max_new_tokens=40)
    engine = specjax.load(TINY, "self", k=3)
    ours, [row] = engine.generate(clip), engine.encode([clip])
    assert ours.tokens == engine.replace(drafter=None).generate(clip).tokens
    model, processor = reference(specjax.export(TINY, tmp_path / "export"))
    audio = processor(soundfile.read(clip.prompt)[0], sampling_rate=16_000, return_tensors="pt")
    ids = torch.tensor([[*row.prompt, *ours.tokens[:-1]]])
    logprobs = model(**audio, decoder_input_ids=ids).logits[0, -40:].log_softmax(-1)
    assert ours.logprobs == pytest.approx(logprobs[range(40), ours.tokens].tolist(), abs=0.1)
