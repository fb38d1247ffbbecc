"""`train`, which turns a target and some prompts into a folder that `--draft` accepts."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from specjax import cluster
from specjax.checkpoints import Checkpoint, load_model
from specjax.checkpoints.fill import ReadWeight, bytes_per_device, checksum, fill
from specjax.checkpoints.fingerprint import fingerprint, own_code_of
from specjax.checkpoints.kernel_choice import choose_backend
from specjax.checkpoints.loading import declare_model
from specjax.checkpoints.published_heads import open_draft
from specjax.checkpoints.saved import ByPath, write_network
from specjax.drafters.heads import HeadsMethod, registry
from specjax.engine import Engine, Request, Settings
from specjax.engine.request import Prompt, as_requests, is_prompt
from specjax.errors import InputError
from specjax.factory import ModelLoader
from specjax.factory.draft_config import DraftConfig
from specjax.factory.draft_spec import draft_name
from specjax.factory.encoders import sharing_encoder
from specjax.models import Partitioning, Transformer
from specjax.models.heads import OptionValue
from specjax.models.layers import declared_weights
from specjax.options.fields import OptionSet
from specjax.options.loading import ModelOptions
from specjax.system import machine
from specjax.system.digests import code_digest
from specjax.system.interrupts import passing_interrupts
from specjax.system.locations import Location, as_folder
from specjax.system.progress import progress
from specjax.training import examples, format_1, formats
from specjax.training.assembly import assemble, layout_for, output_spec
from specjax.training.budget import Budget
from specjax.training.calibration import calibrate
from specjax.training.examples import Reference
from specjax.training.folder import Folder, Trained, stored_run
from specjax.training.loader import BatchLoader, batch_rows
from specjax.training.loop import Loop
from specjax.training.payoff import estimated_speedup
from specjax.training.recipe import Recipe
from specjax.training.sampler import BatchSampler
from specjax.training.starts import initial_checkpoint, is_whole_pretrained
from specjax.training.step import COPIES, Weights, with_weights
from specjax.training.teacher import Teacher

logger = logging.getLogger(__name__)

FEW_STEPS = 20


@passing_interrupts()
def train(
    target: Location | Checkpoint,
    prompts: Sequence[Prompt | Request],
    output: Location,
    *,
    method: str | HeadsMethod = "distill",
    method_options: Mapping[str, OptionValue] | None = None,
    draft: Location | Checkpoint | None = None,
    references: Sequence[Reference] | None = None,
    settings: Settings | None = None,
    cache: Location | bool = True,
    dtype: str = "bfloat16",
    kernel: str = "auto",
    tokenizer: Location | None = None,
    generation_config: str = "apply",
    mesh: str | Mesh | None = None,
    draft_sharding: str = "auto",
    **recipe_fields: Any,
) -> Trained:
    """Trains a draft for a frozen target. After an interruption, the same call resumes the run.

    Args:
        target: A hub name, a folder or `random:SHAPE[:SEED]`.
        prompts: The prompts to train on. Some are held out for evaluation.
        output: A new folder, or that of the run to resume.
        method: "distill", "finetune", "medusa", "eagle", "eagle3" or "dflash"; or a `HeadsMethod`
            that is defined at the top level of a module, given itself or as "package.module:NAME".
        method_options: Keyword arguments for the `build` of a `HeadsMethod`.
        draft: The model, or the trained or published heads, to start from.
        references: For each prompt, the text or token ids of a good output, or None.
        settings: How text is decoded. They also give the temperature to train for, and the seed,
            which is 0 if they have none.
        cache: A folder that keeps the target's outputs for other runs. True keeps them in `output`
            until the run ends, and False keeps nothing.
        dtype: The type of the target's weights, and of the draft's matmuls.
        kernel: As for `load`.
        tokenizer: As for `load`.
        generation_config: As for `load`.
        mesh: As for `load`.
        draft_sharding: As for `load`.
        **recipe_fields: The other options of `specjax train`, such as `steps`, `minutes`, `loss`
            and `learning_rate`. docs/training.md lists them.

    Returns:
        The folder, and the run's metrics.

    Raises:
        InputError: An argument is invalid, `output` holds another run, or the loss has diverged.
    """
    started, settings = time.monotonic(), Settings() if settings is None else settings
    if not isinstance(settings, Settings):
        raise InputError(f"settings must be a Settings, not {settings!r}")
    seed, output = settings.seed or 0, as_folder(output)
    name = registry.name_of(method) if isinstance(method, HeadsMethod) else method
    recipe = OptionSet(Recipe).build({"method": name, **recipe_fields})
    if is_prompt(prompts):
        raise InputError("training needs a list of prompts, not one")
    options = ModelOptions(
        dtype=dtype,
        kernel=kernel,
        tokenizer=tokenizer,
        generation_config=generation_config,
        mesh=mesh,
        draft_sharding=draft_sharding,
    )
    models = ModelLoader(target, options)
    mesh, opened, model = models.mesh, models.target, models.unfilled_target
    given = None if draft is None else _open_start(draft, opened)
    start = initial_checkpoint(recipe, opened, given, seed, method_options)
    if is_whole_pretrained(recipe, start, draft is not None):
        recipe = recipe.for_a_whole_model()
    whole = start  # An encoder that is the target's stays frozen, and is put back at the end.
    start = sharing_encoder(opened, whole) if recipe.method == "distill" else whole
    if (is_shared := start is not whole) and "draft" in recipe.sources:
        raise InputError("a draft that shares its target's encoder learns from target or reference")
    layout = layout_for(start.config, mesh, dtype, draft_sharding)
    # A bad prompt is found before any weight is read. A resumed run must round as an unbroken one
    # does, so it has no prefix cache.
    engine = models.engine_without_weights(batch_size=recipe.batch_size, prefix_cache_mb=0)
    requests, references = examples.paired(engine, as_requests(prompts, settings), references)
    rows, needed = (
        examples.encode_prompts(engine, requests, settings),
        "reference" in recipe.sources,
    )
    if recipe.sources != ["target"]:
        examples.require_languages(engine, rows)
    encoded = examples.encode_references(engine, requests, rows, references, needed)
    version, identify, prompts_digest = formats.FORMAT_VERSION, fingerprint, formats.prompts_digest
    stored = cluster.on_leader(lambda: stored_run(output))
    if old := format_1.matching_examples(stored, engine, requests, encoded, seed):
        version, identify, prompts_digest = 1, format_1.fingerprint, format_1.prompts_digest
        rows, encoded = old
    if needed:
        examples.require_room(engine, rows, encoded)
    sampler = BatchSampler(rows, encoded, recipe, seed)
    shared_cache = as_folder(cache) if cache and not isinstance(cache, bool) else None
    run = {
        "target": opened.name,
        "draft": None if draft is None else start.name,
        **dataclasses.asdict(recipe),
        "method_options": method_options or {},
        "prompts": prompts_digest(rows, encoded),
        "weights": [identify(one) for one in (opened, given) if one],
        "code": list(map(code_digest, [*own_code_of(opened), *own_code_of(start)])) or None,
        "temperature": settings.temperature,
        "seed": seed,
        "dtype": dtype,
    }

    with Folder(output, run, version) as folder:
        if recipe.trains_heads:
            registry.trust(recipe.method)
        if done := folder.finished():
            logger.info("%s is finished already", done.folder)
            folder.tidy(shared_cache)  # The run may have been killed just before it could tidy up.
            return _with_estimate(done, start, opened)
        teacher, budget = None, Budget(recipe.minutes, started)
        if recipe.has_teacher(draft is not None):
            model = models.models[0]
            engine = engine.replace(target=model)
            spec = output_spec(start.config, opened.config, recipe, settings.temperature)
            kept = folder.own_cache if cache is True else shared_cache
            teacher = Teacher(engine, spec, kept, budget)
            groups = (group.rows for group in (*sampler.held_out, *sampler.groups))
            teacher.require_room(groups, batch_rows(recipe, layout.row_groups))
        _require_room(start, layout)
        loader = BatchLoader(sampler, teacher, recipe, layout.row_groups, model, budget)
        if recipe.trains_heads:
            start = _for_this_target(start, model, opened.name, loader, new=draft is None)

        config, read = start.open_weights()
        weights = _weights_of(config, read, layout)
        native = choose_backend(kernel, dtype, mesh).is_native
        train_step, student = assemble(
            config, layout, model, recipe, dtype, settings.temperature, native
        )

        def as_engine(weights: Weights) -> Engine:
            if not native:
                return engine.replace(target=train_step.cast(weights))
            # Loading packs the weights for the kernel.
            current = start.with_weights(config, ByPath(jax.device_get(weights)))
            return engine.replace(target=load_model(current, dtype, kernel))

        weights = Loop(train_step, student, loader, folder, layout, as_engine).run(weights)
        if is_shared:
            config, read = whole.open_weights()
            weights = _weights_of(config, read, layout) | weights
        trained = with_weights(declare_model(config, "float32", layout), weights)
        about = {**folder.run, "target_revision": opened.revision}
        write_network(
            trained,
            folder.path,
            engine.tokenizer,
            opened.end_tokens,
            engine.generation_config,
            about,
        )
        done = folder.finished()
    folder.tidy(shared_cache)
    assert done is not None
    _warn_if_wasted(done, recipe)
    return _with_estimate(done, start, opened)


def _weights_of(config: Any, read: ReadWeight, layout: Partitioning) -> Weights:
    fill(network := declare_model(config, "float32", layout), read)
    return {path: one.get_value() for path, one in declared_weights(network).items()}


def _with_estimate(done: Trained, start: Checkpoint, target: Checkpoint) -> Trained:
    if "alpha" not in done.metrics[-1]:  # The target itself was fine-tuned.
        return done
    speedup = estimated_speedup(done.metrics[-1]["alpha"], start.config, target.config)
    return dataclasses.replace(done, estimated_speedup=speedup)


def _open_start(draft: Location | Checkpoint, target: Checkpoint) -> Checkpoint:
    if (method := DraftConfig(draft_name(draft))).kind != "model" or method.copies_first:
        raise InputError(f"the draft {method.draft!r} is a method; training starts from a model")
    return open_draft(draft, target).settled()


def _warn_if_wasted(done: Trained, recipe: Recipe) -> None:
    first, last = done.metrics[0], done.metrics[-1]
    if recipe.minutes and done.steps < FEW_STEPS:
        logger.warning("Only %d steps fitted in %g minutes; allow more", done.steps, recipe.minutes)
    elif last["held_out_loss"] > first["held_out_loss"]:
        logger.warning(
            "The held-out loss rose; try more prompts, or a learning rate below %g",
            recipe.peak_rate,
        )


def _require_room(start: Checkpoint, layout: Partitioning) -> None:
    """Checks a lower bound on the memory, which leaves out the activations."""
    needed = COPIES * bytes_per_device(declare_model(start.config, "float32", layout))
    assert layout.mesh is not None
    if needed > (free := machine.free_memory(layout.mesh)):
        raise InputError(
            f"training takes {needed / 1e9:.1f} GB on each device for weights, gradients and "
            f"the optimizer, and {free / 1e9:.1f} GB is free; train fewer layers or a smaller "
            f"draft, or split it over a mesh{machine.advice_on_memory_cap()}"
        )


def _for_this_target(
    start: Checkpoint, target: Transformer, name: str, loader: BatchLoader, new: bool
) -> Checkpoint:
    """Calibrates heads if they are new, and notes in their config which target they are for."""
    if new:
        groups = loader.sampler.groups
        references = [one for group in groups for one in group.references]
        affordable = itertools.takewhile(loader.wants_new_text, range(len(groups)))
        with progress("Decoding the first prompts"):
            start = calibrate(start, target, map(loader.batch, affordable), references)
    config, read = start.open_weights()
    config = dataclasses.replace(
        config, target_name=name, target_checksum=checksum(target.final_norm)
    )
    return start.with_weights(config, read)
