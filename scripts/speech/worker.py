"""Runs in the peers' environment: a line of WAV files' paths in, a line of their tokens out."""

import importlib.metadata
import json
import sys
import time
import wave
from collections.abc import Callable
from typing import Any

import numpy as np

Transcribe = Callable[[Any], list[list[int]]]  # From features [B, mel bins, frames].
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def with_transformers(target: str, threads: int, dtype: str, draft: str, k: int = 0) -> Transcribe:
    import torch
    import transformers

    load = transformers.WhisperForConditionalGeneration.from_pretrained
    model, assistant = (load(name, dtype=dtype).eval() for name in (target, draft))
    if k:  # In place of its own schedule.
        assistant.generation_config.num_assistant_tokens = k
        assistant.generation_config.num_assistant_tokens_schedule = "constant"

    @torch.inference_mode()
    def transcribe(features: Any) -> list[list[int]]:
        inputs = torch.from_numpy(features).to(model.dtype)
        return model.generate(inputs, language="en", assistant_model=assistant).tolist()

    return transcribe


def with_ctranslate2(
    target: str, threads: int, dtype: str, converted: str, workers: int = 1
) -> Transcribe:
    import ctranslate2

    model = ctranslate2.models.Whisper(
        converted, compute_type=dtype, inter_threads=workers, intra_threads=threads // workers
    )

    def transcribe(features: Any) -> list[list[int]]:
        parts = [np.ascontiguousarray(one) for one in np.array_split(features, workers) if len(one)]
        views = map(ctranslate2.StorageView.from_array, parts)
        options = {"beam_size": 1, "asynchronous": True}
        started = [
            model.generate(view, [PROMPT] * len(part), **options)
            for view, part in zip(views, parts, strict=True)
        ]
        return [one.result().sequences_ids[0] for part in started for one in part]

    return transcribe


def _samples(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16_000):
            sys.exit(f"{path} must be a 16-bit mono WAV file at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


def main(peer: str, options: str) -> None:
    import torch
    import transformers

    loaders: dict[str, Callable[..., Transcribe]] = {
        "transformers": with_transformers,
        "ctranslate2": with_ctranslate2,
    }
    given, version = json.loads(options), importlib.metadata.version(peer)
    torch.set_num_threads(given["threads"])
    extract = transformers.WhisperFeatureExtractor.from_pretrained(given["target"])
    transcribe = loaders[peer](**given)
    for line in sys.stdin:
        started = time.perf_counter()
        clips = list(map(_samples, json.loads(line)))
        tokens = transcribe(
            extract(clips, sampling_rate=16_000, return_tensors="np").input_features
        )
        answer = {"seconds": time.perf_counter() - started, "tokens": tokens, "version": version}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
