"""The ways in which `tune` may draft, the promising ones first, with its doubt about each other."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from specjax import defaults
from specjax.core import theory
from specjax.engine import Engine
from specjax.engine.tokenizing import TokenizedRequest
from specjax.factory import ModelLoader
from specjax.factory.draft_config import MIN_LOOKUP_MATCH, DraftConfig, draft_config_for
from specjax.factory.factories import verifier_named
from specjax.factory.heads import greatest_depth
from specjax.kernels import quantization_of
from specjax.measure.agreement import Agreement, accepted_lengths, agreements
from specjax.measure.race import Race
from specjax.models.heads import HeadsConfig
from specjax.models.sizes import parameters_in_a_step

Keywords = dict[str, Any]  # The keywords of `load`.
Way = tuple[Keywords, str]  # With the reason to doubt it, or "".

TREE = 8
TRIMMED_SHARE = 4  # A trimmed vocabulary keeps one token in this many.
WIDE_PASS = 1.8  # In plain steps. If verifying a whole tree takes longer, a chain does better.
REPLAYED = 16  # The most prompts that are replayed.
CLOSE = 0.9  # Another draft model is worth timing if it has this share of the best one's speed.
TRIMMED_SAVING = 0.5  # Of the head's dropped rows. Spreading the logits out again takes the rest.
COPIED = 0.15  # Lookup helps a draft model only if this share of the text repeats earlier text.
INT4_COST = 0.75  # The time of a draft step in int4, over that in int8.
SELF_ALPHA, SELF_C = 0.88, 0.4  # What is expected of the draft `self`.
KS = range(1, defaults.NATIVE_AUTO_K + 1)


def as_arguments(options: Keywords) -> list[str]:
    """Returns keywords of `load` as command-line flags."""
    pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in options.items())
    return [word for pair in pairs for word in pair]


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A draft model's chain, with its replayed speed-up at each of `KS` under the two rules."""

    settings: Keywords
    gumbel: list[float]
    token: list[float]


class Shortlist:
    """Ranks the ways to use some drafts, from one decoding and the cost of verifying."""

    def __init__(
        self,
        loader: ModelLoader,
        drafts: Sequence[DraftConfig],
        plain: Engine,
        rows: Sequence[TokenizedRequest],
    ) -> None:
        self._loader, self._drafts, self._plain, self._rows = loader, drafts, plain, rows
        self._models = {
            one.draft: loader.draft_config(one.source)
            for one in drafts
            if one.kind == "model" and not one.copies_first
        }

    def engine(self, way: Keywords) -> Engine:
        """Builds the engine of one way."""
        verifier = verifier_named(way.get("verifier"))
        keywords: Keywords = way | {"verifier": verifier}
        loader = self._in_int4 if keywords.pop("draft_quantize", None) else self._loader
        config = draft_config_for(**keywords)
        return loader.engine(config, verifier=verifier, batch_size=self._plain.batch_size)

    @functools.cached_property
    def _in_int4(self) -> ModelLoader:
        return self._loader.with_drafts_in("int4")

    def ways(self, race: Race) -> Iterator[Way]:
        """Yields each way once. The caller must enter the first, prompt lookup, in the race."""
        yield _auto("lookup"), ""
        verifying = self._verifying(race.engines[0])
        chains, found = self._chains(verifying)
        chains.sort(key=lambda one: -max(one.gumbel))
        best = {one.settings["draft"]: one for one in reversed(chains)}
        leading = [one for one in chains if one is best[one.settings["draft"]]]
        leading = [one for one in leading if max(one.gumbel) >= CLOSE * max(chains[0].gumbel)]
        # A variant's cost is only estimated, so it must beat the draft as `load` would give it.
        as_loaded = [{"draft": one.settings["draft"]} for one in leading]
        leading = [one for one in chains if one in leading or one.settings in as_loaded]
        yield from ((_auto(**one.settings), "") for one in leading)
        others = [
            one.draft for one in self._drafts if one.draft not in (*best, "lookup", "recycle")
        ]
        yield from ((_auto(name), "") for name in others)
        yield from self._fixed(chains[:1], [name for name in others if name in self._models])

        named = [*dict.fromkeys(one.settings["draft"] for one in leading), *others]
        wide = f"verifying {TREE} tokens takes {verifying[TREE]:.1f} steps" * (
            verifying[TREE] > WIDE_PASS
        )
        copies = "the text repeats too little" * (_copied(self._rows, found) < COPIED)
        for name in self._models:
            slower = "its chain is slower than another's" * (name not in named)
            yield _auto(name, tree=TREE), slower or wide
            yield _auto(f"lookup+{name}"), slower or copies
        if "self" not in others and quantization_of(self._plain.target) is None:
            rounds = {k: verifying[k] + k * SELF_C for k in KS}
            hope = max(theory.expected_tokens(SELF_ALPHA, k) / rounds[k] for k in KS)
            is_beaten = chains and max(chains[0].gumbel) > CLOSE * hope
            yield _auto("self"), "a draft model should be as fast" * bool(is_beaten)
        yield _auto("recycle"), wide * bool(self._models)
        for one in chains:
            if one not in leading:
                share = max(one.gumbel) / max(chains[0].gumbel)
                yield _auto(**one.settings), f"replayed, it has {share:.0%} of the best speed"

    def _fixed(self, chains: Sequence[_Chain], heads: Sequence[str]) -> Iterator[Way]:
        """Yields the fixed K that is worth timing beside `auto`, for the best chain and for heads.

        Block verification accepts more sampled tokens, but changes a seed's text. And without the
        native kernels, the padding of a short draft under `auto` costs as much as its tokens.
        """
        ks = [(one.settings, _best_k(one.token), _best_k(one.gumbel)) for one in chains]
        for name in heads:
            k = min(defaults.K, greatest_depth(self._models[name]) or defaults.K)
            ks.append(({"draft": name}, k, k))
        for settings, for_block, for_gumbel in ks:
            if not self._loader.models[0].is_native:
                yield settings | {"k": for_gumbel, "verifier": "gumbel"}, ""
            if any(row.settings.temperature for row in self._rows):
                yield settings | {"k": for_block}, ""

    def _verifying(self, lookup: Engine) -> list[float]:
        """Returns the time of a round with 0 to 8 drafted tokens that cost nothing, in steps.

        Only a CPU has such a profile. On an accelerator, a small batch's pass hardly grows.
        """
        costs = lookup.runner.costs.get(lookup.shape_of(self._rows).batch)
        if costs is None or lookup.runner.straight_line:
            return [1.0] * (TREE + 1)
        return (costs[1] / costs[1, 0]).tolist()

    def _chains(self, verifying: list[float]) -> tuple[list[_Chain], list[Agreement]]:
        """Replays each draft model, whole and with a trimmed vocabulary."""
        variants, target = list[tuple[Keywords, float]](), self._loader.target.config
        for name, config in self._models.items():
            # Only a model that drafts token by token can be replayed.
            if not isinstance(config, HeadsConfig) and config.mask_token is None:
                # A step is bound by memory, so c is estimated from the weights that it reads.
                kept, weights = config.vocab_size // TRIMMED_SHARE, parameters_in_a_step(config)
                saved = (config.vocab_size - kept) * config.width * TRIMMED_SAVING
                own: list[tuple[Keywords, float]] = [
                    ({"draft": name}, weights),
                    ({"draft": name, "draft_vocab": kept}, weights - saved),
                ]
                variants += own
                if self._loader.models[0].is_native:  # The others are then in int8.
                    variants += [(a | {"draft_quantize": "int4"}, INT4_COST * b) for a, b in own]
        if not variants:
            return [], []
        drafters: list = [self.engine(settings | {"k": 1}).drafter for settings, _ in variants]
        batched = self._plain.replace(batch_size=max(self._plain.batch_size, REPLAYED))
        [found] = agreements(batched, drafters, [self._rows[:REPLAYED]])
        tokens, step = sum(len(one.matches) for one in found), parameters_in_a_step(target)

        def speedups(accepted: list[np.ndarray], c: float) -> list[float]:
            return [
                tokens / accepted_lengths(accepted, k).sum() / (verifying[k] + k * c) for k in KS
            ]

        return [
            _Chain(
                settings,
                speedups([one.matches[:, at] for one in found], weights / step),
                speedups([one.chances[:, at] for one in found], weights / step),
            )
            for at, (settings, weights) in enumerate(variants)
        ], found


def _copied(rows: Sequence[TokenizedRequest], found: Sequence[Agreement]) -> float:
    """Returns the share of output tokens that `lookup+` could copy, or 1 with no outputs."""
    repeats: list[bool] = []
    for row, one in zip(rows, found, strict=False):
        text, seen = row.prompt + one.completion.tokens, set[tuple]()
        for end in range(1, len(text) + 1):
            ngram = tuple(text[max(0, end - MIN_LOOKUP_MATCH - 1) : end])
            repeats += [ngram in seen] * (end > len(row.prompt))
            seen.add(ngram)
    return float(np.mean(repeats or [True]))


def _best_k(speedups: Sequence[float]) -> int:
    return KS[np.argmax(speedups)]


def _auto(draft: str, **options: int | str) -> Keywords:
    return {"draft": draft, "k": "auto", **options}
