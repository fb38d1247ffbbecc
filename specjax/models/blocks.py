"""The pre-norm transformer block, and two ways to run a stack of them: unrolled or in a loop."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from specjax.models.attention import Attention, AttentionInputs
from specjax.models.cache import Layers
from specjax.models.layer_cache import LayerCache
from specjax.models.layers import Norm, declared_weights
from specjax.models.mlp import MLP

SUBLAYERS = ("attention", "cross", "mlp")
Tree = TypeVar("Tree")
# Each layer's cross-attention KV cache, or the encoder's output, and the mask for either.
CrossCaches = tuple[Layers, AttentionInputs]
EncoderOutput = tuple[jax.Array, AttentionInputs]
HiddenStates = dict[int, jax.Array]  # The input [B, N, width] of some layers, by their index.
Decoded = tuple[jax.Array, Layers, HiddenStates]


class Block(nnx.Module):
    """Self-attention, perhaps cross-attention, and a feed-forward layer, each after its own norm.

    The names of the attributes are the paths of stored weights, so they must not change.

    Args:
        norm: Makes the norm that precedes each sublayer.
        mixer: The sublayer that mixes tokens. It allocates its own state with `empty_cache`, and
            the block never looks inside that state.
        feed_forward: The sublayer that transforms each token by itself.
        cross: Attention to an encoder's output, in the decoder of an encoder-decoder.
    """

    def __init__(
        self,
        norm: Callable[[], Norm],
        mixer: Attention,
        feed_forward: MLP,
        cross: Attention | None = None,
    ) -> None:
        self.attention_norm, self.attention = norm(), mixer
        self.cross_norm, self.cross = nnx.data(None if cross is None else norm()), nnx.data(cross)
        self.mlp_norm, self.mlp = norm(), feed_forward
        if cross is not None:  # Its queries have a different input from its keys and values.
            cross.joinable = ("key", "value")

    @jax.jit  # All layers have the same structure, so this is traced only once.
    def __call__(
        self,
        x: jax.Array,
        inputs: AttentionInputs,
        cache: LayerCache | None = None,
        first_slot: jax.Array | None = None,
        cross: tuple[LayerCache, AttentionInputs] | None = None,
        layer: jax.Array | None = None,
        skipped: jax.Array | None = None,
    ) -> tuple[jax.Array, LayerCache | None]:
        """Applies the block.

        Args:
            x: [B, N, width], the residual stream.
            inputs: Self-attention's mask and position information.
            cache: This layer's KV cache, or None if `x` is a whole sequence.
            first_slot: [B], the cache slot for each row's first token.
            cross: The encoder's keys and values, and cross-attention's mask.
            layer: For stacked layers, this layer's index into caches that hold them all.
            skipped: [3] bool, which of `SUBLAYERS` to leave out.

        Returns:
            The new residual stream, and the updated cache if there is one.
        """

        def attention(carry: tuple[jax.Array, LayerCache | None]) -> tuple:
            x, cache = carry
            return self.attention(x, self.attention_norm, inputs, cache, first_slot, layer)

        def cross_attention(x: jax.Array) -> jax.Array:
            if cross is None or self.cross is None or self.cross_norm is None:
                return x
            return self.cross.cross_attend(x, self.cross_norm, *cross, layer)

        def unless_skipped(index: int, sublayer: Callable[[Tree], Tree], carry: Tree) -> Tree:
            if skipped is None:
                return sublayer(carry)
            return lax.cond(skipped[index], lambda same: same, sublayer, carry)

        x, cache = unless_skipped(0, attention, (x, cache))
        x = unless_skipped(1, cross_attention, x)
        return unless_skipped(2, lambda x: self.mlp(x, self.mlp_norm, inputs.mask.real), x), cache

    @jax.jit
    def remember_source(self, encoded: jax.Array) -> LayerCache:
        """Projects an encoder's output [B, S, width] to this layer's cross-attention KV cache."""
        assert self.cross is not None
        return self.cross.remember_source(encoded)


class Unrolled(nnx.List):
    """A list of blocks. This form runs fastest, because the compiler sees every layer."""

    def first(self, count: int) -> "Unrolled":
        """Returns the first `count` blocks, which share their weights with these."""
        return Unrolled(list(self)[:count])

    def empty_cache(self, batch: int, slots: int) -> Layers:
        """Allocates each layer's KV cache, with `slots` positions a row."""
        return tuple(block.attention.empty_cache(batch, slots) for block in self)

    def remember_source(self, encoded: jax.Array) -> Layers:
        """Projects an encoder's output [B, S, width] to each layer's cross-attention KV cache."""
        caches = []
        for block in self:
            cache = block.remember_source(encoded)
            if block.attention.backend.is_native:  # Or XLA holds all layers' float32 keys at once.
                encoded, cache = lax.optimization_barrier((encoded, cache))
            caches.append(cache)
        return tuple(caches)

    def forward(
        self,
        x: jax.Array,
        layer_inputs: Sequence[AttentionInputs],
        encoder: EncoderOutput | None,
        hidden_layers: Sequence[int],
        recompute: bool,
    ) -> tuple[jax.Array, HiddenStates]:
        """Runs the blocks over whole sequences, with no KV cache.

        Args:
            x: [B, N, width], the embedded tokens.
            layer_inputs: The mask and position information of each layer.
            encoder: An encoder's output and cross-attention's mask, if the blocks attend to one.
            hidden_layers: The layers whose inputs to return.
            recompute: Whether a gradient recomputes each block's activations, to save memory.

        Returns:
            The last block's output [B, N, width], and the inputs of `hidden_layers`.
        """
        hidden = [x]
        for block, inputs in zip(self, layer_inputs, strict=True):
            hidden.append(_block_forward(recompute)(block, hidden[-1], inputs, encoder))
        return hidden[-1], {index: hidden[index] for index in hidden_layers}

    def decode(
        self,
        x: jax.Array,
        layer_inputs: Sequence[AttentionInputs],
        caches: Layers,
        first_slot: jax.Array,
        cross: CrossCaches | None,
        hidden_layers: Sequence[int],
        skipped: jax.Array | None,
    ) -> Decoded:
        """Runs the blocks over new tokens, which attend to the KV cache and are written to it.

        Args:
            x: [B, N, width], the embedded tokens.
            layer_inputs: The mask and position information of each layer.
            caches: The KV cache of each layer.
            first_slot: [B], the cache slot for each row's first token.
            cross: The cross-attention KV caches and their mask, if the model has an encoder.
            hidden_layers: The layers whose inputs to return.
            skipped: [layers, 3] bool, which of each layer's `SUBLAYERS` to leave out.

        Returns:
            The last block's output [B, N, width], the updated caches, and the inputs of
            `hidden_layers`.
        """
        written, hidden = [], {}
        flags = [None] * len(self) if skipped is None else skipped
        for index, (block, cache) in enumerate(zip(self, caches, strict=True)):
            hidden[index], inputs = x, layer_inputs[index]
            layer_cross = None if cross is None else (cross[0][index], cross[1])
            x, cache = block(x, inputs, cache, first_slot, layer_cross, skipped=flags[index])
            written.append(cache)
        return x, tuple(written), {index: hidden[index] for index in hidden_layers}


class Stacked(nnx.Module):
    """One block whose weights have a leading `layer` axis, run in a loop.

    Compile time then does not grow with depth. The methods are those of `Unrolled`, except that a
    single KV cache holds all layers.
    """

    def __init__(self, block: Block, count: int) -> None:
        self.all, self.count = block, count

    @classmethod
    def from_unrolled(cls, blocks: Unrolled) -> "Stacked":
        """Stacks blocks that have no values yet. The first block is modified and reused."""
        for weight in declared_weights(blocks[0]).values():
            one = weight.get_value()
            weight.set_value(one.update(shape=(len(blocks), *one.shape)))
            weight.set_metadata(
                logical_axes=("layer", *weight.logical_axes), pieces=(len(blocks), *weight.pieces)
            )
        return cls(blocks[0], len(blocks))

    def __len__(self) -> int:
        return self.count

    def first(self, count: int) -> "Stacked":
        return Stacked(self.all, count)

    def empty_cache(self, batch: int, slots: int) -> Layers:
        return (self.all.attention.empty_cache(batch, slots, self.count),)

    def remember_source(self, encoded: jax.Array) -> Layers:
        def project(layer: jax.Array) -> LayerCache:
            return _of_layer(self.all, layer).remember_source(encoded)

        return (self.all.attention.sharded(lax.map(project, jnp.arange(self.count))),)

    def forward(
        self,
        x: jax.Array,
        layer_inputs: Sequence[AttentionInputs],
        encoder: EncoderOutput | None,
        hidden_layers: Sequence[int],
        recompute: bool,
    ) -> tuple[jax.Array, HiddenStates]:
        def step(carry: tuple, scanned: tuple[jax.Array, Block]) -> tuple[tuple, None]:
            (x, hidden), (layer, block) = carry, scanned
            hidden = {index: jnp.where(layer == index, x, old) for index, old in hidden.items()}
            x = _block_forward(recompute)(block, x, _select_inputs(layer_inputs, layer), encoder)
            return (x, hidden), None

        # A scan, unlike indexing, lets the gradient write each layer's slice only once.
        blocks = jax.tree.map(lambda weight: weight[: self.count], self.all)
        hidden = dict.fromkeys(hidden_layers, x)
        return lax.scan(step, (x, hidden), (jnp.arange(self.count), blocks))[0]

    def decode(
        self,
        x: jax.Array,
        layer_inputs: Sequence[AttentionInputs],
        caches: Layers,
        first_slot: jax.Array,
        cross: CrossCaches | None,
        hidden_layers: Sequence[int],
        skipped: jax.Array | None,
    ) -> Decoded:
        def step(layer: jax.Array, carry: Decoded) -> Decoded:
            x, (cache,), hidden = carry
            layer_cross = None if cross is None else (cross[0][0], cross[1])
            hidden = {index: jnp.where(layer == index, x, old) for index, old in hidden.items()}
            block, flags = _of_layer((self.all, skipped), layer)
            inputs = _select_inputs(layer_inputs, layer)
            x, cache = block(x, inputs, cache, first_slot, layer_cross, layer, flags)
            return x, (cache,), hidden

        with jax.named_scope("layers"):
            return lax.fori_loop(0, self.count, step, (x, caches, dict.fromkeys(hidden_layers, x)))


def _block_forward(
    recompute: bool,
) -> Callable[[Block, jax.Array, AttentionInputs, EncoderOutput | None], jax.Array]:
    def forward(
        block: Block, x: jax.Array, inputs: AttentionInputs, encoder: EncoderOutput | None
    ) -> jax.Array:
        cross = None if encoder is None else (block.remember_source(encoder[0]), encoder[1])
        return block(x, inputs, cross=cross)[0]

    return jax.checkpoint(forward) if recompute else forward


def _select_inputs(layer_inputs: Sequence[AttentionInputs], layer: jax.Array) -> AttentionInputs:
    """Selects by a traced index among the distinct inputs, such as with and without a window."""
    distinct = {id(inputs): inputs for inputs in layer_inputs}
    choice = jnp.array([list(distinct).index(id(inputs)) for inputs in layer_inputs])[layer]
    return jax.tree.map(lambda *of: lax.select_n(choice, *of), *distinct.values())


def _of_layer(stacked: Tree, layer: jax.Array) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, layer, keepdims=False), stacked)
