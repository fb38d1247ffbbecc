"""`plan`: memory and collectives from the compiler, and times from the roofline model."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence

import jax
import numpy as np

from specjax import defaults
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.fill import bytes_per_device
from specjax.checkpoints.loading import check_dtype, declare_model
from specjax.core import Verifier, theory
from specjax.drafters import ChainDrafter
from specjax.engine import Engine
from specjax.engine.encoding import room_for_output
from specjax.engine.engine import MAX_BATCH_SIZE
from specjax.engine.factories import verifier_named
from specjax.engine.loading import draft_name
from specjax.engine.meshes import make_mesh, partitionings, replicates_draft
from specjax.engine.method import MAX_K, Method
from specjax.engine.packing import Shape, shape_for
from specjax.engine.request import check_whole
from specjax.errors import InputError
from specjax.locations import Location
from specjax.models import Config, T5Config
from specjax.models.heads import HeadsConfig
from specjax.models.partitioning import ways
from specjax.planning import compiled
from specjax.planning.hardware import GPU_MEMORY_SHARE, Topology
from specjax.planning.published import measured_for
from specjax.planning.roofline import Roofline

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Estimates:
    """From the roofline model. None of it is measured."""

    step_ms: float  # A plain step of the whole batch.
    alpha: float  # As given.
    draft_step_ms: float | None = None
    c: float | None = None
    verify_cost: float | None = None
    speedup: float = 1.0  # At the plan's K.
    best_k: int = 0
    best_speedup: float = 1.0
    break_even_batch_size: int | None = None  # From here on K does not pay; None if it always does.


@dataclasses.dataclass(frozen=True)
class Plan:
    topology: str
    mesh: str
    k: int
    shape: dict[str, int]  # The bucket that was planned for.
    draft_sharding: str | None
    compiled: bool  # If not, the next five are estimates from the shapes.
    fits: bool
    bytes_per_device: int
    device_bytes: int
    collectives_per_round: int
    collectives: dict[str, int]
    compile_s: float | None
    estimates: Estimates
    published: dict[str, str | float] | None  # A paper's measurements for models of this size.


def plan(
    target: Location,
    draft: Location | None = None,
    *,
    topology: str,
    mesh: str | None = None,
    draft_sharding: str = "auto",
    k: int | None = None,
    alpha: float = defaults.PLANNED_ALPHA,
    verifier: str | Verifier = "auto",
    dtype: str = "bfloat16",
    batch_size: int = 1,
    prompt_tokens: int = defaults.PLANNED_PROMPT_TOKENS,
    max_new_tokens: int = defaults.MAX_NEW_TOKENS,
) -> Plan:
    """Reads no weights. By default the model is split over all of the topology's devices."""
    method, k = Method(draft_name(draft), k), defaults.K if k is None else k
    if method.copies_first or method.kind not in ("none", "model"):
        raise InputError(
            f"plan estimates chains from a draft model, not {draft}; to see whether another method "
            "fits, use the experiment runner's --plan"
        )
    check_whole("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha must be from 0 to 1, not {alpha}")
    hardware, rule = Topology.parse(topology), verifier_named(verifier)
    data, model = hardware.mesh_shape(mesh or f"model={hardware.size}")
    names = [target] if draft is None or draft == "none" or not k else [target, draft]
    checkpoints = [open_checkpoint(name) for name in names]
    if heads := [c.name for c in checkpoints if isinstance(c.config, HeadsConfig)]:
        raise InputError(f"plan estimates whole models, and {heads[0]} holds trained heads")
    check_dtype(dtype, checkpoints)
    configs, k = [c.config for c in checkpoints], k * (len(names) - 1)
    context = configs[0].context_length
    check_whole("prompt_tokens", prompt_tokens, 1, context)
    room = room_for_output(context, isinstance(configs[0], T5Config), prompt_tokens)
    check_whole("max_new_tokens", max_new_tokens, 1, room)
    shape = shape_for(batch_size, prompt_tokens, max_new_tokens, batch_size, data)

    _warn_of_limits(hardware, model, configs)
    replicated = replicates_draft(draft_sharding, configs[-1], dtype) or model == 1
    splits = zip(configs, (model, 1 if replicated else model), strict=False)
    rooflines = [Roofline(config, dtype, devices) for config, devices in splits]
    keys = prompt_tokens + max_new_tokens // 2  # Halfway through the output.
    estimated = _from_shapes(rooflines, k, shape, data)
    capacity = int(hardware.chip.memory_bytes * (1 if hardware.is_tpu else GPU_MEMORY_SHARE))
    result = Plan(
        topology=str(hardware),
        mesh=f"data={data},model={model}",
        k=k,
        shape=shape._asdict(),
        draft_sharding=("replicated" if replicated else "split") if k else None,
        compiled=False,
        fits=estimated[0] <= capacity,
        bytes_per_device=estimated[0],
        device_bytes=capacity,
        collectives_per_round=sum(estimated[1].values()),
        collectives=estimated[1],
        compile_s=None,
        estimates=_estimate(rooflines, hardware, k, alpha, batch_size, data, keys),
        published=measured_for(*configs) if k else None,
    )
    if not (hardware.is_tpu and result.fits):
        return result
    devices = hardware.devices()
    layouts = partitionings(make_mesh(result.mesh, devices), configs, dtype, draft_sharding)
    models = [declare_model(c, dtype, p) for c, p in zip(configs, layouts, strict=True)]
    drafter = ChainDrafter.of(models[1], k, models[0].vocab_size) if k else None
    result = dataclasses.replace(result, device_bytes=devices[0].device_memory_bytes_limit)
    return _compile(result, Engine(models[0], drafter, verifier=rule), shape)


def _warn_of_limits(hardware: Topology, devices: int, configs: Sequence[Config]) -> None:
    """`devices` share one copy of the model."""
    target, draft = configs[0], configs[-1]
    if not hardware.is_tpu and devices > hardware.on_one_host:
        logger.warning(
            "The estimates take all %d GPUs to be linked as in one machine; a network is slower",
            devices,
        )
    if (parts := ways(target.heads, devices)) < devices:
        logger.warning(
            "%d devices split the target's %d heads only %d ways", devices, target.heads, parts
        )
    if not math.isclose(target.vocab_size, draft.vocab_size, rel_tol=0.02):
        logger.warning(
            "The vocabularies have %d and %d ids, so the tokenizers differ, and alpha may be low",
            target.vocab_size,
            draft.vocab_size,
        )


def _compile(estimated: Plan, engine: Engine, shape: Shape) -> Plan:
    logger.info("Compiling for %s", estimated.topology)
    started = time.perf_counter()
    try:
        start, run, _ = engine.programs.compile(shape)
    except jax.errors.JaxRuntimeError as error:
        if not compiled.is_out_of_memory(error):
            raise
        logger.warning("The compiler refused it: %s", str(error).splitlines()[0])
        return dataclasses.replace(estimated, fits=False)
    needed = bytes_per_device(engine.programs.weights) + compiled.memory_beside_weights(start, run)
    collectives = compiled.count_collectives(compiled.round_operations(run))
    return dataclasses.replace(
        estimated,
        compiled=True,
        fits=needed <= estimated.device_bytes,
        bytes_per_device=needed,
        collectives_per_round=sum(collectives.values()),
        collectives=collectives,
        compile_s=time.perf_counter() - started,
    )


def _from_shapes(
    rooflines: Sequence[Roofline], k: int, shape: Shape, data: int
) -> tuple[int, dict[str, int]]:
    """Weights and caches, with no scratch memory; and Megatron's collectives."""
    slots = shape.prompt + shape.new_tokens + k + 1
    needed = sum(
        one.weight_bytes + one.cache_bytes(shape.batch // data, slots) for one in rooflines
    )
    passes = list(zip(rooflines, (1, k), strict=False))
    counts = {
        "all-reduce": sum(times * one.all_reduces for one, times in passes),
        "all-gather": sum(times * one.all_gathers for one, times in passes),
    }
    return needed, {kind: count for kind, count in counts.items() if count}


def _estimate(
    rooflines: Sequence[Roofline],
    topology: Topology,
    k: int,
    alpha: float,
    batch_size: int,
    data: int,
    keys: int,
) -> Estimates:
    def costs(batch: int, k: int) -> tuple[float, float, float]:
        """Seconds for a plain step, a draft step and the verifying pass."""
        passes = ((rooflines[0], 1), (rooflines[-1], 1), (rooflines[0], k + 1))
        step, draft, verify = (
            m.seconds(topology, math.ceil(batch / data), n, keys) for m, n in passes
        )
        return step, draft, verify

    def speedup(batch: int, k: int) -> float:
        step, draft, verify = costs(batch, k)
        return float(theory.speedup(alpha, k, draft / step, verify / step))

    step, draft, verify = costs(batch_size, k)
    if not k:
        return Estimates(1e3 * step, alpha)
    best_k = int(np.argmax([speedup(batch_size, n) for n in range(MAX_K + 1)]))
    losing = (batch for batch in range(1, MAX_BATCH_SIZE + 1) if speedup(batch, k) <= 1)
    return Estimates(
        step_ms=1e3 * step,
        alpha=alpha,
        draft_step_ms=1e3 * draft,
        c=draft / step,
        verify_cost=verify / step,
        speedup=speedup(batch_size, k),
        best_k=best_k,
        best_speedup=speedup(batch_size, best_k),
        break_even_batch_size=next(losing, None),
    )
