"""Reads a model's weights from safetensors files, a slice at a time and without torch."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from specjax.checkpoints import hf_names
from specjax.checkpoints.hf_names import EMBEDDINGS, HEAD, Stored
from specjax.checkpoints.random_weights import Index
from specjax.errors import InputError
from specjax.models import Config
from specjax.models.layers import declared_weights

_FLOATS: dict[str, Any] = {"BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: int  # In the file.


def _tensors_in(file: Path) -> list[_Tensor]:
    """The library checks the header. It gives no offsets, and would copy each tensor it reads."""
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


class StoredWeights:
    """The tensors of a folder, checked from their headers against the config."""

    def __init__(self, folder: Path, files: list[Path], config: Config) -> None:
        self._folder = folder
        self._tensors: dict[str, _Tensor] = {}
        for file in files:
            self._tensors |= {hf_names.canonical(one.key): one for one in _tensors_in(file)}
        stored = [name for name in (*EMBEDDINGS, HEAD) if name in self._tensors]
        self._embedding = stored[0] if stored else EMBEDDINGS[0]
        # A stored head wins over a config that says tied, unless it is just a copy.
        tied = config.tied and (HEAD not in stored or self._equal(HEAD, self._embedding))
        self.config = dataclasses.replace(config, tied=tied)
        self._check()

    def __call__(self, path: str, weight: nnx.Param, index: Index) -> np.ndarray:
        stored = self._stored_as(path)
        if stored.third is not None:
            skipped = stored.third * weight.get_value().shape[-len(index)]
            index = (slice(index[0].start + skipped, index[0].stop + skipped), *index[1:])
        if stored.transposed:
            return self._read(stored.name, index[::-1]).T
        return self._read(stored.name, index)

    def _stored_as(self, path: str) -> Stored:
        if path == "head.weight" and not self.config.tied:
            return Stored(HEAD)
        if path in ("head.weight", "embedding.weight"):
            return Stored(self._embedding)
        return hf_names.stored_as(self.config, path)

    def _read(self, name: str, index: Index) -> np.ndarray:
        # Mapped for each read: a file that stays mapped counts against memory as it is read.
        tensor = self._tensors[name]
        mapped = np.memmap(tensor.file, _FLOATS[tensor.dtype], "r", tensor.offset, tensor.shape)
        return np.asarray(mapped[index])

    def _equal(self, first: str, second: str) -> bool:
        shape = self._tensors[first].shape
        rest = [slice(0, size) for size in shape[1:]]
        pieces = ((slice(at, min(at + 4096, shape[0])), *rest) for at in range(0, shape[0], 4096))
        floats = all(self._tensors[name].dtype in _FLOATS for name in (first, second))
        return (
            floats
            and shape == self._tensors[second].shape
            and all(
                np.array_equal(self._read(first, rows), self._read(second, rows)) for rows in pieces
            )
        )

    def _check(self) -> None:
        unread = set(self._tensors) - {HEAD, *EMBEDDINGS}
        for path, weight in declared_weights(self.config.build(jnp.float32)).items():
            stored, shape = self._stored_as(path), weight.get_value().shape
            shape = shape if stored.third is None else (3 * shape[0], *shape[1:])
            shape = shape[::-1] if stored.transposed else shape
            if (tensor := self._tensors.get(stored.name)) is None:
                raise InputError(f"{self._folder} lacks the tensor {stored.name}")
            if tensor.shape != shape or tensor.dtype not in _FLOATS:
                raise InputError(
                    f"{tensor.key} in {tensor.file} is {tensor.dtype} of shape {tensor.shape}, "
                    f"but config.json calls for floats of shape {shape}"
                )
            unread.discard(stored.name)
        if extra := sorted(name for name in unread if not hf_names.UNUSED.fullmatch(name)):
            raise InputError(
                f"{self._folder} holds tensors that its config.json has no place for, "
                f"such as {extra[0]}; running without them would be wrong"
            )
