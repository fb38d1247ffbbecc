"""The unigram and bigram drafts of Leviathan et al. (Table 3). Exact, like any drafter.

A table of counts is a model with no cache, so `ChainDrafter.of` drafts from it.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Output, Prefill, Tokens, Tree
from specjax.errors import InputError


class NGram(struct.PyTreeNode):
    """q(x | t) is the listed probability of x after t, plus what is left over times the unigram."""

    unigram: jax.Array  # [V]
    followers: jax.Array  # [V, F] int32; F is 0 in a unigram model
    follower_probs: jax.Array  # [V, F]
    # Drafting for an encoder-decoder, the first token follows this and not the prompt.
    start_token: int | None = struct.field(pytree_node=False, default=None)
    context_length = 2**31 - 1

    @property
    def vocab_size(self) -> int:
        return len(self.unigram)

    @property
    def is_encoder_decoder(self) -> bool:
        return self.start_token is not None

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        if self.start_token is not None:
            prompt = Tokens(
                jnp.full_like(prompt.ids[:, :1], self.start_token), jnp.ones_like(prompt.length)
            )
        return Prefill(None, prompt)

    def extend(
        self,
        cache: None,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[Output, None]:
        def after(token: jax.Array) -> jax.Array:
            listed = self.follower_probs[token]
            return ((1 - listed.sum()) * self.unigram).at[self.followers[token]].add(listed)

        return Output(jnp.log(jax.vmap(jax.vmap(after))(tokens.ids))), cache

    def commit(self, cache: None, count: jax.Array, path: jax.Array | None = None) -> None:
        return cache


def fit_ngram(
    texts: Iterable[Sequence[int]],
    vocab_size: int,
    order: int = 2,
    start_token: int | None = None,
    max_followers: int = 64,
) -> NGram:
    """Counts token ids. A bigram is mixed with the unigram by Witten-Bell smoothing."""
    if order not in (1, 2):
        raise InputError(f"order must be 1 or 2, not {order!r}")
    counts = np.zeros(vocab_size)
    following: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for text in texts:
        if not all(0 <= token < vocab_size for token in text):
            raise InputError(f"a text has a token id outside the vocabulary of {vocab_size}")
        np.add.at(counts, np.asarray(text, int), 1)
        for before, token in itertools.pairwise(
            text if start_token is None else [start_token, *text]
        ):
            following[before][token] += 1
    if not counts.any():
        raise InputError("there are no tokens to count")

    width = max_followers if order == 2 else 0
    followers, probs = (
        np.zeros((vocab_size, width), np.int32),
        np.zeros((vocab_size, width), np.float32),
    )
    for before, seen in following.items():
        total = seen.total() + len(seen)
        for rank, (token, count) in enumerate(seen.most_common(width)):
            followers[before, rank], probs[before, rank] = token, count / total
    unigram = (counts / counts.sum()).astype(np.float32)
    return NGram(
        jax.device_put(unigram), jax.device_put(followers), jax.device_put(probs), start_token
    )
