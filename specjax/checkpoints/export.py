"""`export`: a model or a drafter as `config.json` and safetensors files, for other software."""

import collections
import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from specjax.checkpoints import hub
from specjax.checkpoints.checkpoint import Checkpoint, open_checkpoint, open_target
from specjax.checkpoints.fill import ReadWeight, checksum, fill, read_whole
from specjax.checkpoints.hf_weights import written_tensors
from specjax.checkpoints.hub_tokenizer import HubTokenizer
from specjax.checkpoints.published_heads import open_draft
from specjax.checkpoints.tokenizers import SentencePieceTokenizer, load_tokenizer
from specjax.drafters.heads.method import TargetTables
from specjax.drafters.heads.registry import import_method
from specjax.errors import InputError
from specjax.families.family import find_family, written_config
from specjax.models import Config, SpeechConfig
from specjax.models.heads import HeadsConfig
from specjax.models.layers import declared_weights
from specjax.system.locations import Location, as_folder, is_empty, is_remote, writing

logger = logging.getLogger(__name__)

SHARD_BYTES = 4 * 10**9  # A file's tensors are all in memory at once.
Named = Iterable[tuple[str, np.ndarray]]


def export(
    folder: Location,
    output: Location,
    *,
    target: Location | None = None,
    tokenizer: Location | None = None,
) -> str:
    """Writes a model as a folder that transformers loads, or a drafter as one that vLLM loads.

    The weights keep the type that they are stored in. docs/drafters.md describes the layouts.

    Args:
        folder: What `train` or `save_model` wrote, or any other model that specjax loads.
        output: A new or empty local folder.
        target: For heads, their target, if it has moved or they are a published drafter.
        tokenizer: For a model, a tokenizer in place of its own. A T5X checkpoint has none.

    Returns:
        The output folder's path.

    Raises:
        InputError: No other software has a layout for it, or `output` cannot be used.
    """
    if is_remote(output):
        raise InputError("export writes to a local folder; copy that to the bucket afterwards")
    path = Path(as_folder(output))
    given = None if target is None else open_target(target)
    source = open_checkpoint(folder) if given is None else open_draft(folder, given)
    if not is_empty(as_folder(output)):
        raise InputError(f"{path} is not empty; give a new folder")
    is_heads = isinstance(source.config, HeadsConfig)
    if target is not None and not is_heads:
        raise InputError(f"{source.name} is a whole model, so it needs no target")
    if tokenizer is not None:
        if is_heads:
            raise InputError(f"{source.name} holds heads, which use their target's tokenizer")
        named = load_tokenizer(str(tokenizer), source.config.is_encoder_decoder)
        source = dataclasses.replace(source, open_tokenizer=lambda: named)
    raw, tensors = _of_heads(source, given) if is_heads else _of_model(source)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        # A failure leaves the folder as it was. config.json, which marks a model, arrives last.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as name:
            partial = Path(name)
            _write_json(partial / "config.json", raw | {"dtype": _write_shards(partial, tensors)})
            if not is_heads:
                _write_beside_model(partial, source, raw)
            for file in sorted(partial.iterdir(), key=lambda one: one.name == "config.json"):
                shutil.move(file, path / file.name)
    return os.fspath(path)


def _of_model(source: Checkpoint[Config]) -> tuple[dict[str, Any], Named]:
    config, read = source.open_weights()
    family, raw = written_config(config)
    ends = list(source.end_tokens)
    # transformers would otherwise assume each family's usual ids, which may not be this model's.
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": ends or None}
    return ids | raw, written_tensors(family, config, read)


def _of_heads(source: Checkpoint[HeadsConfig], given: Checkpoint | None) -> tuple[dict, Named]:
    config, read = source.open_weights()
    layout = import_method(config.method).published
    if layout is None or layout.write is None:
        raise InputError(
            f"no other engine has a layout for {config.method} heads; eagle3 and dflash have one"
        )
    try:
        target = given or open_target(config.target_name)
    except InputError as error:
        raise InputError(
            f"cannot open the heads' target, so name it with --target: {error}"
        ) from error
    config.require_fit(target.config)
    heads = dataclasses.replace(config, target_name=target.name).build(jnp.float32)
    weights = {path: read_whole(read, path, one) for path, one in declared_weights(heads).items()}
    raw, tensors = layout.write(heads, weights, _tables_of(target, config))
    return raw, tensors.items()


def _tables_of(target: Checkpoint[Config], heads: HeadsConfig) -> TargetTables:
    config, read = target.open_weights()
    model = config.build(jnp.float32)
    fill(model.final_norm, lambda path, *rest: read(f"final_norm.{path}", *rest))
    if heads.target_checksum not in (None, checksum(model.final_norm)):
        raise InputError(
            f"the heads were trained for other weights than those of {target.name}; name the "
            "right target, and its @REVISION if it has changed, with --target (target)"
        )
    try:
        architectures = tuple(written_config(config)[1]["architectures"])
    except InputError:  # A family of the user's own. The entry is only a note.
        architectures = ()
    table = "head" if model.embedding is None else "embedding"
    return TargetTables(
        lambda: _read(read, table, model.table),
        lambda: _read(read, "head", model.head),
        architectures,
    )


def _read(read: ReadWeight, path: str, layer: nnx.Module) -> np.ndarray:
    return read_whole(read, f"{path}.weight", declared_weights(layer)["weight"])


def _write_shards(folder: Path, tensors: Named) -> str:
    """Writes the weights' files, and returns the name of the type that most numbers have."""
    files, dtypes = dict[str, str](), collections.Counter[str]()
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05}.safetensors"
        try:
            safetensors.numpy.save_file(shard, folder / name, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / name).chmod((folder.parent.stat().st_mode & 0o666) | 0o600)  # It is 0o600 so far.
        files |= dict.fromkeys(shard, name)
        for tensor in shard.values():
            dtypes[str(tensor.dtype)] += tensor.size
    if number == 1:
        (folder / name).rename(folder / hub.SINGLE_FILE)
    else:
        _write_json(folder / hub.INDEX_FILE, {"metadata": {}, "weight_map": files})
    return dtypes.most_common(1)[0][0]


def _shards(tensors: Named) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(one.nbytes for one in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = np.ascontiguousarray(tensor)
    yield shard


def _write_beside_model(folder: Path, source: Checkpoint, raw: dict[str, Any]) -> None:
    own = find_family(raw["model_type"]).generation_fields
    ids = {name: value for name, value in raw.items() if name.endswith("_token_id") or name in own}
    _write_json(folder / "generation_config.json", ids | dict(source.generation_config.fields))
    if isinstance(config := source.config, SpeechConfig):
        extractor = {"feature_extractor_type": "WhisperFeatureExtractor"}
        sizes = {"feature_size": config.mel_bins, "chunk_length": config.frames // 100}
        _write_json(folder / "preprocessor_config.json", extractor | sizes)
    if isinstance(tokenizer := source.open_tokenizer(), HubTokenizer | SentencePieceTokenizer):
        tokenizer.save(folder)
    else:
        logger.info("Note: the export has no tokenizer; --tokenizer (tokenizer) adds one")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
