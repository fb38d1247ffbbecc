"""ESTIMATES of a timing's speed-up on other hardware: the same rounds, at `plan`'s costs."""

import dataclasses
import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from specjax.experiments.config_fields import NGRAM_ORDERS, draft_config_of
from specjax.experiments.trainings import Open
from specjax.experiments.workdir import Json
from specjax.models.heads import HeadsConfig
from specjax.planning.estimates import pass_seconds, rooflines_for
from specjax.planning.hardware import Topology
from specjax.planning.roofline import Roofline


def projecting(config: ConfigDict, opened: Open) -> Callable[[Json], Json]:
    """Returns a function that adds `estimated` to a timing, for the config's `estimate_for`.

    As in `plan`, the target is sharded over all the devices, and only a full chain from a whole
    draft model has an estimate.
    """
    hardware = Topology.parse(config.estimate_for)

    @functools.cache
    def rooflines(name: str, label: str) -> list[Roofline]:
        study = config.studies[name]
        method, layers = draft_config_of(study.drafts[label]), study.drafts[label].layers
        is_plain_chain = method == type(method)(method.source) and method.kind == "model"
        if not is_plain_chain or method.source in NGRAM_ORDERS:
            return []
        draft = opened(method.source).config
        if isinstance(draft, HeadsConfig) or draft.mask_token is not None:
            return []
        draft = dataclasses.replace(draft, layers=layers or draft.layers)
        pair = [opened(study.target).config, draft]
        return rooflines_for(pair, config.dtype, hardware.size, config.draft_sharding)

    def project(row: Json) -> Json:
        if not ("prompt_tokens" in row and (pair := rooflines(row["study"], row["draft"]))):
            return row
        keys = round(row["prompt_tokens"] + row["plain"]["tokens"] / row["prompts"] / 2)
        step, draft, verify = pass_seconds(pair, hardware, row["batch_size"], row["k"], keys)
        estimated = {"topology": str(hardware), "c": draft / step, "verify_cost": verify / step}
        speedup = row["tokens_per_round"] * step / (row["k"] * draft + verify)
        return row | {"estimated": estimated | {"speedup": speedup}}

    return project
