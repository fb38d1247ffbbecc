"""Times plain and speculative rounds on this machine's accelerator, with no network.

Weights are random and acceptance is SIMULATED at a set rate, so the rounds' times are measured,
and the speed-up is what a real pair with that rate would get. Exits 1 if greedy outputs differ.
"""

import argparse
import dataclasses
import gc
import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from specjax import InputError, Request, Settings, cluster, machine
from specjax.checkpoints import open_checkpoint
from specjax.core.lossy import Simulated
from specjax.drafters import ChainDrafter
from specjax.engine.meshes import parse_mesh
from specjax.measure.comparison import compare
from specjax.planning.roofline import Roofline

PAIRS = {"t5": ("t5-xxl", "t5-small"), "llama": ("llama-8b", "llama-1b")}
TINY_PAIRS = {"t5": ("t5-tiny", "t5-tiny:1"), "llama": ("llama-tiny", "llama-tiny:1")}
PROMPT_TOKENS, CHECKED_LAYERS = 60, 2


def measure_bandwidth(size: int) -> float:
    """Bytes a second that one device reads, summing an array."""
    array, total = jnp.ones((size // 4096, 1024), jnp.float32), jax.jit(jnp.sum)
    total(array).block_until_ready()
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready([total(array) for _ in range(8)])
        seconds.append((time.perf_counter() - started) / 8)
    return array.nbytes / min(seconds)


def requests(count: int, new_tokens: int) -> list[Request]:
    ids = np.random.default_rng(0).integers(3, 259, (count, PROMPT_TOKENS)).tolist()
    return [
        Request(prompt, Settings(max_new_tokens=new_tokens, end_tokens=(), seed=seed))
        for seed, prompt in enumerate(ids)
    ]


def time_pair(
    target: str, draft: str, options: argparse.Namespace, bandwidth: float
) -> dict[str, Any]:
    engine = specjax.load(
        target,
        draft,
        k=options.k,
        verifier=Simulated(options.alpha),
        batch_size=1,
        mesh=options.mesh,
    )
    _, [(_, result)] = compare([engine], engine.encode(requests(4, options.new_tokens)))
    _, devices = parse_mesh(options.mesh or "model=1", jax.device_count())
    roofline = Roofline(open_checkpoint(target).config, "bfloat16", devices)
    return {
        "plain_ms_per_round": result.plain.ms_per_round,
        "speculative_ms_per_round": result.speculative.ms_per_round,
        "share_of_bandwidth": roofline.step_bytes / (result.plain.ms_per_round / 1e3) / bandwidth,
        "c": result.c,
        "verify_cost": result.verify_cost,
        "simulated_tokens_per_round": result.tokens_per_round,
        "simulated_speedup": result.speedup,
        "compile_s": result.plain.compile_s + result.speculative.compile_s,
    }


def check_greedy(target: str, options: argparse.Namespace) -> dict[str, Any]:
    """float32 at the highest matmul precision. The draft is the target with a little noise."""
    checkpoint = open_checkpoint(target)
    depths: dict[str, Any] = {
        name: CHECKED_LAYERS
        for name in ("layers", "encoder_layers")
        if name in vars(checkpoint.config)
    }
    config, read = dataclasses.replace(checkpoint.config, **depths), checkpoint.open_weights()[1]
    shallow = dataclasses.replace(checkpoint, config=config, open_weights=lambda: (config, read))
    plain = specjax.load(shallow, dtype="float32", mesh=options.mesh)

    def shake(weight: jax.Array) -> jax.Array:  # Only the norms, so that the rest is shared.
        wave = 1 + 0.1 * np.cos(np.arange(weight.shape[-1], dtype=np.float32))
        return weight * wave if weight.size <= CHECKED_LAYERS * config.width else weight

    drafter = ChainDrafter.of(jax.tree.map(shake, plain.target), options.k, config.vocab_size)
    prompts = requests(4, min(32, options.new_tokens))
    expected, got = plain.generate(prompts), plain.replace(drafter=drafter).generate(prompts)
    return {
        "float32_greedy_equal": [c.tokens for c in got] == [c.tokens for c in expected],
        "checked_accepted": sum(c.accepted for c in got),
        "checked_rejected": sum(one.rejected for c in got for one in c.by_round),
    }


def run(options: argparse.Namespace) -> dict[str, Any]:
    if jax.default_backend() == "cpu" and not options.tiny:
        raise InputError("JAX sees no accelerator; install the extra cuda or tpu, or try --tiny")
    bandwidth = measure_bandwidth(2**24 if options.tiny else 2**31)
    report = {"hardware": machine.describe_hardware(), "jax": jax.__version__}
    pairs = {}
    for family in options.only or PAIRS:
        target, draft = (f"random:{s}" for s in (TINY_PAIRS if options.tiny else PAIRS)[family])
        print(f"Timing {target} with {draft}", file=sys.stderr)
        figures = time_pair(target, draft, options, bandwidth)
        print(json.dumps(figures), file=sys.stderr)
        gc.collect()  # Frees the weights before the next are made.
        pairs[f"{target} with {draft}"] = figures | check_greedy(target, options)
        gc.collect()
    settings = {"k": options.k, "simulated_alpha": options.alpha, "mesh": options.mesh}
    return {**report, **settings, "measured_bandwidth_gb_s": bandwidth / 1e9, "pairs": pairs}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("bench_accelerator", description=__doc__)
    parser.add_argument("--alpha", type=float, default=0.75)
    parser.add_argument("--k", type=int, default=5, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--mesh", help="such as model=4; by default one device")
    parser.add_argument("--only", choices=PAIRS, action="append")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try it on a CPU")
    options = parser.parse_args(argv)
    try:
        with cluster.as_command():
            report = run(options)
            print(json.dumps(report, indent=1))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0 if all(pair["float32_greedy_equal"] for pair in report["pairs"].values()) else 1
