"""Noise for the random Whisper, whose window lasts two seconds."""

import functools

import numpy as np
import soundfile

import specjax

TINY = "random:whisper-tiny"
START, ENGLISH, GERMAN, FIRST_TIMESTAMP = 260, 261, 262, 269
# Without them, a random model repeats one token and never closes a segment.
VARIED = {"frequency_penalty": 1.0, "max_new_tokens": 14}


def sound(seconds, seed=0):
    random, samples = np.random.default_rng(seed), round(16_000 * seconds)
    tone = np.sin(np.arange(samples) * (seed + 1) / 5)
    return (0.1 * random.random() * random.normal(size=samples) + tone / 3).astype(np.float32)


def saved(path, seconds, seed=0):
    soundfile.write(path, sound(seconds, seed), 16_000, "FLOAT")
    return str(path)


def loaded(draft=None, **options):
    return specjax.load(TINY, draft, **{"dtype": "float32", "batch_size": 2, "k": 3} | options)


engine = functools.cache(loaded)
