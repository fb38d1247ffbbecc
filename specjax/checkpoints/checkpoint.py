"""Opens a checkpoint. That is cheap, and it finds most faults before any weight is loaded."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from specjax.checkpoints import hub
from specjax.checkpoints.arrays import Arrays
from specjax.checkpoints.fill import ReadWeight
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.checkpoints.hf_weights import SafetensorsWeights
from specjax.checkpoints.hub_tokenizer import find_tokenizer
from specjax.checkpoints.random_weights import RandomWeights
from specjax.checkpoints.saved import INDEX, SavedModel
from specjax.checkpoints.t5x_folder import find_t5x, open_arrays, read_settings
from specjax.checkpoints.t5x_weights import END_TOKEN, T5XWeights, flatten_params
from specjax.checkpoints.tokenizers import ByteTokenizer, Tokenizer
from specjax.drafters.heads.layouts import is_drafter
from specjax.errors import InputError
from specjax.families import HFConfig
from specjax.families.family import find_family, random_shapes
from specjax.models import Config, SpeechConfig
from specjax.models.heads import HeadsConfig
from specjax.system.locations import Location, as_name, as_path, is_remote, reading

ConfigT = TypeVar("ConfigT")

UNFINISHED = "training/run.json"  # `train` writes this file first.


class DrafterError(InputError):
    """What was opened as a whole model is a published drafter, which is read for its target."""


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[ConfigT]):
    """A model whose config has been read, and whose weights and tokenizer are opened on demand.

    Attributes:
        name: The name that the user gave, for messages.
        config: A `Config`, or a `HeadsConfig` for a folder of trained heads.
        end_tokens: The ids that end a sequence.
        open_tokenizer: Returns the tokenizer, or None if the checkpoint has none.
        open_weights: Downloads and checks the weights. It returns their reader, after the final
            config, which differs from `config` if the weights show that the head is not tied.
        revision: The commit on the hub, for a model from there.
        generation_config: Its defaults for a request's settings.
    """

    name: str
    config: ConfigT
    end_tokens: tuple[int, ...]
    open_tokenizer: Callable[[], Tokenizer | None]
    open_weights: Callable[[], tuple[ConfigT, ReadWeight]]
    revision: str | None = None
    generation_config: GenerationConfig = dataclasses.field(default_factory=GenerationConfig)

    def with_weights(self, config: Any, read: ReadWeight) -> "Checkpoint":
        """Returns a checkpoint of another model, with this one's name, tokenizer and end tokens."""
        return dataclasses.replace(self, config=config, open_weights=lambda: (config, read))

    def settled(self) -> "Checkpoint":
        """Returns heads with the config that their weights show, such as their own tables."""
        return (
            self.with_weights(*self.open_weights())
            if isinstance(self.config, HeadsConfig)
            else self
        )


def open_checkpoint(name: Location | Checkpoint, located: Path | None = None) -> Checkpoint:
    """Reads a checkpoint's config, without downloading or loading its weights.

    Args:
        name: A hub `NAME[@REVISION]`, a folder (Hugging Face, T5X or specjax),
            `random:SHAPE[:SEED]`, or a checkpoint that is already open.
        located: What `hub.locate` has given for this name, so that the hub is not asked again.

    Returns:
        The checkpoint of a model, or of trained heads.

    Raises:
        InputError: If there is no such model, or specjax cannot run it.
    """
    if isinstance(name, Checkpoint):
        return name
    name = as_name(name)
    if name.startswith("random:"):
        return _open_random(name)
    if "://" not in name and not (name and os.path.isdir(os.path.expanduser(name))):
        return _open_hugging_face(name, located)

    folder = as_path(name)
    with reading(name):
        if not folder.exists():
            raise InputError(f"{name} does not exist, or may not be read")
        if (folder / INDEX).exists():
            saved = SavedModel(folder)
            open_tokenizer = functools.cache(saved.open_tokenizer)
            return Checkpoint(
                name,
                saved.config,
                saved.end_tokens,
                open_tokenizer,
                lambda: (saved.config, saved),
                generation_config=saved.generation_config,
            )
        is_hugging_face = not is_remote(name) and any(
            (folder / file).exists() for file in ("config.json", hub.ADAPTER_FILE)
        )
        if not is_hugging_face and (step := find_t5x(folder)):
            return _open_t5x(name, open_arrays(step), read_settings(step))
    if is_hugging_face:
        return _open_hugging_face(name)
    if (folder / UNFINISHED).exists():
        raise InputError(f"the training in {name} has not finished; run its command again")
    raise InputError(
        f"{name} is not a model: it has no config.json (Hugging Face, in a local folder), "
        f"{INDEX}, or T5X checkpoint"
    )


def open_target(name: Location | Checkpoint) -> Checkpoint[Config]:
    """Like `open_checkpoint`, but refuses trained heads, which cannot run by themselves."""
    checkpoint = open_checkpoint(name)
    if isinstance(checkpoint.config, HeadsConfig):
        raise InputError(
            f"{checkpoint.name} holds trained heads, not a whole model; use it as the draft for "
            f"{checkpoint.config.target_name}"
        )
    return checkpoint


def open_t5x_params(params: Mapping[str, Any]) -> Checkpoint[Config]:
    """Opens a T5X parameter tree that is in memory, as a checkpoint with no tokenizer."""
    return _open_t5x("the parameter tree", flatten_params(params), {})


def _open_t5x(name: str, arrays: Arrays, settings: Mapping[str, Any]) -> Checkpoint[Config]:
    weights = T5XWeights(arrays, name, settings)
    config = weights.config
    return Checkpoint(name, config, (END_TOKEN,), lambda: None, lambda: (config, weights))


def _open_random(name: str) -> Checkpoint[Config]:
    shape, has_seed, seed = name.removeprefix("random:").partition(":")
    if shape not in (shapes := random_shapes()):
        near = "".join(f" Did you mean {s}?" for s in difflib.get_close_matches(shape, shapes, 1))
        raise InputError(f"unknown shape {shape!r}.{near} The shapes are {', '.join(shapes)}.")
    if has_seed and not seed.isdecimal():
        raise InputError(f"the seed in {name!r} must be a whole number, 0 or more")
    config, weights = shapes[shape], RandomWeights(int(seed or 0))
    end = config.end_token if isinstance(config, SpeechConfig) else ByteTokenizer.end_token
    return Checkpoint(name, config, (end,), ByteTokenizer, lambda: (config, weights))


def _open_hugging_face(name: str, located: Path | None = None) -> Checkpoint[Config]:
    folder = located or hub.locate(name, hub.SMALL_FILES)
    raw = HFConfig(hub.read_config(name, folder))
    if is_drafter(raw):
        raise DrafterError(
            f"{name} holds a drafter, not a whole model. An EAGLE-3, DFlash or DSpark one needs "
            "its own target, named with --target; other kinds are not supported"
        )
    # As in transformers, config.json gives the defaults only if there is no such file.
    file = folder / "generation_config.json"
    generation = hub.read_json(file) if file.exists() else raw
    if generation.get("eos_token_id") is not None:
        raw["eos_token_id"] = generation["eos_token_id"]
    starts = (
        source.get(field)
        for source in (generation, raw)
        for field in ("decoder_start_token_id", "bos_token_id")
    )
    raw["decoder_start_token_id"] = next((one for one in starts if one is not None), None)
    try:
        family = find_family(raw.get("model_type"))
        own = {name: generation[name] for name in family.generation_fields if name in generation}
        config = family.parse_config(HFConfig(raw | own))
    except InputError as error:
        raise InputError(f"{name}: config.json: {error}") from error

    end = raw.get("eos_token_id")
    end_tokens = () if end is None else tuple(end) if isinstance(end, list) else (end,)
    if any(type(token) is not int for token in end_tokens):
        raise InputError(f"{name}: eos_token_id must be an id or a list of ids, not {end!r}")

    @functools.cache
    def open_weights() -> tuple[Config, ReadWeight]:
        weights = SafetensorsWeights(folder, hub.weight_files(name, folder), family, config)
        return weights.config, weights

    open_tokenizer = functools.cache(lambda: find_tokenizer(folder))
    revision = hub.revision_of(name, folder)
    defaults = GenerationConfig.read({n: v for n, v in generation.items() if n not in own})
    return Checkpoint(name, config, end_tokens, open_tokenizer, open_weights, revision, defaults)
