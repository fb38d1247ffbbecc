"""What EAGLE-3 and DFlash share: Llama layers of their own, over a fusion of hidden states.

The field calls those hidden states taps. Unlike the papers' drafters, one that uses the target's
LM head on part of the vocabulary can also propose the tokens of its prompt.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.core import Tokens
from specjax.drafters.heads.borrowed import Borrowed
from specjax.drafters.trimmed import PromptHead
from specjax.models import Config, LlamaConfig
from specjax.models.cache import KVCache
from specjax.models.heads import Heads, HeadsConfig, equalising_scale
from specjax.models.layers import Embedding, Linear, Norm, abstract_param
from specjax.models.transformer import look_up
from specjax.options.fields import SWITCH, check_whole, one_of

Table = TypeVar("Table")
TAP_NORMS = one_of("scale", "none", "joint", "each")


def default_taps(target: Config) -> tuple[int, ...]:
    """A low, a middle and a high layer. From 12 layers on, they are EAGLE-3's."""
    depth = target.layers
    return min(2, depth // 4), depth // 2, max(depth - 3, 3 * depth // 4)


def decoder_for(
    config: HeadsConfig, kind: type[LlamaConfig], layers: int, mlp_width: int | None
) -> LlamaConfig:
    """Returns the published shape of the heads' layers, or else one that follows the target's."""
    target = config.target
    is_llama = isinstance(target, LlamaConfig)
    return config.decoder or kind(
        vocab_size=target.vocab_size,
        width=target.width,
        mlp_width=check_whole("mlp_width", mlp_width or target.mlp_width, 1, 2**20),
        layers=check_whole("layers", layers, 1, 64),
        heads=target.heads,
        kv_heads=vars(target)["kv_heads"] if is_llama else target.heads,
        head_size=target.head_size,
        context_length=target.context_length,
        norm_epsilon=1e-6,
        rope_theta=vars(target)["rope_theta"] if is_llama else 10_000.0,
    )


class DecoderHeads(Heads):
    """A base for heads with decoder layers.

    Args:
        config: The heads' config.
        dtype: The type of the matrices.
        decoder: The shape of the layers.
        tap_norm: What precedes the fusion: "none", an RMS norm of the "joint" taps or of "each", or
            a fixed "scale" of every dimension. That evens them out for training, and an export
            folds it into the fusion.
        own_embedding: Whether the heads have an embedding table, in place of the target's.
        own_head: Whether they have an LM head over the draft vocabulary, in place of the target's.
    """

    def __init__(
        self,
        config: HeadsConfig,
        dtype: DTypeLike,
        decoder: LlamaConfig,
        *,
        tap_norm: str = "scale",
        own_embedding: bool = False,
        own_head: bool = False,
    ) -> None:
        super().__init__(config)
        TAP_NORMS.checked("tap_norm", tap_norm)
        SWITCH.checked("own_embedding", own_embedding)
        SWITCH.checked("own_head", own_head)
        target, width, count = config.target, decoder.width, len(config.hidden_layers)
        self.decoder, taps = decoder, count * target.width
        norm = functools.partial(Norm, epsilon=decoder.norm_epsilon)
        scale = abstract_param(jnp.float32, 1.0, 0.1, features=taps)
        self.tap_scale = nnx.data(scale if tap_norm == "scale" else None)
        self.taps_norm = nnx.data(norm(taps) if tap_norm == "joint" else None)
        self.tap_norms = nnx.List(norm(target.width) for _ in range(count * (tap_norm == "each")))
        self.fuse = Linear(dtype, embed=width, features=taps)
        blocks: Any = decoder.build(dtype).blocks
        self.blocks = nnx.List(list(blocks))
        self.final_norm = norm(width)
        table = Embedding(dtype, vocab=target.vocab_size, embed=width)
        self.embedding = nnx.data(table if own_embedding else None)
        head = Linear(dtype, vocab=len(config.vocabulary), embed=width)
        self.head = nnx.data(head if own_head else None)

    def features(self, hidden: Sequence[jax.Array]) -> jax.Array:
        """Fuses the target's hidden states, each [B, N, its width], into one [B, N, width]."""
        taps = [one.astype(jnp.float32) for one in hidden]
        if len(self.tap_norms):
            taps = [norm(one) for norm, one in zip(self.tap_norms, taps, strict=True)]
        x = jnp.concatenate(taps, axis=-1)
        if self.taps_norm is not None:
            x = self.taps_norm(x)
        if self.tap_scale is not None:
            x *= jax.lax.stop_gradient(self.tap_scale.get_value())
        return self.partitioning.constrain(self.fuse(x), "batch")

    def embed(self, target: Borrowed, ids: jax.Array, real: jax.Array) -> jax.Array:
        """Returns the table's bare rows [B, N, width] for `ids`, and zeros where not `real`."""
        owner: Any = target.shell if self.embedding is None else self
        table = target.shell.table if self.embedding is None else self.embedding
        found = look_up(self._frozen(table), ids, owner.partitioning)
        return jnp.where(real[..., None], found, 0)

    def empty_cache(self, batch: int, slots: int) -> KVCache:
        layers = tuple(block.attention.empty_cache(batch, slots) for block in self.blocks)
        return KVCache(layers, jnp.zeros(batch, jnp.int32))

    def borrow(self, target: Borrowed) -> Borrowed:
        """Drops the target's soft cap, and the copy of its LM head if the heads have their own."""
        weight = target.head.weight if self.head is None else None
        return target.replace(head=target.head.replace(weight=weight, cap=None))

    def prompt_head(self, target: Borrowed, prompt: Tokens) -> PromptHead | None:
        """Returns the LM head's rows for the prompts' tokens, if they would add any."""
        lacks_some = self.head is None and not target.head.is_whole
        return target.prompt_head(prompt) if lacks_some else None

    def columns(self, target: Borrowed, x: jax.Array, prompt: PromptHead | None) -> jax.Array:
        """Applies the LM head to a normalised `x` [B, N, width]. See `TrimmedHead.columns`."""
        logits = target.head.columns(x, prompt) if self.head is None else self._frozen(self.head)(x)
        return self.partitioning.constrain(logits, "batch")

    def _frozen(self, table: Table) -> Table:
        """A published drafter's tables are not trained: its makers may put the target's back."""
        return table if self.config.decoder is None else jax.lax.stop_gradient(table)

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        # A text's first state is often a thousand times the size of the others, hence the median.
        sizes = [np.median(np.sqrt(np.square(x).mean(axis=1))) + 1e-12 for x in hidden]
        scales = [equalising_scale(x) / size for x, size in zip(hidden, sizes, strict=True)]
        return {} if self.tap_scale is None else {"tap_scale": np.concatenate(scales)}
