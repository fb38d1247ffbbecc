"""The record that describes one kind of trained heads."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.borrowed import Borrowed
from specjax.drafters.heads.losses import LossTotals
from specjax.drafters.predictor import Predictor
from specjax.models import Config
from specjax.models.heads import Heads, HeadsConfig

H = TypeVar("H", bound=Heads)


class TargetTables(NamedTuple):
    """What an export may copy from the target. Each function reads a table [V, width]."""

    embedding: Callable[[], np.ndarray]
    head: Callable[[], np.ndarray]
    architectures: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class PublishedLayout:
    """How other software stores a method's heads: a `config.json` and safetensors files.

    Attributes:
        read_config: Takes the content of `config.json` and the target's config. It returns None
            if the file is not this method's, and otherwise the fields of `HeadsConfig` that differ
            from the method's defaults, such as `hidden_layers`, `depth` and `options`.
        tensor_name: Takes the path of a weight, and returns the name of the tensor that holds it.
            Of a tuple of names, the first that the checkpoint holds is read.
        read_tensors: Takes that config and the tensors by name, and returns the config with
            whatever only they show.
        ignored_tensors: A regular expression that finds the names of tensors that are safe to
            skip. Any other tensor that the heads have no place for is an error.
        write: For `export`. It takes the heads without values, their weights by path and the
            `TargetTables`, and returns the content of `config.json` and the tensors by name.
    """

    read_config: Callable[[Mapping[str, Any], Config], Mapping[str, Any] | None]
    tensor_name: Callable[[str], str | tuple[str, ...]]
    read_tensors: Callable[[HeadsConfig, Mapping[str, Any]], HeadsConfig] = lambda config, _: config
    ignored_tensors: str | None = None
    write: Callable[..., tuple[dict[str, Any], dict[str, np.ndarray]]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsMethod(Generic[H]):
    """All that specjax needs to train, save, load and draft with one kind of heads.

    Attributes:
        build: `build(config, dtype, **options)` returns the heads, and is usually their class.
            `config` is a `HeadsConfig`, and `config.target` is the target's config.
        loss: `loss(heads, batch)` returns the `LossTotals` of a `HeadsBatch`. It is compiled and
            differentiated with respect to the heads.
        predictor: `predictor(heads, target)` returns the `Predictor` that chains and trees are
            drafted from. `target` holds the `Borrowed` embedding and LM head.
        hidden_layers: Takes the target's config, and returns the hidden states to read. Layer i is
            the input of decoder layer i. The default is -1 alone, the input of the LM head.
        reads_encoder: Whether the heads also read the output of the target's encoder, if any.
        depth: The default of `train --k`, which is how many tokens ahead the heads are trained.
        fixed_depth: Whether the heads cannot draft further ahead than they were trained. If so,
            `predictor` gets heads whose `config.depth` is lowered to the depth that is in use.
        drafts_a_block: Whether K defaults to `config.depth`, as one pass drafts that many tokens.
        learning_rate: The default peak learning rate, relative to the size of each weight.
        published: How to read checkpoints that other software has trained, if there are any.
    """

    build: Callable[..., H]
    loss: Callable[[H, HeadsBatch], LossTotals]
    predictor: Callable[[H, Borrowed], Predictor]
    hidden_layers: Callable[[Config], Sequence[int]] = lambda _: (-1,)
    reads_encoder: bool = False
    depth: int = 3
    fixed_depth: bool = False
    drafts_a_block: bool = False
    learning_rate: float = 3e-2
    published: PublishedLayout | None = None
