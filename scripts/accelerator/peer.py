"""Our plain step beside transformers', on the same shapes."""

import argparse
import json
from pathlib import Path
from typing import Any

import specjax
from scripts.accelerator import bench
from scripts.accelerator.output import in_a_process, show
from specjax.models import SHAPES, T5Config

WORKER = str(Path(__file__).with_name("transformers_step.py"))


def run(options: argparse.Namespace) -> int:
    if options.mesh:
        raise specjax.InputError("peer times one device on each side; leave out --mesh")
    name, batch = bench.pair_of(options)[0], options.batch[0]
    job = {
        "config": transformers_config(SHAPES[name.removeprefix("random:")]),
        "batch": batch,
        "prompt_tokens": options.prompt_tokens,
        "new_tokens": options.new_tokens,
        "may_use_cpu": options.tiny,
    }
    # transformers goes first, and has ended before JAX takes the device's memory.
    status, theirs = in_a_process([json.dumps(job)], program=[options.peer_python, "-P", WORKER])
    bench.show_setting(options, target=name, batch=batch, prompt_tokens=options.prompt_tokens)
    engine = specjax.load(name, kernel=bench.kernel_of(options), batch_size=batch)
    rows = bench.requests(batch, options.prompt_tokens, max_new_tokens=options.new_tokens)
    ours = bench.typical_decoding(engine, engine.encode(rows)).ms_per_round
    best = min((one["ms_per_step"] for one in theirs if "ms_per_step" in one), default=None)
    show(engine="specjax", ms_per_step=ours, as_fast_as_their_best=best and best / ours)
    return status


def transformers_config(c: Any) -> dict[str, Any]:
    common = {"vocab_size": c.vocab_size, "tie_word_embeddings": c.tied}
    if isinstance(c, T5Config):
        sizes = {"d_model": c.width, "d_ff": c.mlp_width, "d_kv": c.head_size, "num_heads": c.heads}
        depths = {"num_layers": c.encoder_layers, "num_decoder_layers": c.layers}
        kind = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
        return common | sizes | depths | kind
    return common | {
        "model_type": "llama",
        "hidden_size": c.width,
        "intermediate_size": c.mlp_width,
        "num_hidden_layers": c.layers,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "max_position_embeddings": c.context_length,
    }
