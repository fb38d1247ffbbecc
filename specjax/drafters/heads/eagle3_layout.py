"""EAGLE-3's checkpoints: the original ones, SpecForge's, DeepSpec's and those of speculators."""

from collections.abc import Mapping
from typing import Any

from specjax.drafters.heads import layouts
from specjax.drafters.heads.layouts import Tensors
from specjax.drafters.heads.method import PublishedLayout, TargetTables
from specjax.errors import InputError
from specjax.families import HFConfig
from specjax.models import Config

DEPTH = 7  # The steps that its makers unroll in training.


def _read_config(content: Mapping[str, Any], target: Config) -> dict[str, Any] | None:
    raw, kind = HFConfig(content), layouts.kind_of(content)
    is_nested = "speculators_model_type" in raw
    # The original calls itself a plain Llama.
    if not ("eagle3" in kind or (not is_nested and "draft_vocab_size" in raw and "llama" in kind)):
        return None
    # SpecForge's layers are Llama's even for a Qwen3, so elsewhere only the tensors can tell.
    layer = HFConfig(raw.typed("transformer_layer_config", {}))
    decoder = layouts.read_decoder(raw, has_head_norms=layer.get("model_type") == "qwen3")
    fields = layouts.read_fields(raw, target, decoder)
    inner, name = HFConfig(raw.typed("eagle_config", {})), "eagle_aux_hidden_state_layer_ids"
    inner.require(use_aux_hidden_state=True)
    taps = (
        layouts.read_taps(raw, name, target, 0)
        or layouts.read_taps(inner, name, target, 1)
        or layouts.read_taps(raw, "target_layer_ids", target, 1)
    )
    if not taps and target.layers < 3:
        raise InputError("this drafter was made for another target, which has more layers")
    joint, each = raw.typed("norm_before_fc", False), raw.typed("fc_norm", False)
    options = layouts.shared_options(target, decoder) | {
        "tap_norm": "joint" if joint else "each" if each else "none",
        # Where speculators' files omit it, vLLM takes it to be true.
        "norm_before_residual": raw.typed("norm_before_residual", is_nested),
        "norm_output": raw.typed("norm_output", False),
    }
    if not is_nested and len(fields["vocabulary"]) < target.vocab_size:
        options["own_head"] = True  # Only speculators trains with the rows of the target's.
    return fields | {
        "hidden_layers": taps or (2, target.layers // 2, target.layers - 3),
        "depth": raw.size("ttt_length", DEPTH),
        "options": tuple(options.items()),
    }


def _tensor_names(path: str) -> tuple[str, ...]:
    name = layouts.tensor_name(path)
    name = f"layers.0.{name}" if path.startswith("hidden_norm.") else name
    return name, name.replace("layers.0.", "midlayer.")


def _write(heads: Any, weights: Tensors, target: TargetTables) -> tuple[dict[str, Any], Tensors]:
    """Writes the layout of speculators, which vLLM reads."""
    config = heads.config
    raw = layouts.speculators_config(config, "eagle3", heads.decoder, target) | {
        "architectures": ["Eagle3DraftModel"],
        "eagle_aux_hidden_state_layer_ids": layouts.written_taps(config),
        "norm_before_residual": heads.norm_before_residual,
        "norm_before_fc": heads.taps_norm is not None,
        "fc_norm": len(heads.tap_norms) > 0,
        "norm_output": heads.norm_output,
    }
    tensors = layouts.written_vocabulary(config, target, layouts.written_tensors(weights))
    tensors["layers.0.hidden_norm.weight"] = tensors.pop("hidden_norm.weight")
    if heads.embedding is None:
        tensors["embed_tokens.weight"] = target.embedding()
    return raw, tensors


LAYOUT = PublishedLayout(_read_config, _tensor_names, layouts.read_tensors, layouts.IGNORED, _write)
