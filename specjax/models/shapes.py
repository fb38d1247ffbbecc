"""The configs of well-known models, which the built-in families offer as `random:SHAPE`."""

from typing import Any

from specjax.models.config import Config
from specjax.models.gpt2 import GPT2Config
from specjax.models.llama import LlamaConfig
from specjax.models.positions import RopeScaling
from specjax.models.t5 import T5Config
from specjax.models.whisper import WhisperConfig

TINY_VOCAB = 264  # The byte tokenizer's 259 ids, padded to a multiple of 8.


def _t5(width: int, mlp_width: int, layers: int, heads: int) -> T5Config:
    return T5Config(32128, width, mlp_width, layers, layers, heads)


def _llama3(
    width: int, mlp_width: int, layers: int, heads: int, rope_factor: float, tied: bool = False
) -> LlamaConfig:
    shape = (width, mlp_width, layers, heads, 8, width // heads)
    scaling = RopeScaling("llama3", rope_factor)
    return LlamaConfig(128256, *shape, context_length=131072, tied=tied, rope_scaling=scaling)


def _chinchilla(width: int, mlp_width: int, layers: int, heads: int) -> LlamaConfig:
    """A stand-in: Chinchilla's width, depth and heads in the Llama block, with as many weights."""
    return LlamaConfig(32000, width, mlp_width, layers, heads, heads, 128, context_length=2048)


def _whisper(width: int, encoder_layers: int, layers: int, **fields: Any) -> WhisperConfig:
    """Like the multilingual models, with English and German as the only languages."""
    start = fields.pop("start_token", 50258)
    special = fields.pop("special", 105)  # The tokens from the start token to the timestamps.
    usual: dict[str, Any] = {"vocab_size": 51865, "mlp_width": 4 * width, "heads": width // 64}
    return WhisperConfig(
        width=width,
        encoder_layers=encoder_layers,
        layers=layers,
        end_token=start - 1,
        start_token=start,
        languages=("en", "de"),
        language_tokens=(start + 1, start + 2),
        task_tokens=(start + special - 4, start + special - 5),
        previous_token=start + special - 2,
        no_timestamps_token=start + special,
        **usual | fields,
    )


T5_SHAPES = {
    "t5-tiny": T5Config(TINY_VOCAB, 64, 128, layers=2, encoder_layers=2, heads=4, head_size=16),
    "t5-small": _t5(512, 1024, 8, 6),
    "t5-base": _t5(768, 2048, 12, 12),
    "t5-large": _t5(1024, 2816, 24, 16),
    "t5-xl": _t5(2048, 5120, 24, 32),
    "t5-xxl": _t5(4096, 10240, 24, 64),
}
LLAMA_TINY = LlamaConfig(TINY_VOCAB, 64, 128, layers=2, heads=4, kv_heads=2, head_size=16)
LLAMA_SHAPES = {
    "llama-tiny": LLAMA_TINY,
    "llama-135m": LlamaConfig(49152, 576, 1536, 30, heads=9, kv_heads=3, head_size=64, tied=True),
    "llama-1b": _llama3(2048, 8192, 16, 32, rope_factor=32, tied=True),
    "llama-8b": _llama3(4096, 14336, 32, 32, rope_factor=8),
    "llama-70b": _llama3(8192, 28672, 80, 64, rope_factor=8),
    "chinchilla-4b": _chinchilla(6144, 16384, 8, 48),
    "chinchilla-70b": _chinchilla(8192, 24576, 80, 64),
}
GPT2_SHAPES = {
    "gpt2-tiny": GPT2Config(TINY_VOCAB, 64, 128, layers=2, heads=4),
    "gpt2-small": GPT2Config(50257, 768, 3072, layers=12, heads=12),
}
# Bytes, ten special tokens, and the timestamps of a window of two seconds.
_TOY = {"vocab_size": 376, "start_token": 260, "special": 8, "frames": 200, "latest_start": 10}
WHISPER_SHAPES = {
    "whisper-tiny": _whisper(64, 2, 2, heads=4, mlp_width=128, context_length=128, **_TOY),
    "whisper-39m": _whisper(384, 4, 4),
    "whisper-small": _whisper(768, 12, 12),
    "whisper-large-v2": _whisper(1280, 32, 32),
    "distil-whisper-large-v2": _whisper(1280, 32, 2),
}
SHAPES: dict[str, Config] = {**T5_SHAPES, **LLAMA_SHAPES, **GPT2_SHAPES, **WHISPER_SHAPES}
