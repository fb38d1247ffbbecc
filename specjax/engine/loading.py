"""Makes an engine from names."""

import logging
import os
from collections.abc import Sequence

from jax.sharding import Mesh

from specjax import defaults
from specjax.checkpoints import Checkpoint, Tokenizer, load_models, open_checkpoint
from specjax.checkpoints.checkpoint import check_dtype, open_target
from specjax.checkpoints.tokenizers import first_difference, load_tokenizer
from specjax.core import Verifier
from specjax.engine.engine import MAX_BATCH_SIZE, Engine
from specjax.engine.factories import verifier_named
from specjax.engine.meshes import make_mesh, partitionings
from specjax.engine.method import Method
from specjax.engine.programs import enable_compile_cache
from specjax.engine.request import check_whole
from specjax.errors import InputError
from specjax.locations import Location
from specjax.models import T5Config
from specjax.models.heads import HeadsConfig

logger = logging.getLogger(__name__)


def load(
    target: Location | Checkpoint,
    draft: Location | Checkpoint | None = None,
    *,
    k: int | None = None,
    tree: int = 0,
    tree_shape: str = "dynamic",
    tree_rates: Sequence[float] = (),
    confidence: float = 0.0,
    draft_vocab: int = 0,
    draft_vocab_texts: Sequence[str] = (),
    intersect_tokenizers: bool = False,
    verifier: str | Verifier = "auto",
    dtype: str = "bfloat16",
    batch_size: int = defaults.BATCH_SIZE,
    tokenizer: Location | None = None,
    kernel: str = "auto",
    mesh: str | Mesh | None = None,
    draft_sharding: str = "auto",
) -> Engine:
    """Loads a target and a draft, each a hub name, a folder or `random:SHAPE[:SEED]`.

    `draft` may name another method instead; docs/methods.md has those, and the options from `k` to
    `verifier`. With no draft, or `k` = 0, decoding is plain. `tokenizer` replaces the target's own.
    `mesh` is such as "data=2,model=4"; on it, a draft is "replicated", "split", or "auto" by size.
    """
    shaping = (k, tree, tree_shape, tuple(tree_rates), confidence, draft_vocab)
    method = Method(draft_name(draft), *shaping, intersect_tokenizers)
    if draft_vocab_texts and not draft_vocab:
        raise InputError("--draft-vocab-from (draft_vocab_texts) is idle without a draft_vocab")
    check_whole("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    rule, mesh = verifier_named(verifier), make_mesh(mesh)
    method.check_verifier(rule)
    enable_compile_cache()

    checkpoints = [open_target(target)]
    named = method.source if isinstance(draft, str) else draft
    if method.kind == "model" and named is not None and named != target:  # Never load one twice.
        checkpoints.append(_open_draft(named))
        require_fit(*checkpoints)
        # A random model's byte tokenizer is only a stand-in for the one that is named.
        stand_in = tokenizer is not None and any(c.name.startswith("random:") for c in checkpoints)
        if not (stand_in or intersect_tokenizers):
            require_same_tokenizer(*checkpoints)
    text = tokenizer_for(checkpoints[0], tokenizer)
    needed = checkpoints[:1] if k == 0 else checkpoints
    check_dtype(dtype, needed)
    layouts = partitionings(mesh, [c.config for c in needed], dtype, draft_sharding)
    models = load_models(needed, dtype, kernel, layouts)

    own_text = checkpoints[-1].open_tokenizer() if intersect_tokenizers else None
    drafter = method.drafter(models[0], text, models[-1], own_text, draft_vocab_texts)
    return Engine(models[0], drafter, text, checkpoints[0].end_tokens, rule, batch_size)


def draft_name(draft: Location | Checkpoint | None) -> str:
    """Only text can name a method: a path or a checkpoint is a model, whatever it is called."""
    if draft is None or isinstance(draft, str):
        return "none" if draft is None else draft
    if not isinstance(draft, os.PathLike | Checkpoint):
        raise InputError(
            f"draft is a name, not a {type(draft).__name__}; use engine.replace(drafter=...)"
        )
    return os.path.join(".", draft.name if isinstance(draft, Checkpoint) else draft)


def _open_draft(name: Location | Checkpoint) -> Checkpoint:
    try:
        return open_checkpoint(name)
    except InputError as error:
        if (
            not isinstance(name, str)
            or "/" in name
            or name.startswith("random:")
            or os.path.isdir(name)
        ):
            raise
        raise InputError(  # A bare word may be a mistyped method.
            f"{str(error).rstrip('.')}. A draft may also be lookup, recycle, skip or "
            "package.module:factory."
        ) from error


def tokenizer_for(target: Checkpoint, named: Location | None) -> Tokenizer | None:
    if named is None:
        return target.open_tokenizer()
    return load_tokenizer(str(named), for_encoder=isinstance(target.config, T5Config))


def require_fit(target: Checkpoint, draft: Checkpoint) -> None:
    if isinstance(draft.config, HeadsConfig):
        draft.config.require_fit(target.config)


def require_same_tokenizer(target: Checkpoint, draft: Checkpoint) -> None:
    ours, theirs = target.open_tokenizer(), draft.open_tokenizer()
    if ours is None or theirs is None:
        if ours is not theirs:
            lacking = target if ours is None else draft
            logger.warning("%s has no tokenizer; taking its ids to be the other's", lacking.name)
    elif difference := first_difference(ours, theirs):
        raise InputError(
            f"the tokenizers of {target.name} and {draft.name} differ ({difference}); "
            "use a draft from the target's own family, or --intersect-tokenizers "
            "(intersect_tokenizers=True) to draft only the tokens that both have"
        )
