"""Phi-3: Llama with fused matrices, and RoPE on the first part of each head."""

import dataclasses
from typing import Any

from specjax.families.family import register
from specjax.families.hf_config import HFConfig
from specjax.families.llama import LLAMA, read_shared, with_window, write_shared
from specjax.families.rope import kind_of, rope_section
from specjax.models import LlamaConfig
from specjax.models.shapes import LLAMA_TINY

_LAYER = "model.layers.{layer}"
_FUSED = {
    **{f"attention.{part}": "self_attn.qkv_proj" for part in ("query", "key", "value")},
    **{f"mlp.{part}": "mlp.gate_up_proj" for part in ("gate", "up")},
}


def _read(raw: HFConfig) -> LlamaConfig:
    raw = raw.with_defaults(
        rms_norm_eps=1e-5, original_max_position_embeddings=4096, sliding_window=None
    )
    rope, name = rope_section(raw), "partial_rotary_factor"
    fraction = rope.number(name, raw.number(name, 1))
    if kind_of(rope) in ("su", "yarn"):  # Its older names.
        rope["rope_type"] = "longrope"
    raw = HFConfig(raw | {name: 1, "rope_scaling": None, "rope_parameters": rope | {name: 1}})
    config = read_shared(raw, kv_heads=None, context_length=4096, rotary_fraction=fraction)
    return with_window(config, raw, layers=None)


def _write(config: LlamaConfig) -> dict[str, Any]:
    raw, scaling = write_shared(config, "phi3", "Phi3"), config.rope_scaling
    raw.pop("layer_types", None)  # transformers would give every layer the window.
    original = scaling.original_context if scaling else config.context_length
    return raw | {
        "partial_rotary_factor": config.rotary_fraction,
        "original_max_position_embeddings": original,
    }


PHI3 = register(
    dataclasses.replace(
        LLAMA,
        model_type="phi3",
        read_config=_read,
        write_config=_write,
        tensor_names={
            **LLAMA.tensor_names,
            **{f"blocks.{{layer}}.{ours}": f"{_LAYER}.{theirs}" for ours, theirs in _FUSED.items()},
        },
        allows_auto_map=True,
        random_shapes={"phi3-tiny": dataclasses.replace(LLAMA_TINY, rotary_fraction=0.5)},
    )
)
