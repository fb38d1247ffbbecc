"""The real CUDA compiler, with no card. Models have their true widths, and two layers or one."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import jax
import pytest

from specjax.core.sampling import Stages
from specjax.engine.packing import Shape
from specjax.factory.loading import draft_config_for
from specjax.factory.meshes import make_mesh
from specjax.models import SHAPES
from specjax.planning.hardware import Topology
from specjax.planning.launches import compile_round
from tests.planning.outlines import modern_pair, outline_engine

pytestmark = pytest.mark.cuda_compiler
T5, LLAMA = ("t5-xxl", "t5-small"), ("llama-8b", "llama-1b")
WHISPER = "whisper-large-v2", "whisper-39m"
GREEDY, TOP_P = Stages(), Stages(sampled=True, top_p=True)
IN_PLACE = ("scatter", "dynamic_update_slice")


@dataclasses.dataclass
class Case:
    pair: tuple[str, str]
    k: int | str = 2
    layers: int = 1
    stages: Stages = GREEDY
    tree: int = 0
    batch: int = 1
    prompt: int = 512
    gpus: int = 1
    kernel: str = "auto"
    quantize: str = "none"

    def lower(self):
        depths = {"layers": self.layers, "encoder_layers": 1}
        configs = [
            dataclasses.replace(config, **{n: d for n, d in depths.items() if hasattr(config, n)})
            for config in map(SHAPES.get, self.pair)
        ]
        mesh = make_mesh(f"model={self.gpus}", Topology.parse(f"h100:{self.gpus}").devices())
        method = draft_config_for("draft", self.k, tree=self.tree)
        self.engine = outline_engine(configs, method, mesh, self.kernel, self.quantize)
        self.state = self.engine.runner.described_state(Shape(self.batch, self.prompt, 128))
        return self.engine.runner.lower_run(self.state, self.stages)

    def compile(self, **options):
        self.round = compile_round(self.lower(), **options)[1]
        steps = 4 if self.k == "auto" else self.k
        counts = self.round.kernels(True) / steps, self.round.kernels(False)
        print(f"waits {self.round.host_waits}; kernels in a draft step, and to verify: {counts}")
        return counts

    def copies(self):
        """Whatever writes an array of a matrix's or a cache's size, unless in place."""

        def sizes(tree):
            large = (leaf for leaf in jax.tree.leaves(tree) if leaf.ndim > 1)
            return {math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in large}

        layers = [self.state.cache.layers, self.state.cache.source]
        weights = {size for size in sizes(self.engine.runner.weights) if size > 2**16}
        caches = sizes([layers, draft_cache(self.state).layers])
        least = min(weights | caches)
        return [
            launch.instruction[:300]
            for launch in self.round.launches
            for dtype, shape in launch.results
            if dtype == "bf16" or (launch.kind == "Copy" and dtype != "pred")
            if math.prod(shape) in weights | caches or math.prod(shape) > 16 * least
            if not (math.prod(shape) in caches and any(op in launch.instruction for op in IN_PLACE))
        ]

    def as_wide_as_the_vocabulary(self, drafting):
        wide = self.engine.target.vocab_size
        launches = (one for one in self.round.launches if one.drafting == drafting)
        return sum(any(wide in shape for _, shape in one.results) for one in launches)


def draft_cache(state):
    return getattr(state.drafter_state, "inner", state.drafter_state).cache


# Each bound is the count with JAX 0.12.1, and a kernel or two.
@pytest.mark.parametrize(
    ("case", "bounds"),
    [
        (Case(T5, k=5, layers=2, prompt=64), (35, 57)),
        (Case(LLAMA, k="auto", layers=2, prompt=4096), (41, 63)),
        (Case(LLAMA, k="auto", stages=TOP_P), (50, 76)),
        (Case(T5, stages=TOP_P), (51, 78)),
        (Case(LLAMA, tree=8, batch=2), (34, 50)),
        (Case(T5, gpus=4), (25, 47)),
        (Case(LLAMA, quantize="int8"), (26, 44)),
        (Case(LLAMA, quantize="int4"), (24, 43)),
        (Case(T5, tree=4, kernel="pallas"), (41, 65)),
        (Case(LLAMA, gpus=4, kernel="pallas"), (30, 43)),
        (Case(WHISPER, prompt=64), (39, 57)),
    ],
    ids=[
        "t5",
        "llama",
        "top-p",
        "t5-top-p",
        "tree",
        "mesh",
        "int8",
        "int4",
        "pallas",
        "pallas-mesh",
        "whisper",
    ],
)
def test_a_round_waits_once_launches_few_kernels_and_copies_nothing(case, bounds):
    drafting, verifying = case.compile()
    assert case.round.host_waits == 1
    assert 0 < drafting <= bounds[0]
    assert 0 < verifying <= bounds[1]
    assert not case.copies()
    if case.quantize == "int4":  # Nor is a matrix unpacked to any other type.
        results = (
            shape for one in case.round.launches for dtype, shape in one.results if dtype != "bf16"
        )
        assert max(map(math.prod, results)) < 2048 * 2048
    if case.gpus == 1:
        assert case.round.count("CommandBuffer") == 1
    else:  # Megatron's, and the embedding's; all in bfloat16.
        sums = [one for one in case.round.launches if one.kind.startswith("AllReduce")]
        assert sum(not one.drafting for one in sums) == 3 + (case.pair == T5)
        assert {dtype for one in sums for dtype, _ in one.results} == {"bf16"}
    if case.stages == GREEDY and case.gpus == 1:
        # The logits; a tree's along its path; and Whisper's under its rules for timestamps.
        most = 1 + bool(case.tree) + (case.pair == WHISPER)
        assert case.as_wide_as_the_vocabulary(drafting=False) <= most


def test_nothing_is_copied_for_cublas_either():
    case = Case(LLAMA, prompt=64)
    case.compile(xla_gpu_enable_triton_gemm=False)
    assert any(one.kind.startswith("Cublas") for one in case.round.launches)
    assert not case.copies()


def test_the_checks_see_a_loop_and_a_copy(monkeypatch):
    """A CPU's programs have loops and branches, weights apart, and caches of any length."""
    monkeypatch.setattr("specjax.kernels.backend.Backend.straight_line", False)
    case = Case(LLAMA, prompt=64)
    case.compile(xla_gpu_enable_triton_gemm=False)
    assert case.round.host_waits > 5
    assert case.copies()


def test_the_loop_and_its_collectives_compile_into_one_cuda_graph_if_asked():
    script = (
        "from tests.planning.test_cuda_compiler import *; case = Case(T5, k=1, gpus=4);"
        "case.compile(); print(case.round.host_waits, case.round.count('CommandBuffer'))"
    )
    flags = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE,+COLLECTIVES"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | flags, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["0 0"], done.stderr


def test_plan_needs_no_variables_from_the_user():
    pair = ["--target", "random:t5-tiny", "--draft", "random:t5-tiny:1"]
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    done = subprocess.run(
        [sys.executable, "-m", "specjax", "plan", *pair, "--topology", "l4", "--json"],
        env=clean,
        capture_output=True,
        text=True,
    )
    plan = json.loads(done.stdout)
    assert (plan["compiled"], plan["fits"], plan["k"]) == (True, True, 4)
    assert plan["host_waits_per_round"] == 1
    assert plan["compile_s"] > 0
    # The weights of so small a draft cost next to nothing.
    launches_ms = 0.002 * plan["kernels_per_draft_step"]
    assert plan["estimates"]["draft_step_ms"] == pytest.approx(launches_ms, rel=0.05)
    assert plan["kernels_per_verify"] > plan["kernels_per_draft_step"] > 20
    assert "Traceback" not in done.stderr


def test_nor_does_python_and_the_compiler_does_not_disturb_a_cpu():
    script = (
        "import specjax; specjax.load_model('random:t5-tiny', 'float32');"
        "plan = specjax.plan('random:gpt2-tiny', topology='a100-80gb', prompt_tokens=8);"
        "print(plan.estimates.step_ms / plan.kernels_per_verify)"
    )
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    done = subprocess.run([sys.executable, "-c", script], env=clean, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert float(done.stdout) == pytest.approx(0.002, rel=0.05)


def test_the_runner_compiles_a_training_and_its_study_for_a_gpu():
    from configs.distill_humaneval import get_config
    from specjax.experiments.fit import check_fit

    config = get_config("tiny")
    config.topology, config.studies.llama.scored = "h100", 0
    assert [(line["Fits"], round(line["Of"])) for line in check_fit(config)] == [(True, 82)] * 2


@pytest.mark.parametrize(
    ("name", "tree"), [("z-lab/Qwen3-8B-DFlash-b16", 16), ("deepseek-ai/eagle3_qwen3_8b_ttt7", 0)]
)
def test_a_round_with_a_published_drafter_waits_for_the_host_once(name, tree):
    mesh = make_mesh("model=1", Topology.parse("h100").devices())
    runner = outline_engine(modern_pair(name), draft_config_for("draft", 3, tree=tree), mesh).runner
    loop = runner.lower_run(runner.described_state(Shape(1, 512, 128)), GREEDY)
    assert compile_round(loop)[1].host_waits == 1
