"""Computes the loss of the two kinds of student: a whole model, and heads on the target."""

from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct

from specjax.core import rows
from specjax.drafters import Borrowed, SharedIds
from specjax.drafters.heads import Heads, HeadsBatch
from specjax.drafters.heads.losses import DistillBatch, DraftLogits, LossTotals, Objective
from specjax.drafters.heads.registry import import_method
from specjax.models import AudioPrompt, Transformer
from specjax.models.reading import decoder_text, logits_of, read


class Student(Protocol):
    """The frozen part of a draft, as a pytree. The network that is trained is passed beside it."""

    def loss(self, network: Any, batch: DistillBatch, /) -> LossTotals: ...


class ModelStudent(struct.PyTreeNode):
    ids: SharedIds
    objective: Objective = struct.field(pytree_node=False)
    # A batch of more tokens than this recomputes its activations in the backward pass.
    kept_tokens: int = struct.field(pytree_node=False)

    def loss(self, model: Transformer, batch: DistillBatch) -> LossTotals:
        prompt, output = map(self.ids.translate_prompt, (batch.prompt, batch.output))
        text, positions = decoder_text(model, prompt, output)
        recompute = prompt.ids.size + output.ids.size > self.kept_tokens
        if isinstance(prompt, AudioPrompt):  # An encoder of its own has far more activations.
            prompt, recompute = prompt.replace(encoded=batch.encoded), batch.encoded is None
        (head_input,) = read(model, prompt, text, (-1,), recompute).hidden
        logits = logits_of(model, rows.take(head_input, positions))[..., : self.ids.target_size]
        columns = jnp.where(batch.top_ids < logits.shape[-1], batch.top_ids, -1)
        return self.objective(batch, [DraftLogits(logits, columns, output.mask)])


class HeadsStudent(struct.PyTreeNode):
    """Trains heads through their method's loss, with the target's frozen embedding and LM head."""

    borrowed: Borrowed
    objective: Objective = struct.field(pytree_node=False)

    def loss(self, heads: Heads, batch: DistillBatch) -> LossTotals:
        name = heads.config.method
        return import_method(name).loss(heads, HeadsBatch.of(batch, self.borrowed, self.objective))
