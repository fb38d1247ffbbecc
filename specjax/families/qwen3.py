"""Qwen3: Llama with a norm on each head's queries and keys."""

import dataclasses
import functools

from jax.typing import DTypeLike

from specjax.families.family import register
from specjax.families.hf_config import HFConfig
from specjax.families.llama import HEAD_NORMS, LLAMA, read_shared, with_qwen_window, write_shared
from specjax.models import Llama, LlamaConfig, Norm
from specjax.models.shapes import TINY_VOCAB


@dataclasses.dataclass(frozen=True)
class Qwen3Config(LlamaConfig):
    def build(self, dtype: DTypeLike) -> Llama:
        return Llama(self, dtype, head_norm=lambda size: Norm(size, self.norm_epsilon))


def _read(raw: HFConfig) -> Qwen3Config:
    config = read_shared(raw.with_defaults(head_dim=128), kv_heads=32, context_length=32_768)
    bias = raw.typed("attention_bias", False)
    config = dataclasses.replace(config, qkv_bias=bias, output_bias=bias)
    return Qwen3Config(**vars(with_qwen_window(config, raw)))


_published = functools.partial(
    Qwen3Config,
    vocab_size=151_936,
    layers=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    context_length=40_960,
    norm_epsilon=1e-6,
    rope_theta=1e6,
)
QWEN3 = register(
    dataclasses.replace(
        LLAMA,
        model_type="qwen3",
        config_class=Qwen3Config,
        read_config=_read,
        write_config=lambda config: write_shared(config, "qwen3", "Qwen3"),
        tensor_names={**LLAMA.tensor_names, **HEAD_NORMS},
        random_shapes={
            "qwen3-tiny": Qwen3Config(
                TINY_VOCAB, 64, 128, layers=2, heads=4, kv_heads=2, head_size=32
            ),
            "qwen3-0.6b": _published(width=1024, mlp_width=3072, layers=28, heads=16, tied=True),
            "qwen3-4b": _published(width=2560, mlp_width=9728, tied=True),
            "qwen3-8b": _published(width=4096, mlp_width=12_288),
        },
    )
)
