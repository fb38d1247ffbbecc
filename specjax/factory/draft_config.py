"""From `--draft` and the options that go with it to a drafter."""

import dataclasses
import json
import logging
import os
from typing import Any

from specjax import defaults, drafters
from specjax.checkpoints import Checkpoint, Tokenizer
from specjax.checkpoints.tokenizers import token_texts
from specjax.core import Drafter, Model, Verifier, verify_block
from specjax.core.traits import is_coupled, is_straight_line
from specjax.core.verifiers import BLOCK_NEEDS_A_CHAIN
from specjax.drafters.heads.registry import import_method
from specjax.drafters.model import CATCH_UP_SLOTS
from specjax.drafters.predictor import predictor_traits
from specjax.drafters.trimmed import draft_vocabulary
from specjax.drafters.vocabularies import Vocabulary
from specjax.engine.request import valid_text
from specjax.errors import InputError
from specjax.factory.draft_spec import DraftSpec, draft_name
from specjax.factory.factories import has_parameter, make_drafter
from specjax.factory.heads import greatest_depth, heads_predictor
from specjax.factory.layer_skip import skipped_sublayers
from specjax.models import Transformer
from specjax.models.heads import Heads
from specjax.models.speech import speech_config
from specjax.options.fields import check_whole
from specjax.options.loading import MAX_K, DraftOptions
from specjax.system.locations import Location

logger = logging.getLogger(__name__)

MIN_LOOKUP_MATCH = 3  # Under `lookup+`. A shorter match is right less often than a model is.


@dataclasses.dataclass(frozen=True)
class DraftConfig(DraftSpec, DraftOptions):
    """A drafting method and its options. They are checked before anything is loaded.

    Attributes:
        draft: A value of `--draft`.
        k: The draft length, or a tree's depth. None is the method's default.
        auto: In each round, draft only as much as is expected to pay, up to `k`.
    """

    k: int | None = None
    auto: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        DraftOptions.__post_init__(self)
        DraftSpec.__post_init__(self)
        if self.k is not None:
            check_whole("k", self.k, 0, MAX_K)
        if self.tree_rates:
            drafters.best_tree(self.tree_rates, 1, 1)  # This refuses rates that are impossible.
        self._refuse_unused_options()

    @property
    def model_name(self) -> str | None:
        """The model to load for it: its `source`, or the checkpoint that a factory wants loaded."""
        if self.kind == "factory" and self.draft_checkpoint and has_parameter(self.source, "model"):
            return os.fspath(self.draft_checkpoint)
        return self.source if self.kind == "model" else None

    def check_verifier(self, verifier: Verifier | None) -> None:
        """Raises an `InputError` if the verifier would not be exact for this method's drafts."""
        if verifier is verify_block and (self.tree or self.kind == "recycle"):
            raise InputError(BLOCK_NEEDS_A_CHAIN)

    def drafter(
        self,
        target: Model,
        tokenizer: Tokenizer | None = None,
        model: Model | Heads | None = None,
        model_tokenizer: Tokenizer | None = None,
    ) -> Drafter | None:
        """Builds the drafter.

        Args:
            target: The model to draft for.
            tokenizer: The target's tokenizer.
            model: The draft model or trained heads that `model_name` names, if any; or for `self`,
                the quantized target.
            model_tokenizer: That model's own tokenizer, for `intersect_tokenizers`.

        Returns:
            The drafter, or None for plain decoding.
        """
        if self.kind == "none" or self.k == 0:
            return None
        given = (target, tokenizer, model, model_tokenizer)
        if self.k is None and (depth := self._own_depth(target, model)):
            return dataclasses.replace(self, k=depth).drafter(*given)
        if not self.auto or self.kind == "factory":
            return self._fixed_drafter(*given)
        places, on_cpu = max(self.tree, defaults.CPU_AUTO_PLACES), not is_straight_line(target)
        if not on_cpu:  # An accelerator's budget counts each row's root too.
            places = max(self.tree + 1, defaults.AUTO_PLACES)
        longest = dataclasses.replace(self, k=self.k or self._auto_depth(target))
        return drafters.AutoDrafter.of(
            longest._fixed_drafter(*given), places=places, sizes_rows=on_cpu
        )

    def _fixed_drafter(
        self,
        target: Model,
        tokenizer: Tokenizer | None,
        model: Model | Heads | None,
        model_tokenizer: Tokenizer | None,
    ) -> Drafter:
        if self.kind == "lookup":
            return drafters.LookupDrafter(self.k or defaults.LOOKUP_K)
        if self.kind == "suffix":
            return drafters.SuffixDrafter.of(self.k or defaults.SUFFIX_K)
        drafter: Drafter
        if self.kind == "factory":
            checkpoint = self.draft_checkpoint and os.fspath(self.draft_checkpoint)
            offered: dict[str, object] = {"target": target, "tokenizer": tokenizer, "model": model}
            offered |= {"k": self.k, "tree": self.tree or None, "checkpoint": checkpoint}
            drafter = make_drafter(self.source, offered, json.loads(str(self.draft_options or {})))
        elif self.kind == "recycle":
            rates = self.tree_rates or defaults.RECYCLE_RATES
            size, depth = self.tree or defaults.RECYCLE_TREE, self.k or defaults.RECYCLE_DEPTH
            shape = drafters.best_tree(rates, size, depth)
            drafter = drafters.RecycleDrafter.of(target.vocab_size, shape)
        elif self.kind == "skip":
            skipped = skipped_sublayers(self.source, target, tokenizer, self._depth)
            drafter = self._chain_or_tree(drafters.SkipPredictor(skipped))
        elif self.kind == "self":
            assert isinstance(model, Transformer)
            drafter = self._chain_or_tree(drafters.SelfPredictor(model))
        elif isinstance(model, Heads):
            drafter = self._from_heads(target, model)
        else:
            assert model is not None
            vocabulary = self._vocabulary(target, tokenizer, model, model_tokenizer)
            predictor = self._model_predictor(model, vocabulary, model_tokenizer or tokenizer)
            drafter = self._chain_or_tree(predictor)
        if not self.copies_first:
            return drafter
        lookup = drafters.LookupDrafter(max(self._depth, defaults.LOOKUP_K), MIN_LOOKUP_MATCH)
        return drafters.FallbackDrafter(lookup, drafter)

    @property
    def _depth(self) -> int:
        return min(self.k or defaults.TREE_DEPTH, self.tree) if self.tree else self.k or defaults.K

    def _own_depth(self, target: Model, model: Model | Heads | None) -> int | None:
        """The default K of a draft that was trained to predict a fixed number of tokens."""
        if self.kind != "model":
            return None
        if not isinstance(model, Heads):
            return None if _mask_token(model) is None else defaults.PARD_K
        if (most := greatest_depth(model.config)) is None:
            return None
        if import_method(model.config.method).drafts_a_block:
            return min(most, MAX_K)
        return min(most, (self.auto and self._auto_depth(target)) or self._depth)

    def _auto_depth(self, target: Model) -> int | None:
        """The longest chain under `auto`. Other methods keep their own default depth."""
        if self.tree or self.kind in ("lookup", "suffix", "recycle"):
            return None
        is_native = isinstance(target, Transformer) and target.is_native
        return defaults.NATIVE_AUTO_K if is_native else defaults.AUTO_K

    def _refuse_unused_options(self) -> None:
        predicts = self.kind in ("model", "self", "skip")
        fixed = self.kind == "recycle" or (predicts and self.tree and self.tree_shape == "fixed")
        needs = {
            "tree": (
                self.kind not in ("none", "lookup", "suffix"),
                "a draft model, skip or recycle",
            ),
            "tree_shape": (fixed, "a tree from a draft model or skip"),
            "tree_rates": (fixed, "a fixed tree"),
            "confidence": (predicts, "a draft model or skip"),
            "draft_vocab": (self.kind == "model", "a draft model"),
            "draft_options": (self.kind == "factory", "a package.module:factory"),
            "draft_checkpoint": (self.kind == "factory", "a package.module:factory"),
            "intersect_tokenizers": (self.kind == "model", "a draft model"),
        }
        unset = vars(DraftOptions())
        for name, (applies, needed) in needs.items():
            if vars(self)[name] != unset[name] and not applies:
                flag = name.replace("_", "-").replace("options", "option")
                raise InputError(f"{name} does nothing here: --{flag} needs {needed}")
        if self.draft_vocab_texts and not self.draft_vocab:
            raise InputError(
                "--draft-vocab-from (draft_vocab_texts) does nothing without a draft_vocab"
            )
        if fixed and self.confidence:
            raise InputError(
                "a fixed tree's nodes are sampled, and dropping one for its own probability is not "
                "exact; use confidence with a chain or a dynamic tree"
            )

    def _chain_or_tree(self, predictor: drafters.Predictor) -> Drafter:
        if not self.tree:
            return drafters.ChainDrafter(predictor, self._depth, self.confidence)
        if self.tree_shape == "dynamic":
            in_one_pass = predictor_traits(predictor).ignores_path
            kind = drafters.BlockTreeDrafter if in_one_pass else drafters.DynamicTreeDrafter
            return kind(predictor, self.tree, self._depth, self.confidence)
        shape = drafters.best_tree(self.tree_rates or defaults.TREE_RATES, self.tree, self._depth)
        return drafters.FixedTreeDrafter(predictor, shape)

    def _model_predictor(
        self, model: Model, vocabulary: Vocabulary, tokenizer: Tokenizer | None
    ) -> drafters.ModelPredictor:
        trimmed, sits_out = self._trimmed(model, tokenizer), self.copies_first or self.auto
        behind = CATCH_UP_SLOTS if sits_out else 4 * self.intersect_tokenizers
        if (mask_token := _mask_token(model)) is None:
            slots = max(behind, self._depth + 1 if self.tree else 2)
            return drafters.ModelPredictor(trimmed, vocabulary, slots)
        slots = max(behind, self._depth + 1)  # Its one pass also reads all that a round emitted.
        return drafters.PardPredictor(trimmed, vocabulary, slots, mask_token, self._depth)

    def _from_heads(self, target: Model, heads: Heads) -> Drafter:
        if self.draft_vocab or self.intersect_tokenizers:
            raise InputError(
                "trained heads use the target's tokenizer, and the vocabulary that they were "
                "trained with; leave out draft_vocab and intersect_tokenizers"
            )
        predictor = heads_predictor(heads, target, self._depth)
        return self._chain_or_tree(predictor)

    def _vocabulary(
        self, target: Model, ours: Tokenizer | None, model: Model, theirs: Tokenizer | None
    ) -> Vocabulary:
        if not self.intersect_tokenizers:
            return drafters.SharedIds(model.vocab_size, target.vocab_size)
        if speech_config(model):
            raise InputError("a speech model drafts with its target's tokens, not an intersection")
        if ours is None or theirs is None:
            raise InputError("intersect_tokenizers needs both models to have a tokenizer")
        start = [] if model.is_encoder_decoder else theirs.encode("")
        texts = token_texts(ours, target.vocab_size), token_texts(theirs, model.vocab_size)
        return drafters.Intersection.of(*texts, target.vocab_size, start)

    def _trimmed(self, model: Model, tokenizer: Tokenizer | None) -> Model:
        if not self.draft_vocab:
            return model
        if self.draft_vocab >= model.vocab_size:
            raise InputError(f"draft_vocab must be below the draft's {model.vocab_size} tokens")
        if not isinstance(model, Transformer):
            raise InputError(f"draft_vocab trims a model's output head, and {self.source} has none")
        if self.draft_vocab_texts and tokenizer is None:
            raise InputError("counting tokens in texts needs a tokenizer, and the draft has none")
        texts = map(valid_text, self.draft_vocab_texts)
        counted = map(tokenizer.encode, texts) if tokenizer else ()
        kept = draft_vocabulary(model.config, self.draft_vocab, counted)
        return drafters.Trimmed.of(model, kept)


def _mask_token(model: object) -> int | None:
    return model.config.mask_token if isinstance(model, Transformer) else None


def draft_config_for(
    draft: Location | Checkpoint | None,
    k: int | str | None,
    verifier: Verifier | None = None,
    **options: Any,
) -> DraftConfig:
    """Makes the config that `load` would, where `k` may be "auto".

    Args:
        draft: The draft, as `load` takes it.
        k: A number, "auto", or None for the method's default.
        verifier: The verifier, or None if the drafter is to choose it.
        **options: Fields of `DraftOptions`.

    Returns:
        The config. Under "auto", K adapts only if the verifier's output does not depend on it.
    """
    auto = k == "auto" and (verifier is None or is_coupled(verifier))
    config = DraftConfig(draft_name(draft), None if isinstance(k, str) else k, auto=auto, **options)
    config.check_verifier(verifier)
    if k == "auto" and not auto and config.kind not in ("none", "factory"):
        logger.info("K stays fixed, because with this verifier a seed's text would depend on it")
    return config
