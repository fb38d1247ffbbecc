import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from specjax.audio import Audio, Recording, Segment, Window, srt, vtt
from specjax.audio.segments import split


def noise(samples):
    """It fades, so that the floor of its later windows comes from the first one's peak."""
    fading = np.logspace(-0.5, -6, samples)
    return (np.random.default_rng(0).normal(size=samples) * fading).astype(np.float32)


@pytest.mark.parametrize(("samples", "mel_bins"), [(1, 80), (20_011, 128), (32_100, 80)])
def test_one_window_has_the_features_of_transformers(samples, mel_bins):
    extract, sound = WhisperFeatureExtractor(mel_bins, chunk_length=2), noise(samples)
    padding = "longest" if samples > 32_000 else "max_length"
    expected = extract(sound, sampling_rate=16_000, truncation=False, padding=padding)
    recording = Recording.of(Audio(sound), mel_bins, 200)
    assert not recording.is_long
    np.testing.assert_allclose(
        Window(recording).features(), expected.input_features[0].T, atol=1e-4
    )


def test_a_long_recordings_windows_are_slices_of_one_spectrogram_and_read_little(monkeypatch):
    sound, sizes, read = noise(81_234), [], Audio.read
    options = {"sampling_rate": 16_000, "truncation": False, "padding": "longest"}
    whole = WhisperFeatureExtractor(chunk_length=2)(sound, **options).input_features[0].T
    monkeypatch.setattr(Audio, "read", lambda self, a, b: sizes.append(b - a) or read(self, a, b))
    recording = Recording.of(Audio(sound), 80, 200)
    assert [window.frames for window in recording.windows()] == [200, 200, 107]
    for start in (0, 1, 222, 400, 506):
        expected = np.pad(whole, ((0, 200), (0, 0)))[start : start + 200]
        np.testing.assert_allclose(Window(recording, start).features(), expected, atol=1e-4)
    assert max(sizes) < 32_000 + 400


T = 100  # The first timestamp.


@pytest.mark.parametrize(
    ("tokens", "spans", "advance"),
    [
        ([], [(0, 0, 0, 200)], 200),
        ([1, 2], [(0, 2, 0, 200)], 200),
        ([T + 3, 1, T + 9], [(0, 3, 0, 18)], 200),
        ([T + 3, 1], [(0, 2, 0, 200)], 200),
        ([T, 1, T + 9, T + 10, 2, T + 20], [(0, 3, 0, 18), (3, 6, 20, 40)], 200),
        ([T, 1, T + 9, T + 10, 2], [(0, 4, 0, 18)], 18),
        ([T, 1, T + 9, T + 9], [(0, 4, 0, 18)], 18),
        ([T, T, 1], [(0, 3, 0, 200)], 200),
    ],
)
def test_the_next_window_starts_where_the_last_whole_segment_ends(tokens, spans, advance):
    found, frames = split(tokens, T, 200)
    assert [(one.tokens.start, one.tokens.stop, one.start, one.end) for one in found] == spans
    assert frames == advance


def test_what_follows_an_output_that_hit_its_limit_is_not_skipped():
    for tokens in ([T, 1, T + 20], [T, 1, T + 9, T + 10, 2, T + 20]):
        assert (split(tokens, T, 200)[1], split(tokens, T, 200, is_cut=True)[1]) == (200, 40)


def test_subtitles_have_their_times_and_keep_text_as_text():
    segments = [Segment(0.02, 59.9996, "Grüße"), Segment(3661.5, 3662, "a\n\n<i> --> &")]
    assert vtt(segments) == (
        "WEBVTT\n\n00:00:00.020 --> 00:01:00.000\nGrüße\n\n"
        "01:01:01.500 --> 01:01:02.000\na &lt;i&gt; --&gt; &amp;\n\n"
    )
    assert srt(segments).replace("\u2060", "|") == (
        "1\n00:00:00,020 --> 00:01:00,000\nGrüße\n\n"
        "2\n01:01:01,500 --> 01:01:02,000\na <|i> --|> &\n\n"
    )
