import io
import itertools
import wave

import numpy as np
import pytest
import soundfile
import soxr

from specjax import InputError
from specjax.audio import Audio, AudioError, Recording

FORMATS = {"wav": "PCM_24", "flac": "PCM_16", "mp3": "MPEG_LAYER_III", "ogg": "VORBIS"}


def chirp(seconds, rate):
    """Its pitch says where in it one is, so that a shift shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 40 * time) * time)).astype(np.float32)


def saved(path, samples, rate):
    soundfile.write(path, samples, rate, FORMATS[path.suffix[1:]])
    return path


@pytest.mark.parametrize(("suffix", "rate"), [*itertools.product(FORMATS, (8000, 44_100))])
def test_any_part_of_a_file_is_that_part_of_the_whole_in_mono_at_16_khz(
    tmp_path, suffix, rate, capfd
):
    left = chirp(6.3, rate)
    file = saved(tmp_path / f"a.{suffix}", np.stack([1.5 * left, left / 2], 1), rate)
    whole = soxr.resample(soundfile.read(file, dtype="float32")[0].mean(1), rate, 16_000)
    audio = Audio(file)
    assert len(audio) == len(whole) == 100_800
    assert np.abs(whole - chirp(6.3, 16_000))[2000:-2000].max() < 0.1
    for start, stop in ((0, 999), (50_001, 70_000), (90_000, 100_800)):
        np.testing.assert_allclose(audio.read(start, stop), whole[start:stop], atol=1e-4)
    assert capfd.readouterr().err == ""


def test_the_content_decides_the_format_and_not_the_name(tmp_path):
    file = saved(tmp_path / "a.flac", chirp(1, 16_000), 16_000)
    expected = Audio(file).read(0, 16_000)
    for source in (io.BytesIO(file.read_bytes()), file.rename(tmp_path / "a b.raw")):
        np.testing.assert_array_equal(Audio(source).read(0, 16_000), expected)


def test_arrays_of_any_type_and_layout_sound_alike():
    mono = chirp(0.5, 16_000)
    whole = np.round(mono * 2**15).astype(np.int16)
    unsigned = np.round(mono * 128 + 128).astype(np.uint8)
    for array in (mono.tolist(), whole, unsigned, np.stack([mono] * 2), np.stack([whole] * 2, 1)):
        np.testing.assert_allclose(Audio(array).read(0, 8000), mono, atol=0.005)
    resampled = Audio(chirp(0.5, 48_000), 48_000).read(0, 8000)
    np.testing.assert_allclose(resampled[200:-200], mono[200:-200], atol=1e-3)


@pytest.mark.parametrize("source", [None, b"RIFF", [1, 2], np.zeros((2, 2, 2)), {"array": [0.0]}])
def test_what_is_no_audio_is_refused(source):
    with pytest.raises(InputError, match="audio must be"):
        Audio(source)


def test_a_bad_rate_is_refused():
    for rate in (0, -1, 44.1):
        with pytest.raises(InputError, match="sample_rate"):
            Audio(np.zeros(9), rate)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_is_cut_off_or_has_lost_a_part_is_refused(tmp_path, suffix):
    whole = (file := saved(tmp_path / f"a.{suffix}", chirp(20, 16_000), 16_000)).read_bytes()
    third = len(whole) // 3
    for damaged in (whole[: 2 * third], whole[: 2 * third - 999] + whole[2 * third :]):
        file.write_bytes(damaged)
        with pytest.raises(AudioError, match=rf"a\.{suffix} is (cut off|damaged)"):
            Recording.of(Audio(file), 80, 3000)


def test_an_mp3_is_read_to_its_end_whatever_its_first_frame_suggests(tmp_path):
    loud = np.random.default_rng(0).normal(size=16_000) / 5
    samples = np.concatenate([loud, chirp(9, 16_000)])
    whole = saved(tmp_path / "a.mp3", samples, 16_000).read_bytes()
    cover, title = b"ID3\3\0\0\0\0\x10\0" + whole[:2048], b"TAG".ljust(128)
    for content, seconds in (
        (cover + whole + title + cover + whole + title, 20),
        (whole[whole.index(whole[:2], 4) :], 10),  # Without the frame that gives the length.
        (whole[99:], 10),  # As a recording of a radio stream starts.
    ):
        audio = Audio(io.BytesIO(content))
        assert Recording.of(audio, 80, 3000).seconds == pytest.approx(seconds, abs=0.2)
        last = np.fft.rfft(audio.read(len(audio) - 16_000, len(audio)))
        assert 830 < np.abs(last).argmax() < 920  # The chirp's last pitches, in hertz.
    other = saved(tmp_path / "b.mp3", samples, 8000).read_bytes()
    with pytest.raises(AudioError, match="changes its sample rate or channels at 10 s"):
        len(Audio(io.BytesIO(whole + other)))


def test_joined_ogg_files_are_refused_and_not_cut_to_the_first(tmp_path):
    whole = saved(tmp_path / "a.ogg", chirp(1, 16_000), 16_000).read_bytes()
    assert len(Audio(io.BytesIO(whole + b"TAG".ljust(128)))) == 16_000
    with pytest.raises(AudioError, match="several Ogg streams"):
        len(Audio(io.BytesIO(whole * 2)))


def test_a_wav_from_a_pipe_has_no_true_size_and_is_read_whole(tmp_path):
    with wave.open(str(file := tmp_path / "a.wav"), "wb") as output:
        output.setparams((1, 2, 16_000, 0, "NONE", ""))
        output.writeframes(bytes(32_000))
    content = bytearray(file.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    file.write_bytes(content)
    assert Recording.of(Audio(file), 80, 3000).seconds == 1


def test_each_unusable_recording_names_its_cause(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("This is no sound. " * 99)
    causes = {
        tmp_path / "empty.wav": "is empty",
        saved(tmp_path / "header.wav", np.zeros(0), 8000): "no samples",
        tmp_path / "text.mp3": "is not WAV, FLAC, MP3 or Ogg",
        tmp_path / "missing.wav": "No such file",
        tmp_path: "is a folder",
    }
    arrays = [(np.zeros(0), "no samples"), (np.array([0, np.nan]), "not finite")]
    for source, cause in (*causes.items(), *arrays, (np.full(999, 9000.0), "too loud")):
        with pytest.raises(AudioError, match=cause):
            Recording.of(Audio(source), 80, 3000)
