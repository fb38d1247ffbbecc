"""The record that describes a model family, and the registry of those that specjax can load."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from specjax.errors import InputError
from specjax.families.hf_config import HFConfig
from specjax.models import Config, SpeechConfig
from specjax.system.imports import import_named


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """All that specjax needs to know to load one architecture.

    Attributes:
        model_type: The `model_type` of its Hugging Face config.json.
        config_class: Its subclass of `Config`, whose `build` makes the module. Families may share
            a class, and `specjax.json` then names the one that was registered first.
        read_config: Makes a `config_class` from config.json. It raises `InputError` for any option
            that the module does not implement.
        tensor_names: Maps the path of each of our layers to its name in a checkpoint. Both leave
            out the final `.weight` or `.bias`, and have `{layer}` for a block's number. Of a tuple
            of names, the first that the checkpoint holds is read. Layers that map to the same name
            are one fused tensor, with their outputs in the order of this mapping.
        transposed_blocks: Whether the blocks' matrices are stored [in, out], and not [out, in].
        norm_offset: What is added to each norm's stored weight.
        ignored_tensors: A regular expression that finds the names of tensors that are safe to
            skip. Any other tensor that the module has no place for is an error.
        allows_auto_map: Whether to accept a config.json that names model code of its own, because
            this family implements the same model. That code is never run.
        random_shapes: The configs that `random:NAME` offers, by name.
        input_kind: What a prompt is made of. For "audio", `config_class` is a `SpeechConfig`.
        generation_fields: Fields of generation_config.json that `read_config` finds among those of
            config.json, and that `write_config` gives too.
        convolutions: The size of each convolution's kernel, by its weight's path. Its tensor
            [out, in, size] is our matrix [out, size * in].
        write_config: For `export`, the inverse of `read_config`, with `model_type` and
            `architectures`. It is used only where reading its result gives the same model.
        written_name: Given a config and a weight's tuple of tensor names, picks the one to write.
    """

    model_type: str
    config_class: type[Config]
    read_config: Callable[[HFConfig], Config]
    tensor_names: Mapping[str, str | tuple[str, ...]]
    transposed_blocks: bool = False
    norm_offset: float = 0.0
    ignored_tensors: str | None = None
    allows_auto_map: bool = False
    random_shapes: Mapping[str, Config] = dataclasses.field(default_factory=dict)
    input_kind: Literal["tokens", "audio"] = "tokens"
    generation_fields: Sequence[str] = ()
    convolutions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    write_config: Callable[[Any], dict[str, Any]] | None = None
    written_name: Callable[[Any, Sequence[str]], str] = lambda _, names: names[0]

    def parse_config(self, raw: HFConfig) -> Config:
        """Calls `read_config`, after the checks that all families share."""
        if raw.get("quantization_config"):
            raise InputError("quantised checkpoints are not supported; use the original weights")
        has_code = re.search(
            r"AutoModelFor(CausalLM|Seq2SeqLM|SpeechSeq2Seq)\b", str(raw.get("auto_map"))
        )
        if has_code and not self.allows_auto_map:
            raise InputError(
                "auto_map names model code of its own, which specjax never runs; if the model is a "
                f"plain {self.model_type}, delete that entry in a copy"
            )
        for name in raw.typed("architectures", list[str]()):
            if re.search(r"(Classification|QuestionAnswering|(Encoder|Reward)Model)$", str(name)):
                raise InputError(f"architectures names {name}, which does not generate text")
        raw.require(is_causal=True, per_layer_config={}, attention_chunk_size=None)
        config = self.read_config(raw)
        if type(config) is not self.config_class:  # It would be saved as another architecture.
            raise InputError(
                f"read_config of the family {self.model_type!r} must return its config_class, "
                f"{self.config_class.__name__}, but it returned a {type(config).__name__}"
            )
        return config


_FAMILIES: dict[str, Family] = {}


def register(family: Family) -> Family:
    """Lets this process load a family's models. It replaces any family of the same `model_type`.

    Args:
        family: The family to add.

    Returns:
        The same family.

    Raises:
        InputError: If the family's `input_kind` does not suit its `config_class`.
    """
    if family.input_kind != (
        "audio" if issubclass(family.config_class, SpeechConfig) else "tokens"
    ):
        raise InputError(
            f"the family {family.model_type!r} takes {family.input_kind} as its input; a family "
            "takes audio if its config_class is a SpeechConfig, and otherwise tokens"
        )
    _FAMILIES[family.model_type] = family
    return family


def find_family(model_type: object) -> Family:
    """Returns the family of that `model_type`, or raises an `InputError` on how to add it."""
    families = _registered()
    if not isinstance(model_type, str) or model_type not in families:
        raise InputError(
            f"the architecture {model_type!r} is not supported; specjax runs "
            f"{', '.join(families)}. To add it, call specjax.families.register in a module of your "
            "own, and import that module or name it in SPECJAX_FAMILIES (see docs/models.md)"
        )
    return families[model_type]


def family_of(config: Config) -> Family:
    """Returns the first registered family whose `config_class` is the class of `config`."""
    for family in _registered().values():
        if type(config) is family.config_class:
            return family
    raise InputError(
        f"no family has the config class {type(config).__name__}, so the model could not be loaded "
        "again; add one with specjax.families.register (see docs/models.md)"
    )


def written_config(config: Config) -> tuple[Family, dict[str, Any]]:
    """Returns the first family whose config.json can describe the model, and that content.

    Families share config classes, so a model does not say which one it was read from.
    """
    for family in _registered().values():
        if type(config) is family.config_class and family.write_config is not None:
            raw = family.write_config(config)
            with contextlib.suppress(InputError):
                read = family.parse_config(HFConfig(raw))
                if (
                    raw["model_type"] == family.model_type
                    and read.canonical() == config.canonical()
                ):
                    return family, raw
    raise InputError(
        f"no config.json that specjax can write describes this {type(config).__name__}; a family "
        "of your own needs a write_config (see docs/models.md)"
    )


def random_shapes() -> dict[str, Config]:
    """Returns the configs that `random:NAME` offers, by name, from every registered family."""
    families = _registered().values()
    return {name: config for one in families for name, config in one.random_shapes.items()}


def _registered() -> dict[str, Family]:
    """Imports the modules that the user names in $SPECJAX_FAMILIES, which register themselves."""
    for module in os.environ.get("SPECJAX_FAMILIES", "").replace(",", " ").split():
        if not all(map(str.isidentifier, module.split("."))) or module.endswith(".py"):
            raise InputError(f"SPECJAX_FAMILIES takes names of modules, not paths like {module!r}")
        import_named(module)
    return _FAMILIES
