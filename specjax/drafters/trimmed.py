"""FR-Spec (Zhao et al., 2025): a draft model whose head has only the frequent tokens."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Output, Prefill, Tokens, Tree
from specjax.kernels.matmul import matmul, select_outputs
from specjax.models import Transformer


def frequent_tokens(vocab_size: int, count: int, texts: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Lower ids come first among equals, as tokenizers number their tokens roughly by frequency."""
    seen = np.zeros(vocab_size, np.int64)
    for text in texts:
        np.add.at(seen, np.asarray(text, int), 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count]).astype(np.int32)


class TrimmedCache(struct.PyTreeNode):
    inner: Any
    prompt: jax.Array  # [B, T] int32; past the vocabulary at padding, and where the head has it
    prompt_head: jax.Array  # [B, T, width]


class Trimmed(struct.PyTreeNode):
    """A model that gives no chance to a token unless it is kept, or is in the row's prompt.

    The target keeps all its tokens, so the others still arrive as corrections.
    """

    model: Transformer
    head: jax.Array
    column: jax.Array  # [V] int32: each token's output of `head`, or -1
    kept: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: Transformer, tokens: np.ndarray) -> Self:
        @jax.jit
        def select(weight: jax.Array) -> jax.Array:
            head = select_outputs(weight, jnp.asarray(tokens), model.head.inputs)
            return model.partitioning.constrain(head)

        weight = model.head.weight.get_value()
        only_declared = isinstance(weight, jax.ShapeDtypeStruct)
        head = (functools.partial(jax.eval_shape, select) if only_declared else select)(weight)
        column = np.full(model.vocab_size, -1, np.int32)
        column[tokens] = np.arange(len(tokens))
        return cls(model, head, jax.device_put(column), len(tokens))

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def is_encoder_decoder(self) -> bool:
        return self.model.is_encoder_decoder

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        prefill = self.model.prefill(prompt, room, hidden_layers)
        extra = jnp.where(prompt.mask & (self.column[prompt.ids] < 0), prompt.ids, self.vocab_size)
        head = self.model.partitioning.constrain(self.model.head.rows(prompt.ids), "batch")
        return prefill.replace(cache=TrimmedCache(prefill.cache, extra, head))

    def extend(
        self,
        cache: TrimmedCache,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[Output, TrimmedCache]:
        # XLA drops the whole head, whose logits nobody reads.
        output, inner = self.model.extend(cache.inner, tokens, offset, tree, (*hidden_layers, -1))
        *hidden, x = output.hidden
        logits = matmul(x, self.head, self.kept)[..., self.column]
        logits = jnp.where(self.column < 0, -jnp.inf, logits)
        in_prompt = jnp.einsum("bnw,btw->bnt", x, cache.prompt_head)
        logits = jax.vmap(lambda row, ids, own: row.at[:, ids].max(own, mode="drop"))(
            logits, cache.prompt, in_prompt
        )
        return Output(logits, tuple(hidden)), cache.replace(inner=inner)

    def commit(
        self, cache: TrimmedCache, count: jax.Array, path: jax.Array | None = None
    ) -> TrimmedCache:
        return cache.replace(inner=self.model.commit(cache.inner, count, path))
