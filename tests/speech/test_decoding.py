import dataclasses
import itertools
import os

import numpy as np
import pytest

import specjax
from specjax import Audio, InputError, Request, Settings
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.random_weights import RandomWeights
from specjax.engine.prefixes import nodes_in
from specjax.models import Whisper
from specjax.training.starts import with_layers
from tests.speech.sounds import (
    ENGLISH,
    FIRST_TIMESTAMP,
    GERMAN,
    START,
    TINY,
    VARIED,
    engine,
    loaded,
    saved,
    sound,
)

pytestmark = pytest.mark.thorough


def requests(**settings):
    own = [{}, {"timestamps": True}, {"language": "de", "task": "translate"}, {}, {}]
    return [
        Request(sound(seconds, seed), Settings(**VARIED | settings | own[seed]))
        for seed, seconds in enumerate((1, 2, 0.3, 7.1, 1))
    ]


def tokens_of(one, **settings):
    return [completion.tokens for completion in one.generate(requests(**settings))]


def half_the_decoder():
    return with_layers(open_checkpoint(TINY), [0])


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        (f"{TINY}:1", {"k": "auto", "draft_vocab": 99}),
        (half_the_decoder, {"tree": 5, "draft_quantize": "int4"}),
        ("lookup", {"batch_size": 1}),
        (half_the_decoder, {"kernel": "xla", "batch_size": 4}),
        (half_the_decoder, {"mesh": "data=2,model=2"}),
    ],
)
def test_any_draft_batch_and_device_gives_the_tokens_of_plain_decoding(draft, options):
    plain = tokens_of(engine())
    assert len(set(map(tuple, plain))) == len(plain)  # Each row depends on its own audio.
    assert tokens_of(loaded(draft() if callable(draft) else draft, **options)) == plain


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}])
def test_the_target_as_its_own_draft_is_always_accepted_under_the_rules(options, library):
    own = engine(TINY, **options)
    completions = own.generate(requests(temperature=1.0, seed=1, suppress_tokens=[*range(99)]))
    assert all(not one.rejected for completion in completions for one in completion.by_round)
    assert min(token for completion in completions for token in completion.tokens) >= 99
    assert FIRST_TIMESTAMP <= completions[1].tokens[0] <= FIRST_TIMESTAMP + 10


def test_a_draft_shares_the_encoder_only_if_it_has_the_targets_weights():
    def encoder_layers(draft):
        [model] = nodes_in(loaded(draft).drafter, Whisper)
        return model.config.encoder_layers

    half = half_the_decoder()
    config, read = half.open_weights()

    def one_changed(path, *rest):
        return (RandomWeights(1) if path == "encoder.1.mlp.up.bias" else read)(path, *rest)

    assert encoder_layers(half) == 0
    assert encoder_layers(half.with_weights(config, one_changed)) == 2
    whole = dataclasses.replace(open_checkpoint(TINY), name="a copy")
    completions = loaded(whole).generate(requests())
    assert all(not one.rejected for completion in completions for one in completion.by_round)


def test_the_language_is_the_likeliest_after_the_start_and_equals_giving_it():
    plain, clips = engine(), [sound(1, seed) for seed in range(4)]
    for clip, detected in zip(clips, plain.generate(clips, **VARIED), strict=True):
        [row] = plain.encode([Request(clip, Settings(max_new_tokens=1))])
        alone, shape = [dataclasses.replace(row, prompt=[START])], plain.shape_of([row])
        scores = [
            plain.runner.score(alone, [[one]], shape, 0)[0][0, 0] for one in (ENGLISH, GERMAN)
        ]
        assert detected.language == ("en", "de")[np.argmax(scores)]
        given = [plain.generate(clip, language=one, **VARIED) for one in ("English", "de-AT")]
        assert [
            one.tokens == detected.tokens and one.logprobs == pytest.approx(detected.logprobs)
            for one in given
        ] == [one.language == detected.language for one in given]


def test_a_long_recording_is_heard_to_its_end_and_streams_by_the_window():
    plain, scheduler = engine(), engine().new_scheduler()
    scheduler.add(request := Request(sound(9.5), Settings(**VARIED)))
    outputs = []
    while scheduler.has_requests:
        outputs += scheduler.step()
    whole = plain.generate(request)
    assert len(outputs) >= 5
    assert max(output.seconds for output in outputs) < 2.001
    assert sum(output.seconds for output in outputs) == pytest.approx(9.5) == whole.duration
    assert (
        "".join(output.text for output in outputs) == whole.text == "".join(plain.stream(request))
    )
    assert [token for output in outputs for token in output.tokens] == whole.tokens
    assert len(whole.logprobs) == len(whole.origins) == len(whole.tokens)
    times = [time for segment in whole.segments for time in (segment.start, segment.end)]
    assert all(a <= b <= 9.5 for a, b in itertools.pairwise(times))
    assert times[-1] > 7.5
    with pytest.raises(InputError, match="one window"):
        plain.score(request, "a")


def test_a_bad_file_costs_no_other_row(tmp_path):
    (bad := tmp_path / "bad.wav").write_bytes(b"RIFF")
    good = saved(tmp_path / "good.wav", 1)
    first, failed, last = engine().generate([good, bad, sound(1)], **VARIED)
    assert first.tokens == last.tokens == engine().generate(Audio(good), **VARIED).tokens
    assert (failed.finish_reason, failed.tokens, first.error) == ("error", [], None)
    assert "bad.wav is damaged" in failed.error
    with pytest.raises(InputError, match=r"bad\.wav is damaged"):
        engine().generate(bad)


def test_nor_does_one_that_is_deleted_later_and_its_finished_windows_are_kept(tmp_path):
    files = [saved(tmp_path / f"{seed}.wav", 7, seed + 20) for seed in range(3)]
    scheduler, outputs = engine().new_scheduler(), []
    for file in files:
        scheduler.add(Request(file, Settings(**VARIED)), group=files)
    os.remove(files[1])
    while scheduler.has_requests:
        outputs += scheduler.step()
        if any(output.id == 0 for output in outputs) and os.path.exists(files[0]):
            os.remove(files[0])
    done = {output.id: output.completion for output in outputs if output.finished}
    assert [bool(done[at].tokens) for at in range(3)] == [True, False, True]
    assert all(f"{at}.wav cannot be read" in done[at].error for at in range(2))
    assert done[2].tokens == engine().generate(files[2], **VARIED).tokens


def test_a_limit_that_loses_speech_is_reported(caplog):
    assert engine().generate(sound(3), max_new_tokens=2).finish_reason == "length"
    assert "cut short the text from 0 to 2 s" in caplog.text


def test_what_does_not_suit_the_model_is_refused():
    text = specjax.load("random:llama-tiny")
    for one, prompt, settings, cause in (
        (engine(), [1, 2], {}, "a file's path"),
        (engine(), np.zeros((9, 2)), {}, "channels or a batch"),
        (engine(), sound(1), {"language": "xx"}, "no language 'xx'; it has de, en"),
        (engine(), sound(1), {"stop": "a"}, "stop is not for a speech model"),
        (text, sound(1), {}, "no speech model"),
        (text, "a", {"language": "de"}, "language is for a speech model"),
    ):
        with pytest.raises(InputError, match=cause):
            one.generate(prompt, **settings)
    with pytest.raises(InputError, match="cannot draft for a model of text"):
        specjax.load("random:llama-tiny", TINY)
    with pytest.raises(InputError, match="its frames is 3000"):
        specjax.load(TINY, "random:whisper-39m")


def test_a_saved_or_exported_model_decodes_alike(tmp_path):
    engine(kernel="xla").save(tmp_path / "saved")
    specjax.export(tmp_path / "saved", tmp_path / "exported")
    for folder in ("saved", "exported"):
        opened = specjax.load(tmp_path / folder, dtype="float32", batch_size=2)
        assert tokens_of(opened) == tokens_of(engine())
