"""The fields of a config that are options of `load` or settings. This does not import JAX.

They come from the options' own declarations, so a new option is a field of every config.
"""

from collections.abc import Mapping
from typing import Any

from specjax import defaults
from specjax.options.fields import OptionSet
from specjax.options.loading import DraftOptions, ModelOptions
from specjax.settings import GUIDING, Settings

# At a config's top level. Unlike `load`, an experiment quantizes a draft only when asked to.
MODEL_FIELDS = OptionSet(ModelOptions, without=["tokenizer"], draft_quantize="none")
# In each draft. With `count_vocab`, the texts to count come from the task.
DRAFT_FIELDS = OptionSet(DraftOptions, without=["draft_vocab_texts"])
# In each study. The other settings come from its temperatures, its task and the config's seed.
STUDY_FIELDS = OptionSet(
    Settings,
    without=[
        *("temperature", "seed", "stop", "end_tokens", "chat", "top_logprobs", "token_details"),
        *GUIDING,
        "task",  # A study has a field of that name. A row of its file can ask for a translation.
    ],
    max_new_tokens=defaults.MAX_NEW_TOKENS,
)

_STORED_EMPTY = ("quantize", "draft_quantize", "tree_shape")  # Work folders hold these as "".


def config_defaults(options: OptionSet) -> dict[str, Any]:
    """Returns each option's default in a config, where "" stands for the option's own default."""
    return {
        name: default
        if isinstance(default, int | float | str | tuple) and name not in _STORED_EMPTY
        else ""
        for name, default in options.defaults.items()
    }


def read_options(options: OptionSet, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that a part of a config sets. Text is parsed as its flag would be."""
    return {
        name: options.fields[name].metadata["kind"].parsed(name, value)
        if isinstance(value, str)
        else value
        for name, value in options.select(fields).items()
        if value not in ("", None)
    }
