"""`plan`: memory and collectives from the compiler, and times from the roofline model."""

import concurrent.futures
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import jax

from specjax import defaults
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.fill import bytes_per_device
from specjax.checkpoints.kernel_choice import backend_for
from specjax.checkpoints.published_heads import open_draft
from specjax.core.sampling import Stages
from specjax.drafters.auto import places_for_draft
from specjax.engine import Engine
from specjax.engine.packing import Shape, shape_for
from specjax.engine.tokenizing import room_for_output
from specjax.errors import InputError
from specjax.factory import ModelLoader
from specjax.factory.draft_config import draft_config_for
from specjax.factory.factories import verifier_named
from specjax.factory.meshes import make_mesh
from specjax.models import Config
from specjax.models.heads import HeadsConfig
from specjax.models.partitioning import ways
from specjax.models.speech import SPEECH_PROMPT_TOKENS, SpeechConfig
from specjax.options.fields import check_whole, number
from specjax.options.loading import PLAN
from specjax.planning import compiled, cuda
from specjax.planning.estimates import Estimates, estimate, rooflines_for
from specjax.planning.hardware import Topology
from specjax.planning.launches import Round, compile_round
from specjax.planning.published import measured_for
from specjax.planning.roofline import Roofline
from specjax.system.extras import install_command
from specjax.system.locations import Location
from specjax.system.progress import progress

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a target and a draft would need, and gain, on a topology.

    Attributes:
        topology: The devices.
        mesh: The mesh on them.
        k: The draft length; 0 without a draft.
        shape: The batch size and lengths that were planned for, rounded up to their buckets.
        draft_sharding: Whether the draft is "replicated" or "split".
        compiled: Whether memory and collectives are the compiler's. If not, they are estimated.
        fits: Whether `bytes_per_device` is within `device_bytes`.
        bytes_per_device: The memory needed by the larger of the prefill and the decoding loop.
        device_bytes: The memory that a device offers.
        collectives_per_round: The number of collectives in one round.
        collectives: The same, by kind.
        compile_s: The seconds that compiling took.
        estimates: Times and speed-ups from the roofline model.
        published: A paper's measurements for models of this size, if there are any.
        host_waits_per_round: For GPUs: how often a greedy round waits for the host.
        kernels_per_draft_step: For GPUs: the mean kernel launches in a draft step, rounded up.
        kernels_per_verify: For GPUs: all of a round's launches that are not for drafting.
    """

    topology: str
    mesh: str
    k: int
    shape: dict[str, int]
    draft_sharding: str | None
    compiled: bool
    fits: bool
    bytes_per_device: int
    device_bytes: int
    collectives_per_round: int
    collectives: dict[str, int]
    compile_s: float | None
    estimates: Estimates
    published: dict[str, str | float] | None
    host_waits_per_round: int | None = None
    kernels_per_draft_step: int | None = None
    kernels_per_verify: int | None = None


@PLAN.document
def plan(
    target: Location,
    draft: Location | None = None,
    *,
    topology: str,
    alpha: float = defaults.PLANNED_ALPHA,
    prompt_tokens: int = defaults.PLANNED_PROMPT_TOKENS,
    max_new_tokens: int = defaults.MAX_NEW_TOKENS,
    compile: bool = True,
    **options: Any,
) -> Plan:
    """Compiles a pair for accelerators that are not attached, and estimates its speed on them.

    No weights are read. Without a `mesh`, the target is sharded over all the devices. With `k`
    "auto", the plan is for the longest draft that would be chosen.

    Args:
        target: A hub name, a folder or `random:SHAPE[:SEED]`.
        draft: A draft model, named in the same way.
        topology: The devices, such as `v4:2x2x4`, `v5e:2x4` or `h100:8`.
        alpha: The acceptance rate to assume.
        prompt_tokens: The length of the longest prompt.
        max_new_tokens: The length of the longest output.
        compile: If false, or for GPUs without the extra cuda-compiler, every figure is estimated
            from the shapes.
        **options

    Returns:
        The memory, collectives and estimated times.
    """
    chosen = PLAN.build(options)
    dtype, kernel, batch_size = chosen.dtype, chosen.kernel, chosen.batch_size
    verifier = verifier_named(chosen.verifier)
    config = draft_config_for(draft, "auto" if chosen.k is None else chosen.k, verifier)
    if config.copies_first or config.kind not in ("none", "model"):
        raise InputError(
            f"plan estimates chains from a draft model, not {draft}; to see whether another method "
            "fits, use the experiment runner's --plan"
        )
    number(0, 1).checked("alpha", alpha)
    hardware = Topology.parse(topology)
    data, model = hardware.mesh_shape(str(chosen.mesh or f"model={hardware.size}"))
    names = [target] if draft is None or draft == "none" or config.k == 0 else [target, draft]
    checkpoints = [open_checkpoint(target)]
    checkpoints += [open_draft(name, checkpoints[0]) for name in names[1:]]
    if heads := [c.name for c in checkpoints if isinstance(c.config, HeadsConfig)]:
        raise InputError(
            f"plan estimates whole models, and {heads[0]} holds trained heads; to "
            "see whether they fit, use the experiment runner's --plan"
        )
    configs = [c.config for c in checkpoints]
    if len(configs) > 1 and configs[1].mask_token is not None:
        raise InputError(
            f"plan estimates a step for each token, and {draft} drafts in one pass; to see whether "
            "it fits, use the experiment runner's --plan"
        )
    # This refuses a kernel that the devices cannot run.
    backend_for(hardware.device, kernel, dtype, configs, on_mesh=True)
    context = configs[0].context_length
    if isinstance(configs[0], SpeechConfig):  # Its prompt is one window, whatever the audio.
        prompt_tokens = SPEECH_PROMPT_TOKENS
    check_whole("prompt_tokens", prompt_tokens, 1, context)
    room = room_for_output(context, configs[0].is_encoder_decoder, prompt_tokens)
    check_whole("max_new_tokens", max_new_tokens, 1, room)
    shape = shape_for(batch_size, prompt_tokens, max_new_tokens, batch_size, data)
    longest = min(defaults.AUTO_K, places_for_draft(defaults.AUTO_PLACES, shape.batch))
    k = (longest if config.auto else config.k or defaults.K) * (len(names) - 1)

    _warn_of_limits(hardware, model, configs)
    rooflines = rooflines_for(configs, dtype, model, chosen.draft_sharding)
    keys = prompt_tokens + max_new_tokens // 2  # The KV cache, halfway through the output.
    estimated = _from_shapes(rooflines, k, shape, data)
    capacity = hardware.capacity()
    result = Plan(
        topology=str(hardware),
        mesh=f"data={data},model={model}",
        k=k,
        shape=shape._asdict(),
        draft_sharding=("replicated" if rooflines[-1].devices == 1 else "split") if k else None,
        compiled=False,
        fits=estimated[0] <= capacity,
        bytes_per_device=estimated[0],
        device_bytes=capacity,
        collectives_per_round=sum(estimated[1].values()),
        collectives=estimated[1],
        compile_s=None,
        estimates=estimate(rooflines, hardware, k, alpha, batch_size, data, keys),
        published=measured_for(*configs) if k else None,
    )
    if not (compile and result.fits and _can_compile(hardware, kernel)):
        return result
    devices = hardware.devices()
    chosen = dataclasses.replace(chosen, mesh=make_mesh(result.mesh, devices))
    given = {config.source: checkpoints[-1]}
    loader = ModelLoader(checkpoints[0], chosen, [config], given, abstract=True)
    engine = loader.engine(config, verifier=verifier)
    result = dataclasses.replace(result, device_bytes=hardware.capacity(devices))
    with progress(f"Compiling for {result.topology}"):
        result = _compile(result, engine, shape, hardware)
    kernels = result.kernels_per_draft_step, result.kernels_per_verify
    counted = estimate(rooflines, hardware, k, alpha, batch_size, data, keys, kernels)
    return dataclasses.replace(result, estimates=counted)


def _can_compile(hardware: Topology, kernel: str) -> bool:
    if hardware.is_tpu:
        return True
    if kernel == "cudnn":
        logger.warning("cuDNN compiles only on the card itself, so this plan is an estimate")
    elif not cuda.has_compiler():
        logger.info("To compile for GPUs, and count kernels, run: %s", install_command(cuda.EXTRA))
    return kernel != "cudnn" and cuda.has_compiler()


def _warn_of_limits(hardware: Topology, devices: int, configs: Sequence[Config]) -> None:
    """Warns where the estimates are doubtful. One copy of the model is sharded over `devices`."""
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


def _compile(estimated: Plan, engine: Engine, shape: Shape, hardware: Topology) -> Plan:
    started, runner = time.perf_counter(), engine.runner
    try:
        loop = runner.lower_run(runner.described_state(shape), Stages())
        with concurrent.futures.ThreadPoolExecutor(1) as beside:
            prefill = beside.submit(runner.compile_start, shape)
            run, launched = (loop.compile(), None) if hardware.is_tpu else compile_round(loop)
        start, _ = prefill.result()
    except jax.errors.JaxRuntimeError as error:
        if not compiled.is_out_of_memory(error):
            raise
        logger.warning("The compiler refused it: %s", str(error).splitlines()[0])
        return dataclasses.replace(estimated, fits=False)
    needed = bytes_per_device(engine.runner.weights) + compiled.memory_beside_weights(start, run)
    collectives = compiled.count_collectives(compiled.round_operations(run))
    return dataclasses.replace(
        estimated,
        compiled=True,
        fits=needed <= estimated.device_bytes,
        bytes_per_device=needed,
        collectives_per_round=sum(collectives.values()),
        collectives=collectives,
        compile_s=time.perf_counter() - started,
        **({} if launched is None else _counts(launched, estimated.k)),
    )


def _counts(launched: Round, k: int) -> dict[str, Any]:
    return {
        "host_waits_per_round": launched.host_waits,
        "kernels_per_draft_step": math.ceil(launched.kernels(drafting=True) / k) if k else None,
        "kernels_per_verify": launched.kernels(drafting=False),
    }


def _from_shapes(
    rooflines: Sequence[Roofline], k: int, shape: Shape, data: int
) -> tuple[int, dict[str, int]]:
    """Estimates the bytes of weights and KV caches, and the collectives of tensor parallelism."""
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
