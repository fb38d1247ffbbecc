"""What a TPU is slow at, looked for in the program that its compiler would be given."""

import dataclasses
import math
import re

import jax
import pytest
from jax.sharding import Mesh

from specjax.checkpoints.loading import declare_model
from specjax.core.sampling import Stages
from specjax.engine.packing import Shape
from specjax.experiments.shapes import HEADS, PARD
from specjax.factory.loading import draft_config_for
from specjax.factory.meshes import make_mesh
from specjax.kernels.backend import Backend
from specjax.models import SHAPES, Partitioning
from specjax.models.blocks import Stacked, Unrolled
from tests.planning.outlines import modern_pair, outline_engine

T5, LLAMA = ("t5-xxl", "t5-small"), ("llama-8b", "llama-1b")
TOP_P = Stages(sampled=True, top_p=True)
thorough = pytest.mark.thorough


def one_chip():
    return Mesh([jax.devices()[:1]], ("data", "model"))


def lowered(pair, backend, stages=TOP_P, k=2, tree=0, batch=1):
    """The two programs as StableHLO, and the state's shapes."""
    configs = [SHAPES[pair[0]], dataclasses.replace(SHAPES[pair[1]], layers=2)]
    method = draft_config_for("draft", k, tree=tree)
    programs = outline_engine(configs, method, one_chip(), kernel=backend).runner
    shape = Shape(batch, 1024, 1024)
    state = programs.described_state(shape)
    inputs = programs.partitioning.place(
        jax.eval_shape(lambda: programs._inputs([], shape)), "batch"
    )
    start = programs._start.trace(programs.weights, inputs, shape.new_tokens, None, ())
    texts = start.lower(lowering_platforms=("tpu",)), programs.lower_run(state, stages, "tpu")
    return *(one.as_text() for one in texts), state


def sizes_of(operation, text):
    """The elements of each such operation's operands and result."""
    pattern = rf"stablehlo\.{operation}\b.*?: \(((?:tensor<[^>]*>,? ?)+)\) -> (tensor<[^>]*>)"
    return [
        [
            math.prod(map(int, re.findall(r"(\d+)x", one)))
            for one in re.findall(r"tensor<([^>]*)>", " ".join(found))
        ]
        for found in re.findall(pattern, text, re.DOTALL)
    ]


def narrow_gathers(text):
    """How many slices each gather takes, of those whose slices do not fill a vector."""
    slices = re.findall(r'stablehlo\.gather".*?slice_sizes = array<i64: ([\d, ]+)>', text)
    sizes = (math.prod(map(int, one.split(","))) for one in slices)
    pairs = zip(sizes, sizes_of("gather", text), strict=True)
    return [result // size for size, (*_, result) in pairs if size < 128]


@pytest.mark.parametrize(
    ("pair", "options"),
    [
        (T5, {}),
        (LLAMA, {"k": "auto", "stages": Stages()}),
        pytest.param(T5, {"tree": 6, "batch": 4}, marks=thorough),
        pytest.param(LLAMA, {"batch": 4}, marks=thorough),
    ],
)
def test_no_gather_of_single_elements_no_scatter_of_entries_and_no_whole_cache_sliced(
    pair, options
):
    start, run, state = lowered(pair, Backend("xla", "tpu", on_cpu=False), **options)
    batch = len(state.finish)
    for text in (start, run):
        assert not narrow_gathers(text)
        # One write for each row, which has an index for each of four axes at most.
        assert all(indices <= 4 * batch for _, indices, *_ in sizes_of("scatter", text))
        assert batch > 1 or "stablehlo.scatter" not in text
    (stack,) = state.cache.layers[0].buffers
    layer = math.prod(stack.shape[1:])
    slices = [sizes[-1] for sizes in sizes_of("dynamic_slice", run) if sizes[0] == stack.size]
    assert 0 < max(slices) <= layer / 4
    draft = getattr(state.drafter_state, "inner", state.drafter_state).cache
    assert all(leaf.shape[-1] % 128 == 0 for leaf in jax.tree.leaves((stack, draft.layers)))


def test_the_checks_see_what_a_cpus_programs_would_do_there():
    start, run, _ = lowered(T5, Backend())
    assert max(narrow_gathers(start)) == 1024**2
    assert "stablehlo.scatter" in run


@pytest.mark.parametrize(
    ("shape", "mesh", "layers"),
    [
        ("t5-small", "data=2", Unrolled),
        ("t5-large", "data=2", Unrolled),
        ("llama-1b", "model=4", Unrolled),
        ("t5-xxl", "model=4", Stacked),
        ("llama-70b", "model=8", Stacked),
    ],
)
def test_only_small_layers_are_unrolled(shape, mesh, layers):
    layout, backend = Partitioning(make_mesh(mesh)), Backend("xla", "tpu")
    assert type(declare_model(SHAPES[shape], "bfloat16", layout, backend).blocks) is layers
    # Unfinished trainings are stored stacked.
    assert type(declare_model(SHAPES[shape], "bfloat16", layout).blocks) is Stacked


@thorough
@pytest.mark.parametrize(("pair", "tree"), [(T5, 6), (LLAMA, 0)])
def test_the_pallas_kernel_lowers_for_a_v4(pair, tree, monkeypatch):
    tpu_info = pytest.importorskip("jax._src.tpu_info")
    monkeypatch.setattr(tpu_info, "get_device_kind", lambda: "TPU v4")
    monkeypatch.setattr(tpu_info, "get_num_device_cores", lambda: 2)
    start, run, _ = lowered(pair, Backend("pallas", "tpu", on_cpu=False), tree=tree)
    assert "tpu_custom_call" in start
    assert "tpu_custom_call" in run
    assert not narrow_gathers(run)


@thorough
def test_whisper_lowers_for_a_tpu():
    configs = [dataclasses.replace(SHAPES["whisper-39m"], layers=1, encoder_layers=1)] * 2
    method, backend = draft_config_for("draft", 2), Backend("xla", "tpu", on_cpu=False)
    programs = outline_engine(configs, method, one_chip(), kernel=backend).runner
    run = programs.lower_run(programs.described_state(Shape(1, 64, 128)), TOP_P, "tpu")
    assert not narrow_gathers(run.as_text())


@thorough
@pytest.mark.parametrize("name", [*HEADS, *PARD])
def test_qwen3s_published_drafters_lower_for_a_tpu(name):
    method = draft_config_for("draft", 3, tree=8 * ("z-lab" in name))
    backend = Backend("xla", "tpu", on_cpu=False)
    programs = outline_engine(modern_pair(name), method, one_chip(), kernel=backend).runner
    run = programs.lower_run(programs.described_state(Shape(1, 512, 512)), TOP_P, "tpu")
    assert not narrow_gathers(run.as_text())
