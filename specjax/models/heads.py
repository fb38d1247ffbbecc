"""The base classes of trained heads: small networks that draft from a target's hidden states."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.errors import InputError
from specjax.models import Config, LlamaConfig
from specjax.models.layers import Norm
from specjax.models.network import Network

OptionValue = str | int | float | bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsConfig:
    """The shape of a set of heads, and the target that they belong to.

    Attributes:
        method: The name of their `HeadsMethod`: a built-in one, or `package.module:NAME`.
        builder: That method's `build`. It is the only field that `specjax.json` does not store.
        target: The target's config.
        target_name: The target's name, for messages.
        target_checksum: A checksum of the target's final norm, which is the same in every dtype
            and on every mesh. It is None if the target's weights are not known.
        hidden_layers: The target's hidden states that the heads read. Layer i is the input of
            decoder layer i, and -1 is the input of the LM head.
        depth: How many tokens ahead the heads draft in training.
        vocabulary: The draft vocabulary. The heads can also propose any token of the prompt.
        options: The keyword arguments of `builder`, as pairs of a name and a value.
        decoder: The shape of the heads' own decoder layers, if a published config has given it.
    """

    method: str
    builder: Callable[..., "Heads"] = dataclasses.field(repr=False)
    target: Config
    target_name: str = ""
    target_checksum: int | None = None
    hidden_layers: tuple[int, ...]
    depth: int
    vocabulary: tuple[int, ...] = dataclasses.field(repr=False)
    options: tuple[tuple[str, OptionValue], ...] = ()
    decoder: LlamaConfig | None = None

    def build(self, dtype: DTypeLike) -> "Heads":
        """Returns the heads, with weights that have shapes but no values."""
        return self.builder(self, dtype, **dict(self.options))

    def require_fit(self, target: Config) -> None:
        """Raises `InputError` unless `target` has the shape of the heads' target."""

        def shape(c: Config) -> str:
            return (
                f"{type(c).__name__.removesuffix('Config')} (layers {c.layers}, width {c.width}, "
                f"heads {c.heads}, head_size {c.head_size}, vocab_size {c.vocab_size})"
            )

        if shape(target) != shape(self.target):
            raise InputError(
                f"the draft was trained for {self.target_name or 'another target'}, a "
                f"{shape(self.target)}, and cannot read the hidden states of a {shape(target)}; "
                "use that target, or train a draft for this one"
            )


class Heads(Network):
    """The trainable network of a `HeadsMethod`.

    Build it from `Linear`, `Norm` and `Embedding`. Those declare weights without values, so that
    specjax can shard, pack or quantize each one as it is loaded.
    """

    config: HeadsConfig

    def __init__(self, config: HeadsConfig) -> None:
        self.config = config

    def make_norm(self) -> Norm:
        """Returns a new RMS norm of the target's width."""
        return Norm(self.config.target.width, self.config.target.norm_epsilon)

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Chooses the starting values of some weights.

        The others start out random, except that a `final_norm` starts out as the target's.

        Args:
            hidden: For each of `config.hidden_layers`, a sample of the target's states, [n, width].
            encoded: A sample of the encoder's output, [m, width], if the method reads it.

        Returns:
            Values by the weight's path, such as `final_norm.weight`.
        """
        return {}


class NormedHeads(Heads):
    """Heads with a norm for each hidden state, and one in front of the target's LM head.

    Hidden states differ in scale by orders of magnitude, so `normed` evens them out. `final_norm`
    starts out at the scale that the LM head expects, provided that layer -1 is read.
    """

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        self.hidden_norms = nnx.List(self.make_norm() for _ in config.hidden_layers)
        self.final_norm = self.make_norm()

    def normed(self, hidden: Sequence[jax.Array]) -> jax.Array:
        """Normalises L hidden states, each [..., width], and joins them into [..., L * width]."""
        pairs = zip(self.hidden_norms, hidden, strict=True)
        return jnp.concatenate([norm(x.astype(jnp.float32)) for norm, x in pairs], axis=-1)

    def initial_weights(
        self, hidden: Sequence[np.ndarray], encoded: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        weights = {f"hidden_norms.{i}.weight": equalising_scale(x) for i, x in enumerate(hidden)}
        if -1 in self.config.hidden_layers:
            weights["final_norm.weight"] = _rms(hidden[self.config.hidden_layers.index(-1)])
        return weights


def equalising_scale(states: np.ndarray) -> np.ndarray:
    """Returns the weight of an RMS norm that gives each dimension of `states` [n, width] size 1.

    Without it, a few dimensions hold most of a hidden state's length.
    """
    return 1 / _rms(states / _rms(states, axis=1)[:, None])


def _rms(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Returns the root mean square along an axis, raised to at least a tenth of its median."""
    sizes = np.sqrt(np.square(values).mean(axis))
    return np.maximum(sizes, np.median(sizes) / 10 + 1e-12)
