"""DFlash's and DSpark's checkpoints: z-lab's, SpecForge's, DeepSpec's and those of speculators."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from specjax.drafters.heads import layouts
from specjax.drafters.heads.layouts import Tensors
from specjax.drafters.heads.method import PublishedLayout, TargetTables
from specjax.errors import InputError
from specjax.families import HFConfig
from specjax.models import Config
from specjax.models.heads import HeadsConfig


def _read_config(content: Mapping[str, Any], target: Config) -> dict[str, Any] | None:
    kind = layouts.kind_of(content)
    if not ("dflash" in kind or "dspark" in kind or "dflash_config" in content):
        return None
    raw = HFConfig({**content, **HFConfig(content).typed("dflash_config", {})})
    if "dflash2" in kind:
        raise InputError("DFlash 2's convolutions and selector are not supported; DFlash is")
    raw.require(markov_head_type="vanilla")
    decoder = layouts.read_decoder(raw, has_head_norms=True)
    fields = layouts.read_fields(raw, target, decoder)
    raw.require(use_swa=bool(decoder.window), swa_window_size=decoder.window)
    size = raw.size("block_size", 8 if "speculators_model_type" in raw else 16)
    is_dspark = "dspark" in kind or raw.get("projector_type") == "dspark"
    from_anchor = raw.typed("sample_from_anchor", raw.typed("shift_label", is_dspark))
    if (depth := size if from_anchor else size - 1) < 1:
        raise InputError(f"a block_size of {size} drafts nothing")
    if decoder.window and decoder.window < size:
        raise InputError(f"a block_size of {size} is wider than the sliding window")
    if raw.get("mask_token_id") is None:
        raise InputError("mask_token_id is missing")
    rank, cap = raw.typed("markov_rank", 0), "final_logit_softcapping"
    options = layouts.shared_options(target, decoder) | {
        "tap_norm": "none",
        "mask_token": raw["mask_token_id"],
        "sample_from_anchor": from_anchor,
        "markov_rank": rank,
        # The tensor's shape says whether it reads the Markov embedding too.
        "confidence_inputs": decoder.width + rank if raw.get("enable_confidence_head") else 0,
        "causal": _causality(raw),
        "embedding_scale": raw.number("input_embedding_scale", 1),
        "logit_scale": raw.number("output_multiplier", 1),
        "logit_cap": raw.number(cap) if raw.get(cap) else None,
    }
    taps = (
        layouts.read_taps(raw, "aux_hidden_state_layer_ids", target, 0)
        or layouts.read_taps(raw, "target_layer_ids", target, 1)
        or _default_taps(target.layers, decoder.layers)
    )
    return fields | {"hidden_layers": taps, "depth": depth, "options": tuple(options.items())}


def _causality(raw: HFConfig) -> bool | None:
    """Returns whether every layer's block is causal, or None if just the windowed ones' are."""
    if raw.get("sliding_window_non_causal"):
        return False
    given = [raw[name] for name in ("is_causal", "causal") if raw.get(name) is not None]
    return bool(given[0]) if given else None


def _default_taps(target_layers: int, layers: int) -> tuple[int, ...]:
    """One for each of the drafter's layers, evenly spaced."""
    spaced = np.linspace(1, target_layers - 3, layers) if layers > 1 else [target_layers // 2]
    return tuple(1 + round(one) for one in spaced)


def _read_tensors(config: HeadsConfig, tensors: Mapping[str, Any]) -> HeadsConfig:
    config = layouts.read_tensors(config, tensors)
    options = dict[str, Any](config.options)
    if (head := tensors.get("confidence_head.proj.weight")) is None:
        return config
    assert config.decoder is not None
    width = config.decoder.width  # Any other shape than these two is refused later.
    options["confidence_inputs"] = width + (options["markov_rank"] if head.shape[-1] > width else 0)
    return dataclasses.replace(config, options=tuple(options.items()))


def _write(heads: Any, weights: Tensors, target: TargetTables) -> tuple[dict[str, Any], Tensors]:
    """Writes z-lab's layout or, for what that cannot hold, the one of speculators."""
    config = heads.config
    if config.target.is_encoder_decoder:
        raise InputError("no other engine runs DFlash for an encoder-decoder, so it has no layout")
    taps, tensors = layouts.written_taps(config), layouts.written_tensors(weights)
    scales = {
        "input_embedding_scale": heads.embedding_scale,
        "output_multiplier": heads.logit_scale,
        "final_logit_softcapping": heads.logit_cap,
    }
    scales = {name: value for name, value in scales.items() if value not in (None, 1)}
    if heads.taps_norm is not None or len(heads.tap_norms):
        raise InputError("no layout of DFlash has a norm on the taps; train without tap_norm")
    own = (heads.embedding, heads.head, heads.markov_head, heads.confidence_head)
    if heads.first_slot and all(one is None for one in own):
        inner = {"mask_token_id": heads.mask_token, "target_layer_ids": [tap - 1 for tap in taps]}
        raw = layouts.written_decoder(heads.decoder) | layouts.about_target(config)
        raw |= {"architectures": ["DFlashDraftModel"], "block_size": heads.block_size}
        causal = {} if heads.causal is None else {"is_causal": heads.causal}
        return raw | causal | {"dflash_config": inner | scales}, tensors
    if scales or heads.causal:
        raise InputError("no layout has both these heads' own tables and their scales or causality")
    is_dspark = heads.markov_head is not None or heads.confidence_head is not None
    raw = layouts.speculators_config(
        config, "dspark" if is_dspark else "dflash", heads.decoder, target
    ) | {
        "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
        "aux_hidden_state_layer_ids": taps,
        "block_size": heads.block_size,
        "mask_token_id": heads.mask_token,
        "sample_from_anchor": not heads.first_slot,
        "sliding_window_non_causal": heads.causal is False,
    }
    if is_dspark:
        inputs = 0 if heads.confidence_head is None else heads.confidence_head.inputs
        raw["markov_rank"] = 0 if heads.markov_head is None else heads.markov_head.inputs
        raw["markov_head_type"], raw["enable_confidence_head"] = "vanilla", inputs > 0
        raw["confidence_head_with_markov"] = inputs > heads.decoder.width
    return raw, layouts.written_vocabulary(config, target, tensors)


LAYOUT = PublishedLayout(_read_config, layouts.tensor_name, _read_tensors, layouts.IGNORED, _write)
