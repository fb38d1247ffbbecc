"""Our plain step beside transformers', on the same shapes."""

import argparse
import json
from pathlib import Path

import specjax
from scripts.accelerator import bench
from scripts.accelerator.output import in_a_process, show
from specjax.families.family import written_config
from specjax.models import SHAPES

WORKER = str(Path(__file__).with_name("transformers_step.py"))


def run(options: argparse.Namespace) -> int:
    if options.mesh:
        raise specjax.InputError("peer times one device on each side; leave out --mesh")
    name, batch = bench.pair_of(options)[0], options.batch[0]
    job = {
        "config": written_config(SHAPES[name.removeprefix("random:")])[1],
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
