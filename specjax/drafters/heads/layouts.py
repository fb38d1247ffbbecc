"""What the published layouts of EAGLE-3 and DFlash have in common, for reading and for writing."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from specjax.drafters.heads.method import TargetTables
from specjax.errors import InputError
from specjax.families import LLAMA, QWEN3, HFConfig
from specjax.families.llama import read_shared, with_biases
from specjax.families.qwen3 import Qwen3Config
from specjax.models import Config, LlamaConfig
from specjax.models.heads import HeadsConfig
from specjax.models.llama import NO_WINDOW

Tensors = dict[str, np.ndarray]
IGNORED = r"^(verifier_|t2d$|d2t$)|rotary_emb\.inv_freq$"  # `d2t` goes into the config.
_NAMES: Mapping[str, Any] = {
    **QWEN3.tensor_names,
    "fuse": "fc",
    "taps_norm": "input_norm",
    "tap_norms.{layer}": "fc_norm.{layer}",
    "hidden_norm": "hidden_norm",
    "markov_embedding": "markov_head.markov_w1",
    "markov_head": "markov_head.markov_w2",
    "confidence_head": "confidence_head.proj",
}


def tensor_name(path: str) -> str:
    """Returns the tensor that holds a weight of `DecoderHeads`."""
    layer, _, leaf = path.rpartition(".")
    number = "".join(re.findall(r"\d+", layer))
    name = _NAMES[re.sub(r"\d+", "{layer}", layer)].replace("{layer}", number)
    return f"{name.removeprefix('model.')}.{leaf}"


def kind_of(raw: Mapping[str, Any]) -> str:
    """Returns the words in which a config says what it is, in lower case."""
    return str(raw.get("speculators_model_type") or raw.get("architectures")).lower()


def is_drafter(raw: Mapping[str, Any]) -> bool:
    """Returns whether a config is that of any heads, which may call themselves a plain Llama."""
    marks = {"speculators_model_type", "draft_vocab_size", "dflash_config", "medusa_num_heads"}
    return bool(marks & raw.keys() or re.search("eagle|dflash|dspark|medusa", kind_of(raw)))


def read_fields(raw: HFConfig, target: Config, decoder: LlamaConfig) -> dict[str, Any]:
    """Returns the fields of `HeadsConfig` that every layout gives, if it suits the target."""
    claims = {
        "vocabulary": (decoder.vocab_size, target.vocab_size),
        "width": (raw.size("target_hidden_size", decoder.width), target.width),
        "number of layers": (raw.size("num_target_layers", target.layers), target.layers),
    }
    for name, (theirs, ours) in claims.items():
        if theirs != ours:
            raise InputError(
                f"this drafter was made for another target, whose {name} is {theirs} and not {ours}"
            )
    if target.is_encoder_decoder:
        raise InputError("this drafter was made for another target, which has no encoder")
    size = raw.size("draft_vocab_size", target.vocab_size)
    if size > target.vocab_size:
        raise InputError(f"draft_vocab_size {size} is more than the target's {target.vocab_size}")
    verifier = HFConfig(HFConfig(raw.typed("speculators_config", {})).typed("verifier", {}))
    checksum = raw.get("target_final_norm_checksum")
    named = verifier.typed("name_or_path", raw.typed("target_model_name_or_path", ""))
    fields = {"decoder": decoder, "vocabulary": tuple(range(size)), "target_checksum": checksum}
    return fields | ({"target_name": named} if named else {})


def shared_options(target: Config, decoder: LlamaConfig) -> dict[str, Any]:
    """A drafter of another width must have tables of its own. Any other may have."""
    return dict.fromkeys(("own_embedding", "own_head"), decoder.width != target.width)


def read_decoder(raw: HFConfig, has_head_norms: bool) -> LlamaConfig:
    """Reads the layers' shape. speculators nests it, and the other layouts do not."""
    if raw.get("quantization_config"):
        raise InputError("quantised checkpoints are not supported; use the original weights")
    layer = HFConfig(raw.typed("transformer_layer_config", dict(raw)))
    kind = layer.typed("model_type", "llama")
    if kind not in ("llama", "mistral", "qwen2", "qwen3"):
        raise InputError(f"a drafter's layers must be Llama's or Qwen3's, not those of {kind!r}")
    layer = layer.with_defaults(head_dim=128) if kind == "qwen3" else layer
    config = with_biases(read_shared(layer, kv_heads=None, context_length=2048), layer)
    kinds = enumerate(layer.typed("layer_types", list[str]()))
    if sliding := tuple(index for index, one in kinds if one == "sliding_attention"):
        applies = layer.typed("use_sliding_window", kind != "qwen3")
        window = layer.size("sliding_window", NO_WINDOW) if applies else NO_WINDOW
        config = dataclasses.replace(config, window=window, windowed_layers=sliding)
    config = dataclasses.replace(config, tied=False, mask_token=None)
    return Qwen3Config(**vars(config)) if has_head_norms else config


def read_taps(raw: HFConfig, name: str, target: Config, offset: int) -> tuple[int, ...]:
    """Reads a list of layers, or () if there is none. `offset` is 1 if it counts their outputs."""
    ids = raw.typed(name, list[Any]())
    if not all(type(one) is int and 0 <= one + offset <= target.layers for one in ids):
        raise InputError(
            f"this drafter was made for another target: {name} is {ids}, and this one has "
            f"{target.layers} layers"
        )
    return tuple(one + offset for one in ids)


def read_tensors(config: HeadsConfig, tensors: Mapping[str, Any]) -> HeadsConfig:
    """Adds what only the tensors show: the vocabulary, QK-norms, and which tables are its own."""
    size, whole = len(config.vocabulary), config.target.vocab_size
    vocabulary = np.arange(size)
    if size < whole:
        if "d2t" not in tensors or tuple(tensors["d2t"].shape) != (size,):
            raise InputError(f"a draft vocabulary of {size} needs the tensor d2t, of that length")
        vocabulary += tensors["d2t"][:].astype(np.int64)  # It holds offsets, and not ids.
        if len(np.unique(vocabulary[(vocabulary >= 0) & (vocabulary < whole)])) < size:
            raise InputError("the tensor d2t does not give distinct tokens of the target")
    assert config.decoder is not None
    decoder, options = config.decoder, dict(config.options)
    if any(".q_norm." in name for name in tensors):
        decoder = Qwen3Config(**vars(decoder))
    options["own_embedding"] = options["own_embedding"] or "embed_tokens.weight" in tensors
    options["own_head"] = options["own_head"] or "lm_head.weight" in tensors
    return dataclasses.replace(
        config,
        vocabulary=tuple(vocabulary.tolist()),
        decoder=decoder,
        options=tuple(options.items()),
    )


def written_taps(config: HeadsConfig) -> list[int]:
    """Returns the taps, counted from 0."""
    taps = [range(config.target.layers + 1)[layer] for layer in config.hidden_layers]
    if config.target.layers in taps:
        raise InputError(
            "these heads read the input of the LM head, which other engines do not offer a "
            f"drafter; train with hidden_layers below {config.target.layers}"
        )
    return taps


def written_decoder(decoder: LlamaConfig) -> dict[str, Any]:
    """Inverts `read_decoder`, without `architectures`."""
    family = QWEN3 if isinstance(decoder, Qwen3Config) else LLAMA
    assert family.write_config is not None
    layer = family.write_config(decoder)
    del layer["architectures"]
    return layer


def written_tensors(weights: Tensors) -> Tensors:
    """Renames the weights, with any fixed scale of the taps folded into the fusion."""
    weights = dict(weights)
    if (scale := weights.pop("tap_scale", None)) is not None:
        weights["fuse.weight"] = weights["fuse.weight"].astype(np.float32) * scale
    return {tensor_name(path): value for path, value in weights.items()}


def written_vocabulary(config: HeadsConfig, target: TargetTables, tensors: Tensors) -> Tensors:
    """Adds the LM head's rows, unless the heads have their own, and the maps between the ids."""
    ids, whole = np.array(config.vocabulary, np.int64), config.target.vocab_size
    maps = {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(whole), ids)}
    head = {} if "lm_head.weight" in tensors else {"lm_head.weight": target.head()[ids]}
    return tensors | head | (maps if len(ids) < whole else {})


def _name_of_target(config: HeadsConfig) -> str:
    """speculators opens the target by this name, and knows nothing of `@REVISION`."""
    name = config.target_name
    return os.path.abspath(name) if os.path.isdir(name) else name.partition("@")[0]


def about_target(config: HeadsConfig) -> dict[str, Any]:
    """Returns the entries by which a reader can tell that it has been given another target."""
    return {
        "target_model_name_or_path": _name_of_target(config),
        "num_target_layers": config.target.layers,
        "target_final_norm_checksum": config.target_checksum,
    }


def speculators_config(
    config: HeadsConfig, algorithm: str, decoder: LlamaConfig, target: TargetTables
) -> dict[str, Any]:
    """Returns the entries that every config of the speculators library has."""
    name = _name_of_target(config)
    return about_target(config) | {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": config.depth}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": name, "architectures": list(target.architectures)},
        },
        "transformer_layer_config": written_decoder(decoder),
        "draft_vocab_size": len(config.vocabulary),
        "target_hidden_size": config.target.width,
    }
