"""The configs of well-known models, which the built-in families offer as `random:SHAPE`."""

from specjax.models.config import Config
from specjax.models.gpt2 import GPT2Config
from specjax.models.llama import LlamaConfig
from specjax.models.positions import RopeScaling
from specjax.models.t5 import T5Config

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
SHAPES: dict[str, Config] = {**T5_SHAPES, **LLAMA_SHAPES, **GPT2_SHAPES}
