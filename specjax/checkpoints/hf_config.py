"""Reads a Hugging Face config.json, in older and newer spellings, with transformers' defaults."""

import re
from collections.abc import Callable
from typing import Any

from specjax.errors import InputError
from specjax.models import Config, GPT2Config, LlamaConfig, RopeScaling, T5Config

Json = dict[str, Any]

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_KINDS: dict[str, type] = {
    **dict.fromkeys(
        ["hidden_act", "activation_function", "dense_act_fn", "feed_forward_proj"], str
    ),
    **dict.fromkeys(["rope_scaling", "rope_parameters"], dict),
    **dict.fromkeys(["max_window_layers", "decoder_start_token_id"], int),
    **dict.fromkeys(["tie_word_embeddings", "scale_decoder_outputs"], bool),
    "layer_types": list,
}


def parse_config(raw: Json) -> Config:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise InputError(
            f"the architecture {family!r} is not supported; specjax runs {', '.join(_FAMILIES)}"
        )
    if raw.get("quantization_config"):
        raise InputError("quantised checkpoints are not supported; use the original weights")
    if re.search(r"AutoModel(ForCausalLM|ForSeq2SeqLM)\b", str(raw.get("auto_map"))):
        raise InputError(
            "auto_map names model code of its own, which specjax never runs; if the model is a "
            f"plain {family}, delete that entry in a copy"
        )
    for name, kind in _KINDS.items():
        if raw.get(name) is not None and not isinstance(raw[name], kind):
            raise InputError(f"{name} must be of type {kind.__name__}, not {raw[name]!r}")
    # A null means the default, except that a null window means none.
    return _FAMILIES[family](
        {k: v for k, v in raw.items() if v is not None or k == "sliding_window"}
    )


def _size(raw: Json, name: str, default: int | None = None) -> int:
    value = default if raw.get(name) is None else raw[name]
    if type(value) is not int or value < 1:
        raise InputError(f"{name} must be a positive whole number, not {value!r}")
    return value


def _number(raw: Json, name: str, default: float | None = None) -> float:
    value = raw.get(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def _require(raw: Json, **supported: object) -> None:
    for name, value in supported.items():
        if raw.get(name) not in (None, value):
            raise InputError(f"{name} = {raw[name]!r} is not supported, only {value!r}")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _t5(raw: Json) -> T5Config:
    projection = raw.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    tied = raw.get("tie_word_embeddings") is not False
    start_token = raw.get("decoder_start_token_id", 0)
    if not 0 <= start_token < _size(raw, "vocab_size"):
        raise InputError(f"decoder_start_token_id {start_token} is outside the vocabulary")
    return T5Config(
        vocab_size=_size(raw, "vocab_size"),
        width=_size(raw, "d_model"),
        mlp_width=_size(raw, "d_ff"),
        layers=_size(raw, "num_decoder_layers", raw.get("num_layers")),
        encoder_layers=_size(raw, "num_layers"),
        heads=_size(raw, "num_heads"),
        head_size=_size(raw, "d_kv"),
        tied=tied,
        scale_output=raw.get("scale_decoder_outputs", tied),  # Newer configs always say tied.
        gated=projection.startswith("gated-"),
        activation=_activation(raw.get("dense_act_fn", activation)),
        norm_epsilon=_number(raw, "layer_norm_epsilon", 1e-6),
        buckets=_size(raw, "relative_attention_num_buckets", 32),
        max_distance=_size(raw, "relative_attention_max_distance", 128),
        start_token=start_token,
    )


def _rope(raw: Json) -> tuple[float, RopeScaling | None]:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    for place in (raw, rope):
        _require(place, partial_rotary_factor=1, rope_interleaved=False)
    theta = _number(rope, "rope_theta", raw.get("rope_theta", 10_000.0))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return theta, None
    if kind == "linear":
        return theta, RopeScaling("linear", _number(rope, "factor"))
    if kind == "llama3":
        factor, low, high = (
            _number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor")
        )
        original = _size(rope, "original_max_position_embeddings")
        return theta, RopeScaling("llama3", factor, low, high, original)
    raise InputError(f"the RoPE scaling {kind!r} is not supported, only llama3 and linear")


def _window(raw: Json, layers: int) -> tuple[int | None, tuple[int, ...] | None]:
    family = raw["model_type"]
    windowed = family == "mistral" or (family == "qwen2" and raw.get("use_sliding_window"))
    if not windowed or raw.get("sliding_window", 4096) is None:
        return None, None
    window = _size(raw, "sliding_window", 4096)
    if kinds := raw.get("layer_types"):
        return window, tuple(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
    if family == "mistral":
        return window, None
    return window, tuple(range(raw.get("max_window_layers", 28), layers))


def _llama(raw: Json) -> LlamaConfig:
    width, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads, layers = _size(raw, "num_key_value_heads", heads), _size(raw, "num_hidden_layers")
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    if (head_size := _size(raw, "head_dim", width // heads)) % 2:
        raise InputError(f"RoPE turns pairs, so it cannot have heads of size {head_size}")
    for kind in raw.get("layer_types", ()):
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"the layer type {kind!r} is not supported")
    _require(raw, is_causal=True)
    theta, scaling = _rope(raw)
    window, windowed_layers = _window(raw, layers)
    attention_bias = bool(raw.get("attention_bias"))
    return LlamaConfig(
        vocab_size=_size(raw, "vocab_size"),
        width=width,
        mlp_width=_size(raw, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=_size(raw, "max_position_embeddings", 2048),
        tied=bool(raw.get("tie_word_embeddings")),
        activation=_activation(raw.get("hidden_act", "silu")),
        norm_epsilon=_number(raw, "rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
        qkv_bias=attention_bias or raw["model_type"] == "qwen2",
        output_bias=attention_bias,
        mlp_bias=bool(raw.get("mlp_bias")),
        window=window,
        windowed_layers=windowed_layers,
    )


def _gpt2(raw: Json) -> GPT2Config:
    _require(
        raw,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
    )
    width = _size(raw, "n_embd")
    if width % _size(raw, "n_head"):
        raise InputError(f"n_embd {width} cannot be shared among {raw['n_head']} heads")
    return GPT2Config(
        vocab_size=_size(raw, "vocab_size"),
        width=width,
        mlp_width=_size(raw, "n_inner", 4 * width),
        layers=_size(raw, "n_layer"),
        heads=_size(raw, "n_head"),
        context_length=_size(raw, "n_positions", 1024),
        tied=raw.get("tie_word_embeddings") is not False,
        activation=_activation(raw.get("activation_function", "gelu_new")),
        norm_epsilon=_number(raw, "layer_norm_epsilon", 1e-5),
    )


_FAMILIES: dict[str, Callable[[Json], Config]] = {
    "t5": _t5,
    "llama": _llama,
    "qwen2": _llama,
    "mistral": _llama,
    "gpt2": _gpt2,
}
