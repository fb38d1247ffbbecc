"""The records that models, drafters and verifiers pass to one another.

A draft is a tree of nodes. Node 0, the root, is the last committed token, and node i is the draft's
token i - 1. Most drafts are chains, which leave the tree fields None and so do no tree arithmetic.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import rows


class Tokens(struct.PyTreeNode):
    """A batch of token sequences of different lengths, padded on the right.

    There is no padding id: only `length` tells where a row ends.
    """

    ids: jax.Array  # [B, T] int32
    length: jax.Array  # [B] int32

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], width: int | None = None) -> Self:
        """Pads lists of token ids into a batch on the device.

        Args:
            sequences: The token ids of each of the B rows.
            width: The padded length T. The default is the length of the longest row.

        Returns:
            The batch, with ids of shape [B, T].
        """
        lengths = np.array([len(sequence) for sequence in sequences], np.int32)
        ids = np.zeros((len(sequences), width or max(1, int(lengths.max()))), np.int32)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence)] = sequence
        return cls(jax.device_put(ids), jax.device_put(lengths))

    @property
    def mask(self) -> jax.Array:
        """[B, T] bool: true at real tokens and false at padding."""
        return rows.first(self.length, self.ids.shape[1])

    @property
    def last(self) -> jax.Array:
        """[B] int32: the last token of each row."""
        return rows.take(self.ids, self.length - 1)

    @property
    def encoded_length(self) -> jax.Array:
        """[B] int32: the length of an encoder's output for this prompt."""
        return self.length

    def for_draft(self, target: "Prefill") -> Self:
        """Returns this prompt as a draft model reads it, once the target has."""
        return self


class History(struct.PyTreeNode):
    """The committed tokens: the decoder's prompt, followed by the output so far.

    For an encoder-decoder such as T5, the decoder's prompt is its start token.
    """

    tokens: Tokens
    prompt_length: jax.Array  # [B] int32

    @property
    def generated(self) -> jax.Array:
        """[B] int32: the number of output tokens in each row."""
        return self.tokens.length - self.prompt_length

    def append(self, new: Tokens) -> Self:
        """Returns the history with each row of `new` added to the end of the same row."""
        ids = rows.write(self.tokens.ids, self.tokens.length, new.ids, new.length)
        return self.replace(tokens=Tokens(ids, self.tokens.length + new.length))


class Tree(struct.PyTreeNode):
    """The shape of a token tree of M nodes, for tree attention and verification.

    Every parent comes before its children. A verifier tries siblings in the order of their indices.
    """

    parents: jax.Array  # [B, M - 1] int32: the parents of nodes 1 to M - 1
    depth: jax.Array  # [B, M] int32, 0 at the root
    ancestor_mask: jax.Array  # [B, M, M] bool: entry (i, j) is true if j is i or its ancestor
    max_depth: int = struct.field(pytree_node=False)  # K

    @classmethod
    def from_parents(cls, parents: jax.Array, max_depth: int | None = None) -> Self:
        """Builds a tree's depths and attention mask from its parent indices.

        Args:
            parents: [B, M - 1] integers, where `parents[b, i]` is the parent of node i + 1.
            max_depth: A static upper bound on the depth, M - 1 by default. A tight bound saves a
                little work.

        Returns:
            The tree of M nodes.
        """
        size = parents.shape[1] + 1
        max_depth = size - 1 if max_depth is None else max_depth
        parent = jnp.pad(parents, ((0, 0), (1, 0)))
        ancestor_mask = jnp.eye(size, dtype=bool) | (parent[..., None] == jnp.arange(size))
        for _ in range(max_depth.bit_length()):  # Each pass doubles the ancestors covered.
            ancestor_mask |= rows.take(ancestor_mask, parent)
            parent = rows.take(parent, parent)
        return cls(
            parents.astype(jnp.int32),
            ancestor_mask.sum(-1, dtype=jnp.int32) - 1,
            ancestor_mask,
            max_depth,
        )

    def path_to(self, node: jax.Array) -> jax.Array:
        """Returns the path [K + 1] from the root down to `node`, padded with zeros.

        The tree must be that of a single row, with no batch axis, as a verifier receives it.
        """
        at_depth = self.depth == jnp.arange(self.max_depth + 1)[:, None]
        return jnp.argmax(at_depth & rows.look_up(self.ancestor_mask, node), axis=1).astype(
            jnp.int32
        )


class Draft(struct.PyTreeNode):
    """The tokens that a drafter proposes in one round.

    Attributes:
        tokens: [B, N] int32, the proposed tokens.
        probs: [B, N, V] float32, the distribution q that each token was drawn from, given its
            earlier siblings. The output is exact only if this is the true q. A drafter that picks
            its tokens deterministically may give None, and the loop then makes q one-hot.
        length: [B] int32, the number of real tokens in each row. The rest are placeholders.
        tree: The shape of the root and the N tokens, or None for a chain.
        cache: The target's KV cache, from a drafter that has written to its pending slots, as layer
            skipping does. Otherwise it is None.
        token_probs: [B, N], the `soft_distribution` of the draft at each token. It is only for the
            log, and is wanted only if `turn.sampling.details` is set. The default is `probs`.
        allowed: [B, N + 1, W] uint32, or None. A grammar allows token t after a node if bit t % 32
            of its word t // 32 is set. The engine sets it, and the next field.
        hinted: [B] bool, or None: the rows whose draft is the host's, and not the drafter's.
    """

    tokens: jax.Array
    probs: Any  # It is an array by the time a verifier reads it.
    length: jax.Array
    tree: Tree | None = None
    cache: Any = None
    token_probs: jax.Array | None = None
    allowed: jax.Array | None = None
    hinted: jax.Array | None = None

    def with_probs(self, vocab_size: int) -> Self:
        """Returns the draft with one-hot `probs` [B, N, V] if it had none."""
        if self.probs is not None:
            return self
        return self.replace(probs=jax.nn.one_hot(self.tokens, vocab_size, dtype=jnp.float32))

    def replaced_by(self, chain: "Draft", chosen: jax.Array, vocab_size: int) -> Self:
        """Returns the draft with a chain in the `chosen` [B] rows, as wide as the wider."""
        size = max(self.tokens.shape[1], chain.tokens.shape[1])

        def either(of_chain: jax.Array, own: jax.Array) -> jax.Array:
            def padded(array: jax.Array) -> jax.Array:
                return jnp.pad(array, [(0, 0), (0, size - array.shape[1]), (0, 0)][: array.ndim])

            return jax.vmap(jnp.where)(chosen, padded(of_chain), padded(own))

        shown, tree = self.token_probs, self.tree
        if tree is not None:
            depth = max(tree.max_depth, chain.tokens.shape[1])
            tree = Tree.from_parents(either(chain.parents, self.parents), depth)
        return self.replace(
            tokens=either(chain.tokens, self.tokens),
            probs=either(*(one.with_probs(vocab_size).probs for one in (chain, self))),
            length=jnp.where(chosen, chain.length, self.length),
            tree=tree,
            token_probs=None if shown is None else either(jnp.ones(chain.tokens.shape), shown),
        )

    def paths(self, first_node: jax.Array | int, count: int) -> jax.Array:
        """Returns flags [B, count, N] for the tokens on the path to each of `count` nodes."""
        batch, size = len(self.tokens), self.tokens.shape[1] + 1
        chain = jnp.tril(jnp.ones((batch, size, size), bool))
        ancestor_mask = chain if self.tree is None else self.tree.ancestor_mask
        return jax.lax.dynamic_slice_in_dim(ancestor_mask, first_node, count, axis=1)[:, :, 1:]

    @property
    def parents(self) -> jax.Array:
        """[B, N] int32: the node that each token follows, in a chain or in a tree."""
        if self.tree is not None:
            return self.tree.parents
        return jnp.broadcast_to(jnp.arange(self.tokens.shape[-1]), self.tokens.shape)


class Verdict(struct.PyTreeNode):
    """A verifier's decision: which drafted tokens are accepted, and the token that follows them.

    A verifier returns it for one row, without the batch axis.
    """

    num_accepted: jax.Array  # [B] int32
    token: jax.Array  # [B] int32: the correction after a rejection, or else the bonus token
    path: jax.Array | None = None  # [B, K + 1] int32: in a tree, the root and the accepted nodes


class Output(struct.PyTreeNode):
    """The result of one forward pass over N tokens."""

    logits: jax.Array  # [B, N, V] float32, for the token that follows each input
    hidden: tuple[jax.Array, ...] = ()  # [B, N, width] for each requested layer


class Prefill(struct.PyTreeNode):
    """The result of a model's prefill over a batch of prompts."""

    cache: Any  # The model's KV cache, which only the model looks inside.
    context: Tokens  # The decoder's input. The cache holds all but its last token.
    hidden: tuple[jax.Array, ...] = ()  # [B, T, width] at the cached tokens, per requested layer
    encoded: jax.Array | None = None  # [B, S, width], an encoder's output


class Outcome(struct.PyTreeNode):
    """The result of a round, from which a drafter updates its state."""

    draft: Draft
    nodes: Tokens  # [B, N + 1], the root and the draft; empty in a finished row
    output: Output  # the target's, at all N + 1 nodes
    path: jax.Array  # [B, K + 1] int32, the node that each emitted token follows
    emitted: Tokens  # [B, K + 1], cut by the stop rules; empty in a finished row
    # These two are as in the round's `Turn`. With them, `distribution` turns the logits into p.
    history: History | None = None
    sampling: Any = None  # A `Sampling`.
