"""GPT-2's checkpoints."""

from typing import Any

from specjax.errors import InputError
from specjax.families.family import Family, register
from specjax.families.hf_config import HFConfig, activation_name
from specjax.models import GPT2Config
from specjax.models.shapes import GPT2_SHAPES


def _read_config(raw: HFConfig) -> GPT2Config:
    raw = raw.renamed(
        hidden_size="n_embd",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    )
    raw.require(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    width, heads = raw.size("n_embd"), raw.size("n_head")
    if width % heads:
        raise InputError(f"n_embd {width} cannot be shared among {heads} heads")
    return GPT2Config(
        vocab_size=raw.size("vocab_size"),
        width=width,
        mlp_width=raw.size("n_inner", 4 * width),
        layers=raw.size("n_layer"),
        heads=heads,
        context_length=raw.size("n_positions", 1024),
        tied=raw.typed("tie_word_embeddings", True),
        activation=raw.activation("activation_function", "gelu_new"),
        norm_epsilon=raw.number("layer_norm_epsilon", 1e-5),
    )


def _write_config(config: GPT2Config) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab_size,
        "n_embd": config.width,
        "n_inner": config.mlp_width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_positions": config.context_length,
        "tie_word_embeddings": config.tied,
        "activation_function": activation_name(config.activation),
        "layer_norm_epsilon": config.norm_epsilon,
    }


GPT2 = register(
    Family(
        model_type="gpt2",
        config_class=GPT2Config,
        read_config=_read_config,
        write_config=_write_config,
        tensor_names={
            "embedding": "transformer.wte",
            "positions": "transformer.wpe",
            "blocks.{layer}.attention_norm": "transformer.h.{layer}.ln_1",
            "blocks.{layer}.attention.query": "transformer.h.{layer}.attn.c_attn",
            "blocks.{layer}.attention.key": "transformer.h.{layer}.attn.c_attn",
            "blocks.{layer}.attention.value": "transformer.h.{layer}.attn.c_attn",
            "blocks.{layer}.attention.output": "transformer.h.{layer}.attn.c_proj",
            "blocks.{layer}.mlp_norm": "transformer.h.{layer}.ln_2",
            "blocks.{layer}.mlp.up": "transformer.h.{layer}.mlp.c_fc",
            "blocks.{layer}.mlp.down": "transformer.h.{layer}.mlp.c_proj",
            "final_norm": "transformer.ln_f",
            "head": "lm_head",
        },
        transposed_blocks=True,
        ignored_tensors=r"\.attn\.(masked_)?bias$",  # Older transformers saved the causal mask.
        random_shapes=GPT2_SHAPES,
    )
)
