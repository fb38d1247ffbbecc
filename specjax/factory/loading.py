"""Opens checkpoints, reads their weights and builds engines."""

import copy
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from specjax.checkpoints import Checkpoint, Tokenizer, load_models
from specjax.checkpoints.checkpoint import open_target
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.kernel_choice import wanted_backend
from specjax.checkpoints.loading import declare_model, outline_model
from specjax.checkpoints.published_heads import open_draft
from specjax.checkpoints.tokenizers import first_difference, load_tokenizer
from specjax.core import Drafter, Model
from specjax.engine import Engine
from specjax.errors import InputError
from specjax.factory.compile_cache import enable_compile_cache
from specjax.factory.draft_config import DraftConfig, draft_config_for
from specjax.factory.encoders import require_same_audio, sharing_encoder
from specjax.factory.factories import verifier_named
from specjax.factory.meshes import make_mesh, partitionings
from specjax.kernels.backend import Backend
from specjax.kernels.layouts import BITS
from specjax.models import Config, Partitioning, Transformer
from specjax.models.heads import HeadsConfig
from specjax.options.fields import OptionSet
from specjax.options.loading import LOAD, DraftOptions, ModelOptions
from specjax.system.interrupts import passing_interrupts
from specjax.system.locations import Location

logger = logging.getLogger(__name__)

Named = Location | Checkpoint


@LOAD.document
@passing_interrupts()
def load(target: Named, draft: Named | None = None, **options: Any) -> Engine:
    """Loads a target and a draft, and turns on JAX's persistent compile cache.

    Args:
        target: A hub name, a folder or `random:SHAPE[:SEED]`.
        draft: A smaller model, named in the same way; a folder from `train`; a published
            EAGLE-3, DFlash or PARD drafter; or `lookup`, `suffix`, `recycle`, `self`,
            `skip[:LAYERS]`, `lookup+MODEL` or `package.module:factory`. With none, decoding is
            plain. docs/methods.md explains each.
        **options

    Returns:
        An engine, ready to generate.

    Raises:
        InputError: A name or an option is wrong, or the weights do not fit in memory.
    """
    chosen = LOAD.build(options)
    verifier = verifier_named(chosen.verifier)
    shaping = OptionSet(DraftOptions).select(vars(chosen))
    is_quantized = chosen.draft_quantize in ("int8", "int4")
    draft = "self" if is_quantized and draft == target else draft
    config = draft_config_for(draft, chosen.k, verifier, **shaping)
    if is_quantized and config.model_name is None and config.kind != "self":
        raise InputError(
            "--draft-quantize (draft_quantize) needs a draft model of its own; --draft self is the "
            "target itself, quantized"
        )
    given = {} if draft is None or isinstance(draft, str) else {config.source: draft}
    return ModelLoader(target, chosen, [config], given).engine(
        config,
        verifier=verifier,
        batch_size=chosen.batch_size,
        prefix_cache_mb=chosen.prefix_cache_mb,
    )


class ModelLoader:
    """A target and its draft models, for any number of engines that share their weights.

    Making one opens the checkpoints and checks that they go together, which is cheap. The weights
    are read when the first is needed: all at once, so that memory is checked for their sum.

    Attributes:
        target: The target's checkpoint.
        mesh: The device mesh, or None for a single CPU device.
    """

    def __init__(
        self,
        target: Named,
        options: ModelOptions,
        drafts: Sequence[DraftConfig] = (),
        given: Mapping[str, Named] | None = None,
        *,
        abstract: bool = False,
    ) -> None:
        """Opens the checkpoints.

        Args:
            target: The target's name or checkpoint.
            options: How the weights are stored and sharded.
            drafts: The methods that engines will be built for. Each model is loaded once, and one
                that is the target itself shares the target's weights.
            given: Paths or opened checkpoints, by the `source` of a draft that stands for each.
            abstract: Give models that have shapes and shardings but no values. They can be
                compiled for a mesh of devices that are not attached. Tokenizers are not compared.

        Raises:
            InputError: A checkpoint cannot be opened, or a draft does not suit the target.
        """
        self._options, self._abstract = options, abstract
        self.mesh = make_mesh(options.mesh)
        if not abstract:
            enable_compile_cache()
        self.target = open_target(target)
        applies = options.generation_config == "apply" and not abstract
        self._defaults = self.target.generation_config if applies else GenerationConfig()
        self._defaults.check(self.target.name)
        self._checkpoints = [self.target]
        self._index: dict[str, int] = {}  # From a draft model's name to its place in that list.
        for config in drafts:
            if (name := config.model_name) is None:
                continue
            if (named := (given or {}).get(name, name)) == target:
                self._index[name] = 0
            else:
                self._add_draft(config, name, _open_draft(named, self.target))

    def _add_draft(self, config: DraftConfig, name: str, draft: Checkpoint) -> None:
        require_fit(self.target, draft)
        # A random model's byte tokenizer is only a stand-in for one that the options name.
        is_random = any(one.name.startswith("random:") for one in (self.target, draft))
        stands_in = is_random and self._options.tokenizer is not None
        if not (self._abstract or stands_in or config.intersect_tokenizers):
            require_same_tokenizer(self.target, draft)
        if config.k != 0 and name not in self._index:
            self._index[name] = len(self._checkpoints)
            opened = draft if self._abstract else draft.settled()
            has_weights = not self._abstract or draft.name.startswith("random:")
            self._checkpoints.append(
                sharing_encoder(self.target, opened) if has_weights else opened
            )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that the options name, or else the target's. Assign to it to use another."""
        return tokenizer_for(self.target, self._options.tokenizer)

    @functools.cached_property
    def backend(self) -> Backend:
        """The kernels that the options ask for, which abstract models are laid out for."""
        configs = [one.config for one in self._checkpoints]
        return wanted_backend(self._options.kernel, self._options.dtype, self.mesh, configs)

    @functools.cached_property
    def models(self) -> list[Transformer]:
        """The target, and then each distinct draft model."""
        options, count = self._options, len(self._checkpoints)
        models = self._load(
            range(count), [options.quantize, *[options.draft_quantize] * (count - 1)]
        )
        if options.quantize != "none" and not self._abstract:
            logger.warning(
                "An %s target is lossy: outputs follow it, not the original weights",
                options.quantize,
            )
        return models

    @functools.cached_property
    def quantized_target(self) -> Transformer:
        """The target's decoder in fewer bits, for the draft `self`. It is read on first use."""
        precision = {"auto": "int4"}.get(self._options.draft_quantize, self._options.draft_quantize)
        if BITS[precision] >= BITS[self._options.quantize]:
            raise InputError(
                "the draft self needs fewer bits than the target, but draft_quantize is "
                f"{precision} and quantize is {self._options.quantize}"
            )
        return self._load([0], [precision])[0].without_encoder()

    def with_drafts_in(self, precision: str) -> Self:
        """Returns a loader that shares this one's target, and has read the drafts again."""
        other, drafts = copy.copy(self), range(1, len(self._checkpoints))
        other.models = [self.models[0], *self._load(drafts, [precision] * len(drafts))]
        return other

    def _load(self, places: Sequence[int], quantize: Sequence[str]) -> list[Transformer]:
        options, configs = self._options, [one.config for one in self._checkpoints]
        everyones = partitionings(self.mesh, configs, options.dtype, options.draft_sharding)
        checkpoints, layouts = (
            [self._checkpoints[at] for at in places],
            [everyones[at] for at in places],
        )
        if not self._abstract:
            return load_models(checkpoints, options.dtype, options.kernel, layouts, quantize)
        return [
            outline_model(
                one.config, options.dtype, layout, self.backend, how.replace("auto", "none")
            )
            for one, layout, how in zip(checkpoints, layouts, quantize, strict=True)
        ]

    @functools.cached_property
    def unfilled_target(self) -> Transformer:
        """The target's shapes and shardings alone. Getting it reads no weights."""
        return declare_model(self.target.config, self._options.dtype, Partitioning(self.mesh))

    def draft_config(self, source: str) -> Config | HeadsConfig:
        """Returns the config of what a draft's `source` names. Getting it reads no weights."""
        return self._checkpoints[self._index[source]].config

    def draft_model(self, source: str) -> Transformer:
        """Returns the model, or the trained heads, that a draft's `source` names."""
        return self.models[self._index[source]]

    def engine(
        self, config: DraftConfig | None = None, model: Model | None = None, **fields: Any
    ) -> Engine:
        """Builds an engine on the shared weights.

        Args:
            config: How to draft. With None, decoding is plain.
            model: A draft model to use in place of the one that `config` names.
            **fields: Other fields of `Engine`, such as `verifier` and `batch_size`.

        Returns:
            The engine.
        """
        tokenizer = self.tokenizer  # A bad one is found before the weights are read.
        target, config, model_tokenizer = self.models[0], config or DraftConfig(), None
        if (index := self._index.get(config.model_name or "")) is not None:
            model = self.models[index] if model is None else model
            if config.intersect_tokenizers:
                model_tokenizer = self._checkpoints[index].open_tokenizer()
        if config.kind == "self" and config.k != 0:
            model = self.quantized_target
        drafter = config.drafter(target, tokenizer, model, model_tokenizer)
        if self._abstract:  # A drafter's own tables cannot be put on absent devices either.
            drafter = jax.tree.map(_without_values, drafter)
        return self._engine(target, drafter, fields)

    def engine_without_weights(self, **fields: Any) -> Engine:
        """Builds an engine that cannot decode, but can tokenize and check requests at once."""
        return self._engine(self.unfilled_target, None, fields)

    def _engine(self, target: Model, drafter: Drafter | None, fields: dict[str, Any]) -> Engine:
        fields = {"generation_config": self._defaults} | fields
        return Engine(target, drafter, self.tokenizer, self.target.end_tokens, **fields)


def _without_values(leaf: object) -> object:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf


def _open_draft(name: Named, target: Checkpoint) -> Checkpoint:
    try:
        return open_draft(name, target)
    except InputError as error:
        is_bare_word = isinstance(name, str) and not (
            "/" in name or name.startswith("random:") or os.path.isdir(name)
        )
        if not is_bare_word:
            raise
        raise InputError(  # It may be a mistyped method.
            f"{str(error).rstrip('.')}. A draft may also be lookup, suffix, recycle, self, skip "
            "or package.module:factory."
        ) from error


def tokenizer_for(target: Checkpoint, named: Location | None) -> Tokenizer | None:
    """Opens the tokenizer that is named, or else the target's own, if it has one."""
    if named is None:
        return target.open_tokenizer()
    return load_tokenizer(str(named), for_encoder=target.config.is_encoder_decoder)


def require_fit(target: Checkpoint, draft: Checkpoint) -> None:
    """Raises an `InputError` if the draft was made for a target of another shape or input."""
    require_same_audio(target, draft)
    if isinstance(draft.config, HeadsConfig):
        draft.config.require_fit(target.config)


def require_same_tokenizer(target: Checkpoint, draft: Checkpoint) -> None:
    """Raises an `InputError` if a token id means different things to the two models."""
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
