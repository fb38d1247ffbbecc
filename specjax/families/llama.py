"""Llama's checkpoints, and those of Qwen2 and Mistral, which are options of the same module."""

import dataclasses
from typing import Any

from specjax.errors import InputError
from specjax.families.family import Family, register
from specjax.families.hf_config import HFConfig, activation_name
from specjax.families.rope import read_rope, written_rope
from specjax.models import LlamaConfig
from specjax.models.shapes import LLAMA_SHAPES
from specjax.options.fields import check_whole


def read_shared(
    raw: HFConfig, kv_heads: int | None, context_length: int, rotary_fraction: float = 1.0
) -> LlamaConfig:
    """Reads what all families like Llama share. The next two arguments are a family's defaults."""
    width, heads = raw.size("hidden_size"), raw.size("num_attention_heads")
    default = min(kv_heads or heads, heads)  # It holds for an absent field, but not a null one.
    kv_heads = raw.size("num_key_value_heads", heads if "num_key_value_heads" in raw else default)
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_size = raw.size("head_dim", width // heads)
    if (rotated := int(head_size * rotary_fraction)) % 2 or not 0 < rotated <= head_size:
        raise InputError(
            f"RoPE cannot rotate {rotated} numbers, in pairs, of heads of size {head_size}"
        )
    layers, kinds = raw.size("num_hidden_layers"), raw.typed("layer_types", list[str]())
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"the layer type {kind!r} is not supported")
    if kinds and len(kinds) != layers:
        raise InputError(f"layer_types has {len(kinds)} entries, for {layers} layers")
    context_length = raw.size("max_position_embeddings", context_length)
    theta, scaling = read_rope(raw, context_length)
    if scaling and scaling.kind == "yarn":
        context_length = max(context_length, int(scaling.factor * scaling.original_context))
    if scaling and scaling.kind == "longrope":
        if len(scaling.divisors) != rotated // 2:
            raise InputError(f"short_factor must have {rotated // 2} entries")
        # Past this length every position is rotated anew, which no KV cache can follow.
        context_length = min(context_length, scaling.original_context)
    mask_token = raw.get("pard_token")
    if mask_token is not None:
        check_whole("pard_token", mask_token, 0, raw.size("vocab_size") - 1)
    return LlamaConfig(
        vocab_size=raw.size("vocab_size"),
        width=width,
        mlp_width=raw.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=context_length,
        tied=raw.typed("tie_word_embeddings", False),
        activation=raw.activation("hidden_act", "silu"),
        norm_epsilon=raw.number("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
        rotary_fraction=rotary_fraction,
        mask_token=mask_token,
    )


def write_shared(config: LlamaConfig, model_type: str, name: str) -> dict[str, Any]:
    """Inverts `read_shared` and `with_window`, for the architecture `name` + ForCausalLM."""
    c = config.canonical()
    longest, scaling = c.context_length, c.rope_scaling
    if scaling and scaling.kind == "longrope" and longest == scaling.original_context:
        longest = max(longest, round(scaling.factor * longest))  # Others can go on past ours.
    raw = written_rope(c.rope_theta, c.rope_scaling) | {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "vocab_size": c.vocab_size,
        "hidden_size": c.width,
        "intermediate_size": c.mlp_width,
        "num_hidden_layers": c.layers,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "max_position_embeddings": longest,
        "tie_word_embeddings": c.tied,
        "hidden_act": activation_name(c.activation),
        "rms_norm_eps": c.norm_epsilon,
        "attention_bias": c.output_bias,
        "mlp_bias": c.mlp_bias,
        "sliding_window": c.window,
        "use_sliding_window": bool(c.window),
    }
    if c.window:
        kinds = ("full_attention", "sliding_attention")
        raw["layer_types"] = [kinds[c.has_window(layer)] for layer in range(c.layers)]
    return raw | ({} if c.mask_token is None else {"pard_token": c.mask_token})


def _write_mistral(config: LlamaConfig) -> dict[str, Any]:
    raw = write_shared(config, "mistral", "Mistral")
    if "full_attention" not in raw.get("layer_types", ()):  # With any, it would be a Ministral.
        raw.pop("layer_types", None)
    return raw


def _read_llama(raw: HFConfig) -> LlamaConfig:
    config = read_shared(raw, kv_heads=None, context_length=2048)
    # transformers applies a Llama's window to its cache but not to its prompt, so there is no one
    # model to match. A family that builds on this reader decides for itself.
    if raw.get("model_type") == "llama" and raw.typed("use_sliding_window", True):
        window = raw.size("sliding_window", config.context_length)
        if window < config.context_length:
            raise InputError(
                f"a llama has no sliding_window, but this one sets {window}; in a copy, delete "
                "that entry, or set model_type to mistral to apply it"
            )
    return with_biases(config, raw)


def with_biases(config: LlamaConfig, raw: HFConfig) -> LlamaConfig:
    bias, mlp_bias = bool(raw.get("attention_bias")), bool(raw.get("mlp_bias"))
    return dataclasses.replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)


def _read_qwen2(raw: HFConfig) -> LlamaConfig:
    config = read_shared(raw, kv_heads=32, context_length=32_768)
    return with_qwen_window(dataclasses.replace(config, qkv_bias=True), raw)


def with_qwen_window(config: LlamaConfig, raw: HFConfig) -> LlamaConfig:
    layers = tuple(range(raw.typed("max_window_layers", 28), config.layers))
    return with_window(config, raw, layers) if raw.get("use_sliding_window") else config


def _read_mistral(raw: HFConfig) -> LlamaConfig:
    return with_window(read_shared(raw, kv_heads=8, context_length=131_072), raw, layers=None)


def with_window(config: LlamaConfig, raw: HFConfig, layers: tuple[int, ...] | None) -> LlamaConfig:
    """Adds the sliding window to the layers that `layer_types` names, or else to `layers`."""
    if raw.get("sliding_window", 4096) is None:  # Here a null means no window, not the default.
        return config
    if kinds := raw.get("layer_types"):
        layers = tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    window = raw.size("sliding_window", 4096)
    return dataclasses.replace(config, window=window, windowed_layers=layers)


HEAD_NORMS = {
    "blocks.{layer}.attention.query_norm": "model.layers.{layer}.self_attn.q_norm",
    "blocks.{layer}.attention.key_norm": "model.layers.{layer}.self_attn.k_norm",
}
LLAMA = register(
    Family(
        model_type="llama",
        config_class=LlamaConfig,
        read_config=_read_llama,
        tensor_names={
            "embedding": "model.embed_tokens",
            "blocks.{layer}.attention_norm": "model.layers.{layer}.input_layernorm",
            "blocks.{layer}.attention.query": "model.layers.{layer}.self_attn.q_proj",
            "blocks.{layer}.attention.key": "model.layers.{layer}.self_attn.k_proj",
            "blocks.{layer}.attention.value": "model.layers.{layer}.self_attn.v_proj",
            "blocks.{layer}.attention.output": "model.layers.{layer}.self_attn.o_proj",
            "blocks.{layer}.mlp_norm": "model.layers.{layer}.post_attention_layernorm",
            "blocks.{layer}.mlp.gate": "model.layers.{layer}.mlp.gate_proj",
            "blocks.{layer}.mlp.up": "model.layers.{layer}.mlp.up_proj",
            "blocks.{layer}.mlp.down": "model.layers.{layer}.mlp.down_proj",
            "final_norm": "model.norm",
            "head": "lm_head",
        },
        ignored_tensors=r"rotary_emb\.inv_freq$",  # Older transformers saved this buffer.
        random_shapes=LLAMA_SHAPES,
        write_config=lambda config: write_shared(config, "llama", "Llama"),
    )
)
QWEN2 = register(
    dataclasses.replace(
        LLAMA,
        model_type="qwen2",
        read_config=_read_qwen2,
        write_config=lambda config: write_shared(config, "qwen2", "Qwen2"),
    )
)
MISTRAL = register(
    dataclasses.replace(
        LLAMA,
        model_type="mistral",
        read_config=_read_mistral,
        write_config=_write_mistral,
    )
)
