"""The base class of every model family's config."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.models.layers import declared_weights
from specjax.models.transformer import Transformer


class Config(abc.ABC):
    """A model's architecture. Each family subclasses this as a frozen dataclass.

    The subclass's fields are written to `specjax.json`. So their names are a stored format, and a
    field that is added later needs a default that keeps the earlier behaviour.

    Attributes:
        vocab_size: The number of rows in the embedding table.
        width: The size of the residual stream (`hidden_size` in transformers).
        mlp_width: The size of the feed-forward layer's hidden activations.
        layers: The number of decoder layers.
        heads: The number of query heads.
        head_size: The size of each attention head.
        context_length: The most tokens that a prompt and its output may have together.
        tied: Whether the output head is also the embedding table.
        norm_epsilon: What a norm adds to the variance.
        is_encoder_decoder: Whether the prompt goes to an encoder. It is set on the class.
        start_token: The first input of an encoder-decoder's decoder. Other models have None.
        mask_token: The placeholder of a model that was trained to predict several tokens in one
            pass, as PARD's are. Other models have None.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    is_encoder_decoder: ClassVar[bool] = False

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    head_size: int
    context_length: int
    tied: bool
    norm_epsilon: float
    start_token: int | None = None
    mask_token: int | None = None

    @abc.abstractmethod
    def build(self, dtype: DTypeLike) -> Transformer:
        """Returns the family's module, whose weights have shapes but no values yet."""

    def with_layers(self, layers: Sequence[int]) -> Self:
        """Returns the config of these decoder layers alone. Override it if layers differ."""
        return dataclasses.replace(self, layers=len(layers))

    def canonical(self) -> Self:
        """Returns an equivalent config, which is equal for all that describe the same model."""
        return self

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Inverts `dataclasses.asdict` and JSON. Override it if a field is itself a dataclass."""
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()})


_SHAPES: dict[Config, dict[str, tuple[int, ...]]] = {}


def weight_shapes(
    config: Config, built: Transformer | None = None
) -> Mapping[str, tuple[int, ...]]:
    """Returns each weight's shape by its path, from the model that was just `built`, if any.

    The answer is remembered, as building a large model takes a tenth of a command's start-up.
    """
    if config not in _SHAPES:
        weights = declared_weights(config.build(jnp.float32) if built is None else built)
        _SHAPES[config] = {path: weight.get_value().shape for path, weight in weights.items()}
    return _SHAPES[config]
