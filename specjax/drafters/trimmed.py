"""FR-Spec (Zhao et al., 2025): a draft whose LM head is trimmed to the frequent tokens.

Unlike the paper's, the head also has the tokens of each row's prompt. The target keeps its whole
vocabulary, so its distribution is preserved: any other token arrives as a correction.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from specjax.core import Output, Prefill, Tokens, Tree, row_state
from specjax.kernels.attention import soft_cap
from specjax.kernels.layouts import Weight, select_outputs, take_rows
from specjax.kernels.matmul import Multiply, matmul
from specjax.models import Config, SpeechConfig, Transformer
from specjax.models.cache import KVCache


def frequent_tokens(vocab_size: int, count: int, texts: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Chooses a draft vocabulary.

    Args:
        vocab_size: The size of the whole vocabulary.
        count: How many tokens to keep.
        texts: Token ids to count. Ties go to the lower id, since tokenizers number their tokens
            roughly by frequency. So with no texts, the lowest ids are kept.

    Returns:
        The `count` most frequent ids in ascending order, as int32.
    """
    seen = np.zeros(vocab_size, np.int64)
    for text in texts:
        np.add.at(seen, np.asarray(text, int), 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count]).astype(np.int32)


def draft_vocabulary(config: Config, count: int, texts: Iterable[Sequence[int]]) -> np.ndarray:
    """Returns `frequent_tokens`. A speech model also keeps its end token and its timestamps."""
    kept = frequent_tokens(config.vocab_size, count, texts)
    if not isinstance(config, SpeechConfig):
        return kept
    timing = [config.end_token, *range(config.first_timestamp, config.vocab_size)]
    return np.union1d(kept, timing).astype(np.int32)


class PromptHead(struct.PyTreeNode):
    """The LM head's rows for the tokens of each prompt that the draft vocabulary lacks."""

    ids: jax.Array  # [B, T] int32; V in place of padding, a repeat or a token that is kept anyway
    weight: jax.Array  # [B, T, width]

    def insert(self, one: Self, row: jax.Array) -> Self:
        return row_state.put(self, one, row)

    def resize(self, like: Self) -> Self:
        """The ids are sorted, so only padding is ever cut. New padding is past any vocabulary."""
        ids = row_state.fit(self.ids, like.ids.shape, np.iinfo(np.int32).max)
        return self.replace(ids=ids, weight=row_state.fit(self.weight, like.weight.shape))


class TrimmedHead(struct.PyTreeNode):
    """An LM head whose columns are the kept tokens, and then the tokens of the row's prompt."""

    weight: Weight
    column: jax.Array  # [V] int32: which output of `weight` each token is, or -1
    kept: int = struct.field(pytree_node=False)
    multiply: Multiply = struct.field(pytree_node=False, default=matmul)
    cap: float | None = struct.field(pytree_node=False, default=None)  # The model's `logit_cap`.
    is_whole: bool = struct.field(pytree_node=False, default=False)  # Column i is token i.

    @classmethod
    def of(cls, model: Transformer, tokens: np.ndarray, plain: DTypeLike | None = None) -> Self:
        """Copies the rows of `tokens` from a model's LM head, or shares it if they are all of it.

        Args:
            model: The model, which may have only shapes.
            tokens: The ids to keep, [kept].
            plain: If given, the copy is a plain [kept, width] array of this dtype, which gradients
                can pass through. Otherwise it is packed or quantized as the model's head is.
        """

        @jax.jit
        def select(weight: Weight) -> Weight:
            arguments = (weight, jnp.asarray(tokens), model.head.inputs)
            head = take_rows(*arguments).astype(plain) if plain else select_outputs(*arguments)
            return model.partitioning.constrain(head)

        weight = model.head.weight.get_value()
        only_declared = isinstance(weight, jax.ShapeDtypeStruct)
        is_whole = np.array_equal(tokens, np.arange(model.vocab_size))
        if plain or not is_whole:
            weight = jax.eval_shape(select, weight) if only_declared else select(weight)
        column = np.full(model.vocab_size, -1, np.int32)
        column[tokens] = np.arange(len(tokens))
        return cls(
            weight, jax.device_put(column), len(tokens), cap=model.logit_cap, is_whole=is_whole
        )

    def for_prompt(self, model: Transformer, prompt: Tokens) -> PromptHead:
        """Gathers the rows of `model`'s LM head that the prompts need and this head lacks."""
        absent = self.column.size
        ids = jnp.where(prompt.mask & (self.column[prompt.ids] < 0), prompt.ids, absent)
        ids = jnp.sort(ids, axis=1)
        ids = jnp.where(jnp.diff(ids, axis=1, prepend=-1) > 0, ids, absent)
        rows = model.head.rows(jnp.minimum(ids, absent - 1))
        return PromptHead(ids, model.partitioning.constrain(rows, "batch"))

    def logits(self, x: jax.Array, prompt: PromptHead | None) -> jax.Array:
        """Returns the logits [B, N, V] of `x` [B, N, width], with -inf for other tokens."""
        return self.by_token(self.columns(x, prompt), prompt)

    def columns(self, x: jax.Array, prompt: PromptHead | None) -> jax.Array:
        """Returns the same logits by column, [B, N, kept + T], which takes less memory."""
        kept = soft_cap(self.multiply(x, self.weight, self.kept), self.cap)
        if prompt is None:
            return kept
        in_prompt = soft_cap(jnp.einsum("bnw,btw->bnt", x, prompt.weight), self.cap)
        in_prompt = jnp.where(prompt.ids[:, None] < self.column.size, in_prompt, -jnp.inf)
        return jnp.concatenate([kept, in_prompt], axis=-1)

    def by_token(self, columns: jax.Array, prompt: PromptHead | None) -> jax.Array:
        """Turns logits by column into logits [B, N, V]."""
        if self.is_whole:
            return columns[..., : self.kept]
        logits = jnp.where(self.column < 0, -jnp.inf, columns[..., self.column])
        if prompt is None:
            return logits
        return jax.vmap(lambda row, ids, own: row.at[:, ids].set(own, mode="drop"))(
            logits, prompt.ids, columns[..., self.kept :]
        )

    def column_of(self, ids: jax.Array, prompt: PromptHead | None) -> jax.Array:
        """Returns the column of each of `ids` [B, ...], or -1 for a token that has none."""
        if prompt is None:
            return self.column[ids]
        own = self.kept + jnp.arange(prompt.ids.shape[1], dtype=jnp.int32)
        return jax.vmap(lambda extra, ids: self.column.at[extra].set(own, mode="drop")[ids])(
            prompt.ids, ids
        )


class TrimmedCache(struct.PyTreeNode):
    inner: KVCache
    prompt_head: PromptHead


class Trimmed(struct.PyTreeNode):
    """A `Model` that proposes only the kept tokens and those of the row's prompt.

    Attributes:
        model: The draft model.
        head: The trimmed LM head that replaces its own.
    """

    model: Transformer
    head: TrimmedHead
    takes_only = True

    @classmethod
    def of(cls, model: Transformer, tokens: np.ndarray) -> Self:
        """Trims `model` to the ids `tokens`, such as those of `frequent_tokens`."""
        return cls(model, TrimmedHead.of(model, tokens))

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
        prompt_head = self.head.for_prompt(self.model, prompt)
        return prefill.replace(cache=TrimmedCache(prefill.cache, prompt_head))

    def extend(
        self,
        cache: TrimmedCache,
        tokens: Tokens,
        offset: jax.Array | int = 0,
        tree: Tree | None = None,
        hidden_layers: tuple[int, ...] = (),
        only: jax.Array | None = None,
    ) -> tuple[Output, TrimmedCache]:
        # XLA drops the model's own LM head, since nothing reads its logits.
        output, inner = self.model.extend(
            cache.inner, tokens, offset, tree, (*hidden_layers, -1), only=only
        )
        *hidden, x = output.hidden
        logits = self.head.logits(x, cache.prompt_head)
        return Output(logits, tuple(hidden)), cache.replace(inner=inner)

    def commit(
        self, cache: TrimmedCache, count: jax.Array, path: jax.Array | None = None
    ) -> TrimmedCache:
        return cache.replace(inner=self.model.commit(cache.inner, count, path))
