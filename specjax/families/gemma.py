"""Gemma 2, and Gemma 3's language model, alone or in a multimodal checkpoint."""

import dataclasses
from typing import Any

from specjax.families.family import register
from specjax.families.hf_config import HFConfig
from specjax.families.llama import HEAD_NORMS, LLAMA, read_shared, with_window, write_shared
from specjax.models.gemma import GemmaConfig
from specjax.models.shapes import TINY_VOCAB
from specjax.system.digests import canonical

# Published configs leave out the fields that are at these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


def _read_gemma(raw: HFConfig, context_length: int, period: int, **own: Any) -> GemmaConfig:
    """The last of every `period` layers has no window."""
    raw = raw.with_defaults(**_DEFAULTS)
    raw.require(use_bidirectional_attention=False)
    config = read_shared(HFConfig(raw | {"hidden_act": None}), 4, context_length)
    windowed = tuple(layer for layer in range(config.layers) if (layer + 1) % period)
    for ours, theirs in (("score", "attn_logit"), ("logit", "final_logit")):
        if raw.get(name := f"{theirs}_softcapping") is not None:
            own[f"{ours}_cap"] = raw.number(name)
    own["qkv_bias"] = own["output_bias"] = raw.typed("attention_bias", False)
    own["activation"] = raw.activation("hidden_activation", "gelu_pytorch_tanh")
    own["score_divisor"] = raw.number("query_pre_attn_scalar", 256)
    return GemmaConfig(**vars(with_window(config, raw, windowed)) | own)


def _read_gemma2(raw: HFConfig) -> GemmaConfig:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return _read_gemma(raw.with_defaults(vocab_size=256_000, **caps), 8192, period=2)


def _read_gemma3_text(raw: HFConfig) -> GemmaConfig:
    raw = raw.with_defaults(vocab_size=262_208, rope_theta=1e6)
    raw.require(attn_logit_softcapping=None)  # transformers reads it, and then does not apply it.
    by_type = HFConfig(raw.typed("rope_parameters", {}))
    full, local = (HFConfig(by_type.typed(f"{one}_attention", {})) for one in ("full", "sliding"))
    local.require(rope_type="default", partial_rotary_factor=1)
    theta = local.number("rope_theta", raw.number("rope_local_base_freq", 10_000))
    rope = {"rope_scaling": None, "rope_parameters": full | raw.typed("rope_scaling", {})}
    period = raw.size("sliding_window_pattern", 6)
    return _read_gemma(HFConfig(raw | rope), 131_072, period, head_norms=True, local_theta=theta)


def _read_gemma3(raw: HFConfig) -> GemmaConfig:
    text = HFConfig(raw.typed("text_config", {}))
    text.require(final_logit_softcapping=None)  # Likewise, for a multimodal model.
    text["tie_word_embeddings"] = raw.typed("tie_word_embeddings", True)
    return _read_gemma3_text(text)


def _write_gemma(config: GemmaConfig, model_type: str, name: str) -> dict[str, Any]:
    raw = {"layer_types": ["full_attention"] * config.layers} | write_shared(
        config, model_type, name
    )
    raw["hidden_activation"] = raw.pop("hidden_act")
    return raw | {
        "sliding_window": config.window or config.context_length,
        "query_pre_attn_scalar": canonical(config.score_divisor),
        "attn_logit_softcapping": config.score_cap,
        "final_logit_softcapping": config.logit_cap,
        **({"rope_local_base_freq": config.local_theta} if config.local_theta else {}),
    }


_NAMES: dict[str, Any] = {
    **LLAMA.tensor_names,
    **HEAD_NORMS,
    "blocks.{layer}.attention.output_norm": "model.layers.{layer}.post_attention_layernorm",
    "blocks.{layer}.mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm",
    "blocks.{layer}.mlp.output_norm": "model.layers.{layer}.post_feedforward_layernorm",
}
_TINY = GemmaConfig(
    *(TINY_VOCAB, 64, 128),
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=16,
    activation="gelu_tanh",
    window=5,
    windowed_layers=(0,),
    score_divisor=12.0,
)
GEMMA2 = register(
    dataclasses.replace(
        LLAMA,
        model_type="gemma2",
        config_class=GemmaConfig,
        read_config=_read_gemma2,
        write_config=lambda config: _write_gemma(config, "gemma2", "Gemma2"),
        tensor_names=_NAMES,
        norm_offset=1.0,
        random_shapes={
            "gemma2-tiny": dataclasses.replace(_TINY, score_cap=2.0, logit_cap=4.0),
            "gemma3-tiny": dataclasses.replace(_TINY, head_norms=True, local_theta=100.0),
        },
    )
)
GEMMA3_TEXT = register(
    dataclasses.replace(
        GEMMA2,
        model_type="gemma3_text",
        read_config=_read_gemma3_text,
        write_config=lambda config: _write_gemma(config, "gemma3_text", "Gemma3"),
    )
)
GEMMA3 = register(
    dataclasses.replace(
        GEMMA2,
        model_type="gemma3",
        read_config=_read_gemma3,
        write_config=None,
        # transformers has put `language_model` both before `model` and after it.
        tensor_names={
            ours: (f"language_model.{theirs}", theirs.replace("model.", "language_model.", 1))
            for ours, theirs in _NAMES.items()
        },
        ignored_tensors=r"vision_tower\.|multi_modal_projector\.",
    )
)
