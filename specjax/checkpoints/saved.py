"""specjax's own format: an Orbax tree of plain weights, a tokenizer, and `specjax.json`.

The JSON file is written last, so a folder that has it is complete.
"""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx

from specjax import cluster
from specjax.checkpoints.arrays import open_orbax, require_array
from specjax.checkpoints.families import config_from_json, config_to_json
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.hub_tokenizer import HubTokenizer
from specjax.checkpoints.random_weights import Index
from specjax.checkpoints.tokenizers import (
    ByteTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from specjax.core import Model
from specjax.drafters.heads.registry import stored_method
from specjax.errors import InputError
from specjax.kernels import quantization_of
from specjax.kernels.layouts import is_packed, unpack
from specjax.models import Config, Transformer
from specjax.models.heads import HeadsConfig
from specjax.models.joining import weights_apart
from specjax.models.layers import declared_weights
from specjax.models.network import Network
from specjax.system.locations import Location, as_path, is_empty, names_in, reading, writing
from specjax.system.versioned import read_versioned, write_versioned

FORMAT_VERSION = 1
INDEX = "specjax.json"
_TOKENIZERS = {ByteTokenizer: "bytes", HubTokenizer: "hub", SentencePieceTokenizer: "sentencepiece"}


def save_model(
    model: Model,
    folder: Location,
    tokenizer: Tokenizer | None,
    end_tokens: Sequence[int],
    generation_config: GenerationConfig | None = None,
) -> None:
    """Saves a model as a folder that `load` reads on any mesh. All hosts must call it together.

    Args:
        model: A model that specjax has loaded, without `quantize`.
        folder: A new or empty folder, which may be in a bucket.
        tokenizer: The model's tokenizer, or None if it has none.
        end_tokens: The ids that end an output.
        generation_config: The model's defaults for a request's settings, if it has any.

    Raises:
        InputError: The model cannot be saved, or the folder is not empty.
    """
    path = as_path(folder)
    if not isinstance(model, Transformer) or (tokenizer and type(tokenizer) not in _TOKENIZERS):
        raise InputError(
            "save_model takes a model and a tokenizer that specjax has loaded, as an engine's "
            "`target` and `tokenizer` are; `engine.save(folder)` passes them for you"
        )
    if quantization_of(model):
        raise InputError("quantized weights are not saved; load the model without quantize")
    if not cluster.on_leader(lambda: is_empty(path)):
        raise InputError(f"{path} is not empty; give a new folder")
    write_network(model, path, tokenizer, end_tokens, generation_config or GenerationConfig())


def write_network(
    model: Network,
    path: epath.Path,
    tokenizer: Tokenizer | None,
    end_tokens: Sequence[int],
    generation_config: GenerationConfig,
    trained: dict[str, Any] | None = None,
) -> None:
    """Saves a model or heads, over whatever an earlier attempt left. `trained` is their recipe."""
    import orbax.checkpoint as ocp

    weights = weights_apart(model)
    for name, weight in declared_weights(model).items():
        if is_packed(weight.get_value()):
            weights[name] = unpack(weight.get_value(), *weight.unpacked_shape)
    with writing(path), ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "weights", weights, force=True)
    index = {
        **network_to_json(model.config),
        "end_tokens": list(map(int, end_tokens)),
        "generation_config": generation_config.fields,
        "tokenizer": _TOKENIZERS.get(type(tokenizer)),
        "trained": trained,
    }

    def finish() -> None:
        if isinstance(tokenizer, HubTokenizer | SentencePieceTokenizer):
            with writing(path), tempfile.TemporaryDirectory() as local:
                tokenizer.save(Path(local))
                _copy_files(epath.Path(local), path / "tokenizer")
        write_versioned(path / INDEX, index, FORMAT_VERSION)

    cluster.on_leader(finish)


def _copy_files(source: epath.Path, destination: epath.Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in names_in(source):
        if (source / name).is_dir():  # A tokenizer's further chat templates are in a folder.
            _copy_files(source / name, destination / name)
        else:
            (destination / name).write_bytes((source / name).read_bytes())


class ByPath:
    """Reads weights from arrays that are named as `declared_weights` names them."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def __call__(self, path: str, weight: nnx.Param, index: Index) -> np.ndarray:
        name, layer = self._find(path)
        return self._arrays[name][(*layer, *index)]

    def _find(self, path: str) -> tuple[str, tuple[int, ...]]:
        """Returns the array's name and the index into it: stacked layers share `blocks.all.…`."""
        if match := re.fullmatch(r"(\w+)\.(\d+)\.(.+)", path):
            stacked = f"{match[1]}.all.{match[3]}"
            if stacked in self._arrays:
                return stacked, (int(match[2]),)
        return path, ()


class SavedModel(ByPath):
    """A folder in this format, whose arrays are checked against its config but not yet read."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        index = read_versioned(folder / INDEX, FORMAT_VERSION)
        with reading(folder / INDEX):
            self.config = _config_from_json(index["family"], index["config"], folder)
            self.end_tokens, self._tokenizer = tuple(index["end_tokens"]), index["tokenizer"]
            self.generation_config = GenerationConfig.read(index.get("generation_config", {}))
        super().__init__(open_orbax(folder / "weights"))
        for path, weight in declared_weights(self.config.build(jnp.float32)).items():
            name, layer = self._find(path)
            stack = self._arrays[name].shape[: len(layer)] if name in self._arrays else ()
            require_array(self._arrays, name, folder, (*stack, *weight.get_value().shape))

    def open_tokenizer(self) -> Tokenizer | None:
        if self._tokenizer in (None, "bytes"):
            return self._tokenizer and ByteTokenizer()
        with tempfile.TemporaryDirectory() as local:
            with reading(self._folder / "tokenizer"):
                _copy_files(self._folder / "tokenizer", epath.Path(local))
            if not any(Path(local).iterdir()):
                raise InputError(f"{self._folder / 'tokenizer'} is missing; copy the model again")
            if self._tokenizer == "hub":
                return HubTokenizer(Path(local))
            file = Path(local, SentencePieceTokenizer.FILE)
            model = self.config.target if isinstance(self.config, HeadsConfig) else self.config
            return SentencePieceTokenizer(file, model.is_encoder_decoder)


def network_to_json(config: Config | HeadsConfig) -> dict[str, Any]:
    """Heads store their method's name as the family, and their target's config inside their own."""
    if not isinstance(config, HeadsConfig):
        return config_to_json(config)
    fields = vars(config) | {"target": config_to_json(config.target)}
    del fields["method"], fields["builder"], fields["decoder"]
    if options := fields.pop("options"):
        fields["options"] = dict(options)
    if config.decoder is not None:
        fields["decoder"] = config_to_json(config.decoder)
    return {"family": config.method, "config": fields}


def _config_from_json(family: str, fields: dict[str, Any], folder: epath.Path) -> Any:
    if not {"target", "vocabulary"} <= fields.keys():
        return config_from_json(family, fields)
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    for name in fields.keys() & {"target", "decoder"}:
        fields[name] = config_from_json(**fields[name])
    fields["options"] = tuple(fields.get("options", {}).items())
    return HeadsConfig(method=family, builder=stored_method(family, folder).build, **fields)
