"""The presets' models by shape, so that planning needs no network, nor a gated model's terms."""

import dataclasses
from typing import Any

from specjax.checkpoints import Checkpoint, open_checkpoint
from specjax.checkpoints.published_heads import open_draft
from specjax.checkpoints.random_weights import RandomWeights
from specjax.drafters.heads.registry import default_config

SHAPE_OF = {
    **{
        f"{family}{size}": f"random:t5-{size}"
        for family in ("google/flan-t5-", "gs://t5-data/pretrained_models/t5x/t5_1_1_")
        for size in ("small", "base", "large", "xl", "xxl")
    },
    "meta-llama/Llama-3.1-70B": "random:llama-70b",
    "meta-llama/Llama-3.1-8B": "random:llama-8b",
    "meta-llama/Llama-3.1-8B-Instruct": "random:llama-8b",
    "meta-llama/Llama-3.2-1B": "random:llama-1b",
    "meta-llama/Llama-3.2-1B-Instruct": "random:llama-1b",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "random:llama-135m",
    "Qwen/Qwen3-8B": "random:qwen3-8b",
    "openai/whisper-tiny": "random:whisper-39m",
    "openai/whisper-large-v2": "random:whisper-large-v2",
    "distil-whisper/distil-large-v2": "random:distil-whisper-large-v2",
}
PARD = {"amd/PARD-Qwen3-0.6B": "random:qwen3-0.6b"}
# Qwen3-8B's drafters, by their makers' training configs: the method, the depth and the options.
_TAPS = (2, 10, 18, 26, 34)
_DEEPSPEC: dict[str, Any] = {"own_embedding": True, "own_head": True}
_BLOCK_OF_7 = _DEEPSPEC | {"layers": 5, "sample_from_anchor": True}
_DSPARK = _BLOCK_OF_7 | {"markov_rank": 256, "confidence_inputs": 4096 + 256}
HEADS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "deepseek-ai/eagle3_qwen3_8b_ttt7": ("eagle3", 7, _DEEPSPEC),
    "deepseek-ai/dflash_qwen3_8b_block7": ("dflash", 7, _BLOCK_OF_7),
    "deepseek-ai/dspark_qwen3_8b_block7": ("dflash", 7, _DSPARK),
    "z-lab/Qwen3-8B-DFlash-b16": ("dflash", 15, {"layers": 5}),
}


def open_shape(name: str, target: Checkpoint | None = None) -> Checkpoint:
    """Opens a checkpoint that has the named model's shape, offline if the shape is known."""
    if name in PARD:
        model = open_checkpoint(PARD[name])
        config = dataclasses.replace(model.config, mask_token=0)
        return model.with_weights(config, RandomWeights(0))
    if name in HEADS and target is not None:
        method, depth, options = HEADS[name]
        config = default_config(method, target.config, target.name, _TAPS)
        config = dataclasses.replace(config, depth=depth, options=tuple(options.items()))
        return target.with_weights(config, RandomWeights(0))
    name = SHAPE_OF.get(name, name)
    return open_checkpoint(name) if target is None else open_draft(name, target)
