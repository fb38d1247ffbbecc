"""The Hugging Face checkpoints of T5 1.0, T5 v1.1 and Flan-T5."""

from collections.abc import Sequence
from typing import Any

from specjax.errors import InputError
from specjax.families.family import Family, register
from specjax.families.hf_config import HFConfig
from specjax.models import T5Config
from specjax.models.shapes import T5_SHAPES


def _read_config(raw: HFConfig) -> T5Config:
    raw = raw.renamed(
        hidden_size="d_model",
        num_attention_heads="num_heads",
        num_hidden_layers="num_layers",
        head_dim="d_kv",
    )
    projection = raw.typed("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    tied = raw.typed("tie_word_embeddings", True)
    start_token = raw.typed("decoder_start_token_id", 0)
    if not 0 <= start_token < raw.size("vocab_size"):
        raise InputError(f"decoder_start_token_id {start_token} is outside the vocabulary")
    return T5Config(
        vocab_size=raw.size("vocab_size"),
        width=raw.size("d_model"),
        mlp_width=raw.size("d_ff"),
        layers=raw.size("num_decoder_layers", raw.size("num_layers")),
        encoder_layers=raw.size("num_layers"),
        heads=raw.size("num_heads"),
        head_size=raw.size("d_kv"),
        tied=tied,
        scale_output=raw.typed("scale_decoder_outputs", tied),  # Newer configs always say tied.
        gated=raw.typed("is_gated_act", projection.startswith("gated-")),
        activation=raw.activation("dense_act_fn", activation),
        norm_epsilon=raw.number("layer_norm_epsilon", 1e-6),
        buckets=raw.size("relative_attention_num_buckets", 32),
        max_distance=raw.size("relative_attention_max_distance", 128),
        start_token=start_token,
    )


def _write_config(config: T5Config) -> dict[str, Any]:
    activation = {"gelu_tanh": "gelu_new"}.get(config.activation, config.activation)
    projection = "gated-" * config.gated + activation
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "d_ff": config.mlp_width,
        "num_decoder_layers": config.layers,
        "num_layers": config.encoder_layers,
        "num_heads": config.heads,
        "d_kv": config.head_size,
        "tie_word_embeddings": config.tied,
        "scale_decoder_outputs": config.scale_output,
        "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
        "is_gated_act": config.gated,
        "dense_act_fn": activation,
        "layer_norm_epsilon": config.norm_epsilon,
        "relative_attention_num_buckets": config.buckets,
        "relative_attention_max_distance": config.max_distance,
        "decoder_start_token_id": config.start_token,
        "pad_token_id": config.start_token,
    }


def _written_name(config: T5Config, names: Sequence[str]) -> str:
    return names[1] if config.gated and names[0].endswith(".wi.weight") else names[0]


def _attention(ours: str, theirs: str, kind: str) -> dict[str, str]:
    projections = ("query", "key", "value", "output")
    names = {f"{ours}.{name}": f"{theirs}.{kind}.{name[0]}" for name in projections}
    return names | {f"{ours}_norm": f"{theirs}.layer_norm"}


def _mlp(ours: str, theirs: str) -> dict[str, str | tuple[str, ...]]:
    dense = f"{theirs}.DenseReluDense"
    return {
        f"{ours}_norm": f"{theirs}.layer_norm",
        f"{ours}.gate": f"{dense}.wi_0",
        f"{ours}.up": (f"{dense}.wi", f"{dense}.wi_1"),  # The second is beside a gate.
        f"{ours}.down": f"{dense}.wo",
    }


T5 = register(
    Family(
        model_type="t5",
        config_class=T5Config,
        read_config=_read_config,
        write_config=_write_config,
        written_name=_written_name,
        tensor_names={
            # Tied tensors are saved once, under whichever of their names came first.
            "embedding": ("shared", "encoder.embed_tokens", "decoder.embed_tokens"),
            "encoder_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            **_attention(
                "encoder.{layer}.attention", "encoder.block.{layer}.layer.0", "SelfAttention"
            ),
            **_mlp("encoder.{layer}.mlp", "encoder.block.{layer}.layer.1"),
            "encoder_norm": "encoder.final_layer_norm",
            "decoder_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            **_attention(
                "blocks.{layer}.attention", "decoder.block.{layer}.layer.0", "SelfAttention"
            ),
            **_attention(
                "blocks.{layer}.cross", "decoder.block.{layer}.layer.1", "EncDecAttention"
            ),
            **_mlp("blocks.{layer}.mlp", "decoder.block.{layer}.layer.2"),
            "final_norm": "decoder.final_layer_norm",
            "head": "lm_head",
        },
        # The first T5 files hold this table, but the model never uses it.
        ignored_tensors=r"EncDecAttention\.relative_attention_bias",
        random_shapes=T5_SHAPES,
    )
)
