"""SmolLM3: Llama, with no position encoding in every fourth layer."""

import dataclasses
from typing import Any

from specjax.errors import InputError
from specjax.families.family import register
from specjax.families.hf_config import HFConfig
from specjax.families.llama import LLAMA, read_shared, with_biases, with_window, write_shared
from specjax.models import LlamaConfig
from specjax.models.shapes import LLAMA_TINY


def _read(raw: HFConfig) -> LlamaConfig:
    raw = raw.with_defaults(tie_word_embeddings=True, rope_theta=2e6, sliding_window=None)
    config = with_biases(read_shared(raw, kv_heads=4, context_length=32_768), raw)
    interval, layers = raw.size("no_rope_layer_interval", 4), range(config.layers)
    # Despite its name, this list is true for the layers that have RoPE.
    rotates = raw.typed("no_rope_layers", [(layer + 1) % interval for layer in layers])
    if len(rotates) < config.layers:
        raise InputError(f"no_rope_layers has {len(rotates)} entries, for {config.layers} layers")
    unrotated = tuple(layer for layer in layers if not rotates[layer])
    config = dataclasses.replace(config, unrotated_layers=unrotated)
    return with_window(config, raw, unrotated if raw.get("use_sliding_window") else ())


def _write(config: LlamaConfig) -> dict[str, Any]:
    rotates = [int(layer not in config.unrotated_layers) for layer in range(config.layers)]
    return write_shared(config, "smollm3", "SmolLM3") | {"no_rope_layers": rotates}


SMOLLM3 = register(
    dataclasses.replace(
        LLAMA,
        model_type="smollm3",
        read_config=_read,
        write_config=_write,
        random_shapes={"smollm3-tiny": dataclasses.replace(LLAMA_TINY, unrotated_layers=(1,))},
    )
)
