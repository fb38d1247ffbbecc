"""A model's weights as the tensors of safetensors files, read a slice at a time without torch."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from numpy.typing import DTypeLike

from specjax.checkpoints.fill import ReadWeight, read_whole
from specjax.checkpoints.random_weights import Index
from specjax.errors import InputError
from specjax.families import Family
from specjax.models import Config
from specjax.models.config import weight_shapes
from specjax.models.layers import declared_weights
from specjax.system.cache_keys import file_stamps

_FLOATS: dict[str, DTypeLike] = {"BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_TYPES = _FLOATS | {"I32": "<i4", "I64": "<i8"}


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: int  # Of its first byte in the file.

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.dtype not in _TYPES:
            raise InputError(f"{self.key} in {self.file} is {self.dtype}, which is not supported")
        # The file is mapped anew for each read, since pages that stay mapped count as used memory.
        mapped = np.memmap(self.file, _TYPES[self.dtype], "r", self.offset, self.shape)
        return np.asarray(mapped[index])


def _tensors_in(file: Path) -> list[_Tensor]:
    """Lists a file's tensors. safetensors checks the header, but it gives no offsets to map."""
    try:
        with safetensors.safe_open(file, framework="numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"the weights file {file} is missing, cut off or damaged ({error}); "
            "download or copy it again"
        ) from error
    return [
        _Tensor(file, key, tuple(one["shape"]), one["dtype"], start + one["data_offsets"][0])
        for key, one in header.items()
        if key != "__metadata__"
    ]


def _equal(first: _Tensor, second: _Tensor) -> bool:
    """Compares two tensors, a few thousand rows at a time."""
    if first.shape != second.shape or not (first.is_float and second.is_float):
        return False
    pieces = [(slice(at, at + 4096),) for rows in first.shape[:1] for at in range(0, rows, 4096)]
    return all(np.array_equal(first[rows], second[rows]) for rows in pieces)


def _require_same(first: _Tensor, second: _Tensor) -> None:
    if first is not second and not _equal(first, second):
        raise InputError(
            f"{first.key} in {first.file} and {second.key} in {second.file} differ, but the model "
            "has one weight for both"
        )


def open_tensors(files: list[Path]) -> dict[str, _Tensor]:
    """Returns the files' tensors by their names without a prefix. Indexing one reads it."""
    tensors: dict[str, _Tensor] = {}
    for tensor in (one for file in files for one in _tensors_in(file)):
        _require_same(tensors.setdefault(_unprefixed(tensor.key), tensor), tensor)
    return tensors


class SafetensorsWeights:
    """A `ReadWeight` for a folder's tensors, which it checks against the config by their headers.

    Attributes:
        config: The given config, but untied if the files hold a head that is not the embedding.
    """

    def __init__(self, folder: Path, files: list[Path], family: Family, config: Config) -> None:
        self._folder, self._family, self._files = folder, family, files
        self._first_stamps = file_stamps(files)
        self._tensors = open_tensors(files)
        embeddings, heads = self._names("embedding.weight"), self._names("head.weight")
        tables = [name for name in embeddings + heads if name in self._tensors] or embeddings
        stored = {name: self._tensors[name] for name in tables if name in self._tensors}
        for table in stored.keys() & embeddings:
            _require_same(stored[tables[0]], stored[table])
        # A stored head wins over a config that says tied, unless it is just a copy.
        copies = (_equal(stored[name], stored[tables[0]]) for name in tables[1:] if name in heads)
        self.config = dataclasses.replace(config, tied=config.tied and all(copies))

        # For each weight: its tensor, and the first of that tensor's outputs that belongs to it.
        self._sources: dict[str, tuple[str, int]] = {}
        expected: dict[str, tuple[int, ...]] = {}
        shapes = weight_shapes(self.config)
        for path in _in_order(family, shapes):
            names = tables if path == "head.weight" and self.config.tied else self._names(path)
            name = next((one for one in names if one in self._tensors), None)
            if name is None:
                raise InputError(f"{folder} lacks the tensor {' or '.join(names)}")
            start = expected.get(name, (0,))[0]
            outputs, *rest = shapes[path]
            self._sources[path], expected[name] = (name, start), (start + outputs, *rest)
        for path, (name, _) in self._sources.items():
            shape = expected[name][:: -1 if self._is_transposed(path) else 1]
            taps = family.convolutions.get(path)
            self._check_tensor(name, (shape[0], shape[1] // taps, taps) if taps else shape)
        self._refuse_unused(self._tensors.keys() - {*expected, *tables})

    def __call__(self, path: str, weight: nnx.Param, index: Index) -> np.ndarray:
        name, start = self._sources[path]
        index = (slice(start + index[0].start, start + index[0].stop), *index[1:])
        if self._is_transposed(path):
            return self._tensors[name][index[::-1]].T
        if path in self._family.convolutions:
            kernels = self._tensors[name][index[0]]
            return kernels.swapaxes(1, 2).reshape(len(kernels), -1)[:, index[1]]
        values, offset = self._tensors[name][index], self._family.norm_offset
        return (
            values.astype(np.float32) + offset
            if offset and path.endswith("norm.weight")
            else values
        )

    @property
    def identity(self) -> object:
        """What fixes every value that it reads, or None if the files are new or have changed."""
        stamps = self._first_stamps
        if stamps is None or stamps != file_stamps(self._files):
            return None
        return stamps, self._sources, self._family.transposed_blocks, self._family.norm_offset

    def _names(self, path: str) -> list[str]:
        return list(map(_unprefixed, _names_of(self._family, path)))

    def _is_transposed(self, path: str) -> bool:
        return self._family.transposed_blocks and path.startswith("blocks.")

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        tensor = self._tensors[name]
        if tensor.shape != shape or not tensor.is_float:
            raise InputError(
                f"{tensor.key} in {tensor.file} is {tensor.dtype} of shape {tensor.shape}, "
                f"but config.json calls for floats of shape {shape}"
            )

    def _refuse_unused(self, names: set[str]) -> None:
        ignored = self._family.ignored_tensors
        for key in sorted(self._tensors[name].key for name in names):
            if not (ignored and re.search(ignored, key)):
                raise InputError(
                    f"{self._folder} holds tensors that its config.json has no place for, "
                    f"such as {key}; running without them would be wrong"
                )


def written_tensors(
    family: Family, config: Config, read: ReadWeight
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a model's tensors with their names. It inverts `SafetensorsWeights`."""
    weights, paths_of = declared_weights(config.build(jnp.float32)), dict[str, list[str]]()
    for path in _in_order(family, weights):
        is_table = path == "head.weight" and config.tied
        names = _names_of(family, "embedding.weight" if is_table else path)
        paths_of.setdefault(family.written_name(config, names), []).append(path)
    for name, paths in paths_of.items():
        tensor = np.concatenate([read_whole(read, path, weights[path]) for path in paths])
        if family.norm_offset and paths[0].endswith("norm.weight"):
            tensor = tensor.astype(np.float32) - family.norm_offset
        if taps := family.convolutions.get(paths[0]):
            tensor = tensor.reshape(len(tensor), taps, -1).swapaxes(1, 2)
        yield (
            name,
            tensor.T if family.transposed_blocks and paths[0].startswith("blocks.") else tensor,
        )


def _in_order(family: Family, paths: Iterable[str]) -> list[str]:
    """Sorts weights as the outputs of a fused tensor are."""
    order = {layer: index for index, layer in enumerate(family.tensor_names)}
    return sorted(paths, key=lambda path: order.get(_pattern(path)[0], 0))


def _names_of(family: Family, path: str) -> list[str]:
    """Returns the names that a checkpoint may have for the weight at `path`."""
    pattern, layer = _pattern(path)
    if (names := family.tensor_names.get(pattern)) is None:
        raise InputError(f"tensor_names of the family {family.model_type!r} lacks {pattern!r}")
    names, leaf = (names,) if isinstance(names, str) else names, path.rpartition(".")[2]
    return [f"{name.replace('{layer}', layer)}.{leaf}" for name in names]


def _pattern(path: str) -> tuple[str, str]:
    """Splits `blocks.3.mlp.up.weight` into `blocks.{layer}.mlp.up` and `3`."""
    layer = path.rpartition(".")[0]
    parts = re.fullmatch(r"(.+?)\.(\d+)(\..+)", layer)
    return (f"{parts[1]}.{{layer}}{parts[3]}", parts[2]) if parts else (layer, "")


def _unprefixed(name: str) -> str:
    """Removes the prefix that transformers adds only if the model was saved with its head."""
    return name.removeprefix("model.").removeprefix("transformer.")
