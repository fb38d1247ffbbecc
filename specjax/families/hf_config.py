"""Checked access to the fields of a Hugging Face config.json."""

from typing import Any, TypeVar

from specjax.errors import InputError

T = TypeVar("T")

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_name(ours: str) -> str:
    """Returns transformers' name for one of our activation functions."""
    return "gelu_pytorch_tanh" if ours == "gelu_tanh" else ours


class HFConfig(dict[str, Any]):
    """The content of a config.json, as a dict with methods that check what they read.

    Each method gives its `default` for a field that is absent or null. It raises an `InputError`
    that names the field if the value is wrong, or if it is missing and has no default.
    """

    def size(self, name: str, default: int | None = None) -> int:
        """Reads a positive whole number."""
        value = self._value(name, default)
        if type(value) is not int or value < 1:
            raise InputError(f"{name} must be a positive whole number, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """Reads a positive number."""
        value = self._value(name, default)
        if not isinstance(value, int | float) or not value > 0:
            raise InputError(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def typed(self, name: str, default: T) -> T:
        """Reads a value of the same type as `default`."""
        value = self._value(name, default)
        if not isinstance(value, type(default)):
            raise InputError(f"{name} must be of type {type(default).__name__}, not {value!r}")
        return value

    def activation(self, name: str, default: str) -> str:
        """Reads transformers' name for an activation function, and returns ours."""
        if (value := self.typed(name, default)) not in _ACTIVATIONS:
            raise InputError(f"the activation {value!r} is not one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]

    def require(self, **supported: object) -> None:
        """Refuses the config if it sets any of these fields to another value than the one given."""
        for name, value in supported.items():
            if self._value(name, value) != value:
                raise InputError(f"{name} = {self[name]!r} is not supported, only {value!r}")

    def renamed(self, **names: str) -> "HFConfig":
        """Returns a copy in which each of these fields, if it is set, replaces the one it names."""
        given = {new: self[old] for old, new in names.items() if self.get(old) is not None}
        return HFConfig(self | given)

    def with_defaults(self, **defaults: object) -> "HFConfig":
        """Returns a copy with these values for the fields that are absent. A null stays null."""
        return HFConfig(defaults | self)

    def _value(self, name: str, default: object) -> object:
        return default if self.get(name) is None else self[name]
