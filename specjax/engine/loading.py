"""Makes an engine from names."""

import logging

from jax.sharding import Mesh

from specjax import defaults
from specjax.checkpoints import Checkpoint, load_models, open_checkpoint
from specjax.checkpoints.checkpoint import check_dtype
from specjax.checkpoints.tokenizers import first_difference, load_tokenizer
from specjax.core import Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.drafters import ModelDrafter
from specjax.engine.engine import MAX_BATCH_SIZE, Engine
from specjax.engine.meshes import make_mesh, partitionings
from specjax.engine.programs import enable_compile_cache
from specjax.engine.request import check_whole
from specjax.errors import InputError
from specjax.locations import Location
from specjax.models import T5Config

logger = logging.getLogger(__name__)

MAX_K = 64


def load(
    target: Location | Checkpoint,
    draft: Location | Checkpoint | None = None,
    *,
    k: int = defaults.K,
    verifier: str | Verifier = "token",
    dtype: str = "bfloat16",
    batch_size: int = defaults.BATCH_SIZE,
    tokenizer: Location | None = None,
    kernel: str = "auto",
    mesh: str | Mesh | None = None,
    draft_sharding: str = "auto",
) -> Engine:
    """Loads a target and a draft, each a hub name, a folder or `random:SHAPE[:SEED]`.

    With no draft, or `k` = 0, decoding is plain. `tokenizer` replaces the target's own. `mesh` is
    such as "data=2,model=4"; on it, a draft is "replicated" or "split", or "auto" by its size.
    """
    check_whole("k", k, 0, MAX_K)
    check_whole("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    verifier, mesh = verifier_named(verifier), make_mesh(mesh)
    enable_compile_cache()

    checkpoints = [open_checkpoint(target)]
    if draft is not None and draft not in ("none", target):  # A target is never loaded twice.
        checkpoints.append(open_checkpoint(draft))
        # A random model's byte tokenizer is only a stand-in for the one that is named.
        if tokenizer is None or not any(c.name.startswith("random:") for c in checkpoints):
            require_same_tokenizer(*checkpoints)
    for_encoder = isinstance(checkpoints[0].config, T5Config)
    text = (
        checkpoints[0].open_tokenizer()
        if tokenizer is None
        else load_tokenizer(str(tokenizer), for_encoder)
    )
    needed = checkpoints if k else checkpoints[:1]
    check_dtype(dtype, needed)
    layouts = partitionings(mesh, [c.config for c in needed], dtype, draft_sharding)
    models = load_models(needed, dtype, kernel, layouts)

    speculates = k > 0 and draft not in (None, "none")
    drafter = ModelDrafter(models[-1], k, models[0].vocab_size) if speculates else None
    return Engine(models[0], drafter, text, checkpoints[0].end_tokens, verifier, batch_size)


def verifier_named(verifier: str | Verifier) -> Verifier:
    if not isinstance(verifier, str):
        return verifier
    if verifier not in VERIFIERS:
        raise InputError(f"unknown verifier {verifier!r}; choose from {', '.join(VERIFIERS)}")
    return VERIFIERS[verifier]


def require_same_tokenizer(target: Checkpoint, draft: Checkpoint) -> None:
    ours, theirs = target.open_tokenizer(), draft.open_tokenizer()
    if ours is None or theirs is None:
        if ours is not theirs:
            lacking = target if ours is None else draft
            logger.warning("%s has no tokenizer; taking its ids to be the other's", lacking.name)
    elif difference := first_difference(ours, theirs):
        raise InputError(
            f"the tokenizers of {target.name} and {draft.name} differ ({difference}); "
            "use a draft from the target's own family"
        )
