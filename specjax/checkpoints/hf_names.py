"""Where each of our weights lies in a Hugging Face checkpoint."""

import dataclasses
import re

from specjax.models import Config, GPT2Config, LlamaConfig, T5Config

HEAD = "lm_head.weight"
# Tied tensors are saved once, under whichever of their names came first.
EMBEDDINGS = (
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "embed_tokens.weight",
    "wte.weight",
)
# Buffers that older transformers saved, and a table that the first T5 files hold but never use.
UNUSED = re.compile(
    r".*(rotary_emb\.inv_freq|\.attn\.(masked_)?bias|EncDecAttention\.relative_attention_bias.*)"
)


@dataclasses.dataclass(frozen=True)
class Stored:
    name: str
    transposed: bool = False  # GPT-2 stores [in, out].
    third: int | None = None  # GPT-2 stores queries, keys and values as one.


def canonical(name: str) -> str:
    """A tensor's name without the prefix that only some model classes add."""
    return name.removeprefix("model.").removeprefix("transformer.")


def stored_as(config: Config, path: str) -> Stored:
    """`path` is ours, such as `blocks.3.attention.query.weight`; not an embedding or the head."""
    module, _, leaf = path.rpartition(".")
    stack, layer, part = [*module.split(".", 2), "", ""][:3]
    if isinstance(config, T5Config):
        return Stored(f"{_t5(config, stack, layer, part)}.{leaf}")
    if isinstance(config, LlamaConfig):
        return Stored(f"layers.{layer}.{_LLAMA[part]}.{leaf}" if part else f"norm.{leaf}")
    assert isinstance(config, GPT2Config)
    if not part:
        return Stored(f"{'wpe' if stack == 'positions' else 'ln_f'}.{leaf}")
    third = _GPT2_FUSED.index(part) if part in _GPT2_FUSED else None
    name = _GPT2[part] if third is None else "attn.c_attn"
    return Stored(f"h.{layer}.{name}.{leaf}", transposed=True, third=third)


_LLAMA = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
_GPT2_FUSED = ("attention.query", "attention.key", "attention.value")
_GPT2 = {
    "attention_norm": "ln_1",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_T5_OUTSIDE_BLOCKS = {
    "encoder_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "decoder_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "encoder_norm": "encoder.final_layer_norm",
    "final_norm": "decoder.final_layer_norm",
}


def _t5(config: T5Config, stack: str, layer: str, part: str) -> str:
    if not part:
        return _T5_OUTSIDE_BLOCKS[stack]
    sublayer, _, piece = part.replace("_", ".").partition(".")
    encoder = stack == "encoder"
    index = {"attention": 0, "cross": 1, "mlp": 1 if encoder else 2}[sublayer]
    if piece == "norm":
        name = "layer_norm"
    elif sublayer == "mlp":
        up = "wi_1" if config.gated else "wi"
        name = "DenseReluDense." + {"gate": "wi_0", "up": up, "down": "wo"}[piece]
    else:
        name = f"{'EncDec' if sublayer == 'cross' else 'Self'}Attention.{piece[0]}"
    return f"{'encoder' if encoder else 'decoder'}.block.{layer}.layer.{index}.{name}"
