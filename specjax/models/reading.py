"""A teacher-forced forward pass over whole prompts and outputs, with no KV cache, for training."""

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Tokens, rows
from specjax.kernels.attention import soft_cap
from specjax.kernels.masks import AttentionMask
from specjax.models.attention import AttentionInputs
from specjax.models.cache import Placement
from specjax.models.transformer import Transformer


class Reading(struct.PyTreeNode):
    """The activations of a teacher-forced pass.

    Attributes:
        hidden: [B, T, width] for each layer that was asked for.
        encoded: [B, S, width], the encoder's output, if the model has an encoder.
    """

    hidden: tuple[jax.Array, ...]
    encoded: jax.Array | None


def decoder_text(model: Transformer, prompt: Tokens, output: Tokens) -> tuple[Tokens, jax.Array]:
    """Builds the decoder's input for teacher forcing.

    Args:
        model: The model, which decides whether the prompt goes to the decoder.
        prompt: [B, S], the prompts.
        output: [B, O], the tokens to predict.

    Returns:
        The decoder's input [B, T], and the positions [B, O] at which it predicts each output token.
    """
    context, width = model.context(prompt), output.ids.shape[1]
    ids = jnp.pad(context.ids, ((0, 0), (0, width - 1)))
    ids = rows.write(ids, context.length, output.ids, output.length)
    first = context.length - 1
    return Tokens(ids, first + output.length), first[:, None] + jnp.arange(width)


def read(
    model: Transformer,
    prompt: Tokens,
    text: Tokens,
    hidden_layers: tuple[int, ...],
    recompute: bool = False,
) -> Reading:
    """Runs the model over whole sequences, up to the input of its head.

    Args:
        model: The model.
        prompt: [B, S], the input of its encoder, if it has one.
        text: [B, T], the decoder's input, from `decoder_text`.
        hidden_layers: The layers whose inputs to return; -1 is the input of the head.
        recompute: Whether a gradient keeps only each layer's input and recomputes the rest.

    Returns:
        Those hidden states, and the encoder's output.
    """
    encoded, encoder = model.encode(prompt, recompute), None
    if encoded is not None:
        encoder = encoded, AttentionInputs(AttentionMask(text.mask, prompt.encoded_length))
    positions = jnp.arange(text.ids.shape[1])[None]
    inputs = model.attention_inputs(Placement.causal(positions, text.mask))

    depth = len(model.blocks)
    wanted = [range(depth + 1)[layer] for layer in hidden_layers]
    kept = [layer for layer in wanted if layer < depth]
    x, states = model.blocks.forward(model.embed(text, positions), inputs, encoder, kept, recompute)
    states[depth] = model.head_input(x)
    return Reading(tuple(states[layer] for layer in wanted), encoded)


def logits_of(model: Transformer, head_input: jax.Array) -> jax.Array:
    """Applies the head. The logits stay sharded by vocabulary, as they are too large to gather."""
    logits = soft_cap(model.head(head_input), model.logit_cap)
    return model.partitioning.constrain(logits, "batch", None, "vocab")
