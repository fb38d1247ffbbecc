"""The Hugging Face checkpoints of Whisper and Distil-Whisper."""

from typing import Any

from specjax.errors import InputError
from specjax.families.family import Family, register
from specjax.families.hf_config import HFConfig, activation_name
from specjax.models.shapes import WHISPER_SHAPES
from specjax.models.whisper import TAPS, WhisperConfig
from specjax.options.fields import check_whole
from specjax.options.languages import TASKS, language_code

# These say what the decoder's prompt is made of.
_GENERATION_FIELDS = (
    "lang_to_id",
    "task_to_id",
    "is_multilingual",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "max_initial_timestamp_index",
    "forced_decoder_ids",
    "language",
    "task",
)


def _read_config(raw: HFConfig) -> WhisperConfig:
    width, heads = raw.size("d_model"), raw.size("decoder_attention_heads")
    if width % heads:
        raise InputError(f"d_model {width} cannot be shared among {heads} heads")
    mlp_width = raw.size("decoder_ffn_dim")
    raw.require(scale_embedding=False, encoder_attention_heads=heads, encoder_ffn_dim=mlp_width)
    return WhisperConfig(
        vocab_size=raw.size("vocab_size"),
        width=width,
        mlp_width=mlp_width,
        layers=raw.size("decoder_layers"),
        encoder_layers=raw.size("encoder_layers"),
        heads=heads,
        context_length=raw.size("max_target_positions", 448),
        frames=2 * raw.size("max_source_positions", 1500),
        mel_bins=raw.size("num_mel_bins", 80),
        tied=raw.typed("tie_word_embeddings", True),
        activation=raw.activation("activation_function", "gelu"),
        **_read_prompt(raw),
    )


def _read_prompt(raw: HFConfig) -> dict[str, Any]:
    """Reads the special tokens, and the language and task that a fine-tuned model assumes."""
    if raw.get("no_timestamps_token_id") is None:
        raise InputError(
            "its generation_config.json lacks no_timestamps_token_id; in a copy, replace that file "
            "with the one of the model that it was fine-tuned from"
        )

    def token(name: str, value: Any) -> int:
        return check_whole(name, value, 0, raw.size("vocab_size") - 1)

    named = raw.typed("lang_to_id", dict[str, int]()) if raw.typed("is_multilingual", True) else {}
    codes = dict(sorted((token("lang_to_id", at), name.strip("<|>")) for name, at in named.items()))
    by_task = raw.typed("task_to_id", dict[str, int]())
    tasks = {token(f"task_to_id of {name}", by_task.get(name)): name for name in TASKS if codes}
    language, task = raw.get("language"), raw.get("task")
    if language is task is None:
        pairs = raw.typed("forced_decoder_ids", list[Any]())
        forced = [pair[-1] for pair in pairs if isinstance(pair, list) and pair]
        language = next((codes[one] for one in codes if one in forced), None)
        task = next((tasks[one] for one in tasks if one in forced), None)
    if task not in (None, *TASKS):
        raise InputError(f"task must be {' or '.join(TASKS)}, not {task!r}")
    no_timestamps = token("no_timestamps_token_id", raw["no_timestamps_token_id"])
    end, latest = raw.get("eos_token_id"), raw.get("max_initial_timestamp_index")
    end = end[0] if isinstance(end, list) and end else end
    return {
        "start_token": token("decoder_start_token_id", raw.get("decoder_start_token_id")),
        "end_token": check_whole("eos_token_id", end, 1, no_timestamps - 1),
        "no_timestamps_token": no_timestamps,
        "previous_token": token(
            "prev_sot_token_id", raw.typed("prev_sot_token_id", no_timestamps - 2)
        ),
        "languages": tuple(codes.values()),
        "language_tokens": tuple(codes),
        "task_tokens": tuple(tasks),
        "latest_start": latest and token("max_initial_timestamp_index", latest),
        "language": language_code(str(language), [*codes.values()]) if language and codes else None,
        "task": task if task and codes else TASKS[0],
    }


def _write_config(config: WhisperConfig) -> dict[str, Any]:
    names = (f"<|{code}|>" for code in config.languages)
    multilingual = {
        "lang_to_id": dict(zip(names, config.language_tokens, strict=True)),
        "task_to_id": dict(zip(TASKS, config.task_tokens, strict=False)),
        "language": config.language,
        "task": config.task,
    }
    return (multilingual if config.languages else {}) | {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.layers,
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), config.heads),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), config.mlp_width),
        "max_target_positions": config.context_length,
        "max_source_positions": config.frames // 2,
        "num_mel_bins": config.mel_bins,
        "tie_word_embeddings": config.tied,
        "activation_function": activation_name(config.activation),
        "decoder_start_token_id": config.start_token,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), config.end_token),
        "begin_suppress_tokens": None,  # transformers would assume the multilingual models' ids.
        "is_multilingual": bool(config.languages),
        "no_timestamps_token_id": config.no_timestamps_token,
        "prev_sot_token_id": config.previous_token,
        "max_initial_timestamp_index": config.latest_start,
    }


def _block(ours: str, theirs: str, **attentions: str) -> dict[str, str]:
    names = {"mlp_norm": "final_layer_norm", "mlp.up": "fc1", "mlp.down": "fc2"}
    for own, name in attentions.items():
        names[f"{own}_norm"] = f"{name}_layer_norm"
        for part, short in {"query": "q", "key": "k", "value": "v", "output": "out"}.items():
            names[f"{own}.{part}"] = f"{name}.{short}_proj"
    return {
        f"{ours}.{{layer}}.{own}": f"model.{theirs}.layers.{{layer}}.{name}"
        for own, name in names.items()
    }


WHISPER = register(
    Family(
        model_type="whisper",
        input_kind="audio",
        config_class=WhisperConfig,
        read_config=_read_config,
        write_config=_write_config,
        generation_fields=_GENERATION_FIELDS,
        tensor_names={
            "conv1": "model.encoder.conv1",
            "conv2": "model.encoder.conv2",
            "encoder_positions": "model.encoder.embed_positions",
            **_block("encoder", "encoder", attention="self_attn"),
            "encoder_norm": "model.encoder.layer_norm",
            "embedding": "model.decoder.embed_tokens",
            "positions": "model.decoder.embed_positions",
            **_block("blocks", "decoder", attention="self_attn", cross="encoder_attn"),
            "final_norm": "model.decoder.layer_norm",
            "head": "proj_out",
        },
        convolutions={"conv1.weight": TAPS, "conv2.weight": TAPS},
        random_shapes=WHISPER_SHAPES,
    )
)
