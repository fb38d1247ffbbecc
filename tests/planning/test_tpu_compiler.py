"""The real TPU compiler, with no chip. Large layers are stacked, so depth costs little."""

import importlib
import json
import math
import os
import subprocess
import sys

import jax
import pytest

import specjax
from specjax.checkpoints.fill import bytes_per_device
from specjax.engine.packing import Shape
from specjax.factory.draft_config import DraftConfig
from specjax.factory.meshes import make_mesh
from specjax.models import SHAPES
from specjax.planning import compiled
from specjax.planning.hardware import Topology
from tests.planning.outlines import outline_engine

pytestmark = pytest.mark.tpu_compiler
full_size = pytest.mark.full_size
K = 4
HOST_CALLS = {"infeed", "outfeed", "send", "recv"}
FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "opt-barrier"}


@pytest.mark.parametrize(
    ("pair", "topology", "mesh", "batch"),
    [
        (("t5-xxl", "t5-small"), "v4:2x2x1", "model=4", 1),
        (("chinchilla-70b", "chinchilla-4b"), "v4:2x2x4", "model=16", 1),
        pytest.param(("t5-xxl", "t5-small"), "v4:1x1x1", "model=1", 1, marks=full_size),
        pytest.param(("llama-70b", "llama-1b"), "v4:2x2x4", "model=16", 4, marks=full_size),
        pytest.param(("llama-8b", "llama-1b"), "v5e:2x4", "data=2,model=4", 8, marks=full_size),
    ],
)
def test_the_loop_fits_and_moves_no_more_than_it_must(pair, topology, mesh, batch):
    devices, configs = Topology.parse(topology).devices(), [SHAPES[name] for name in pair]
    engine = outline_engine(configs, DraftConfig("draft", K), make_mesh(mesh, devices))
    target, draft = engine.target, engine.drafter.predictor.model
    start, run, state = engine.runner.compile(Shape(batch, 512, 128))
    needed = bytes_per_device((target, draft)) + compiled.memory_beside_weights(start, run)
    assert needed < devices[0].device_memory_bytes_limit

    operations = compiled.round_operations(run)
    per_layer = 3 if target.is_encoder_decoder else 2
    layers = configs[0].layers + (0 if draft.partitioning.replicated else K * configs[1].layers)
    megatron = per_layer * layers * (len(devices) > 1)
    counts = compiled.count_collectives(operations)
    print(f"{needed / 1e9:.1f} GB on each chip; in a round: {counts}")
    assert megatron <= counts.get("all-reduce", 0) <= megatron + 3 * (K + 1)
    assert sum(counts.values()) <= megatron + 4 * (K + 1)

    logits = batch * (K + 1) * target.vocab_size
    caches = jax.tree.leaves([state.cache.layers, state.drafter_state.cache.layers])
    cache_sizes = {math.prod(cache.sharding.shard_shape(cache.shape)) for cache in caches}
    for operation in operations:
        assert operation.opcode not in HOST_CALLS
        assert "callback" not in operation.text
        if operation.opcode.removesuffix("-start") in compiled.COLLECTIVES:
            assert operation.size <= logits, operation  # So it is no weight, and no cache.
        if operation.size in cache_sizes and operation.opcode not in FREE:
            in_place = operation.opcode in ("fusion", "scatter", "dynamic-update-slice")
            assert in_place, operation


def test_weights_that_a_program_does_not_read_still_count():
    """Neither of T5's programs reads both its encoder and its decoder."""
    plan = specjax.plan("random:t5-small", topology="v4:1x1x1", prompt_tokens=8)
    assert plan.compiled
    assert plan.bytes_per_device > 2 * 76.9e6


def test_plan_needs_no_variables_from_the_user():
    command = ["plan", "--target", "random:llama-tiny", "--topology", "v4:2x2x1", "--json"]
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "JAX_", "NO_GCE"))}
    done = subprocess.run(
        [sys.executable, "-m", "specjax", *command], env=clean, capture_output=True, text=True
    )
    plan = json.loads(done.stdout)
    assert (plan["compiled"], plan["fits"]) == (True, True)
    assert plan["collectives_per_round"] == 6  # Two layers, the embedding and the logits.
    assert "metadata" not in done.stderr.lower()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=full_size)
        for name in (
            *("leviathan_ende", "leviathan_cnndm", "leviathan_alpha"),
            *("chen_xsum", "chen_humaneval", "sweep", "methods"),
            *("distill_ende", "distill_cnndm", "distill_xsum", "distill_humaneval", "heads"),
            "modern",
        )
    ],
)
def test_every_tpu_preset_fits(name):
    from specjax.experiments.fit import check_fit

    lines = check_fit(importlib.import_module(f"configs.{name}").get_config("tpu"))
    print(lines)
    assert {line["Fits"] for line in lines} == {True}


def test_the_runner_says_when_a_preset_does_not_fit(capsys):
    from experiments.run import main

    arguments = [
        "run",
        "--config=configs/leviathan_ende.py:tpu",
        "--config.only=plain-t0",
        "--plan",
    ]
    assert main([*arguments, "--config.topology=v5e:2x2"]) == 1
    assert "| xxl | 24." in capsys.readouterr().out
