"""Records the teacher's logits and hidden states while it decodes, which saves a second pass."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from specjax.core import Draft, Outcome, Prefill, Tokens, Turn
from specjax.training.teacher_outputs import TeacherOutputSpec


class Recording(struct.PyTreeNode):
    """The arrays of a `DistillBatch`, in buffers that are as long as the engine's."""

    top: tuple[jax.Array, jax.Array]  # [B, room, M]: ids and probabilities
    hidden: tuple[jax.Array, ...]  # [B, T + room, width]
    encoded: tuple[jax.Array, ...]  # [B, S, width], or nothing if the spec does not ask for it
    first: jax.Array  # [B]: the position in the decoder's text that predicts the first token
    count: jax.Array  # [B]: the tokens recorded so far

    def cut_to(self, prompt: int | None, text: int, output: int) -> list[np.ndarray]:
        """Copies the arrays to the host, cut to these widths and in the order of `spec.names`."""
        parts = ((self.top, output), (self.hidden, text), (self.encoded, prompt))
        return [np.array(array)[:, :width].copy() for arrays, width in parts for array in arrays]


class ActivationRecorder(struct.PyTreeNode):
    """A drafter that proposes nothing, and records the target's output in each round."""

    spec: TeacherOutputSpec = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return 0

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.spec.hidden_layers

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Recording:
        shape = (len(prompt.ids), room, self.spec.top_logits)
        longer = ((0, 0), (0, room), (0, 0))
        return Recording(
            (jnp.zeros(shape, jnp.int32), jnp.zeros(shape)),
            self._rounded([jnp.pad(states, longer) for states in target.hidden]),
            self._rounded([target.encoded] if self.spec.encoded else []),
            target.context.length - 1,
            jnp.zeros_like(prompt.length),
        )

    def propose(self, state: Recording, turn: Turn) -> tuple[Draft, Recording]:
        none = jnp.zeros_like(state.count)
        return Draft(none[:, None][:, :0], None, none), state

    def update(self, state: Recording, outcome: Outcome) -> Recording:
        def written(buffers: tuple, new: tuple, at: jax.Array) -> tuple:
            write = jax.vmap(lambda row, at, new: row.at[at].set(new[0], mode="drop"))
            return tuple(write(old, at, own) for old, own in zip(buffers, new, strict=True))

        # A finished row writes past its text's end, where nothing is read.
        output, count = outcome.output, state.count
        return state.replace(
            top=written(state.top, self.spec.top_tokens(output.logits), count),
            hidden=written(state.hidden, self._rounded(output.hidden), state.first + count),
            count=count + outcome.emitted.length,
        )

    def _rounded(self, states: Sequence) -> tuple[jax.Array, ...]:
        return tuple(one.astype(self.dtype) for one in states)
