"""Checks a config and lists its cells, without loading anything."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from ml_collections import ConfigDict

from specjax.core.lossy import Lenient, Simulated
from specjax.errors import InputError
from specjax.experiments.config_fields import (
    NGRAM_ORDERS,
    draft_config_of,
    ks_of,
    method_options_of,
    model_of,
    model_options_of,
    models_of,
    recipe_of,
    settings_of,
    trained_in,
    training_settings_of,
)
from specjax.factory.factories import verifier_named
from specjax.options.fields import check_whole
from specjax.options.loading import MAX_BATCH_SIZE, MAX_K
from specjax.planning.hardware import Topology

# A piece of a cell that can be added later: a draft's label and a K, or a label alone. A cell that
# cannot grow has the one part ().
Part = tuple


@dataclasses.dataclass(frozen=True)
class Cell:
    """The unit of an experiment's work. The parts that it lacks are saved together or not at all.

    Attributes:
        kind: "training" runs the training that `study` names. "agreement" finds where each draft
            agrees with the target, for a study with `replay`. "timing" gives the speed-up of every
            draft and K over plain decoding.
            "plain" generates and scores the target's outputs. "alpha"
            measures every draft's acceptance rate along those outputs. "speculative" generates and
            scores outputs with one draft.
        study: The study's name.
        temperature: The sampling temperature.
        draft: The draft's label, for a "speculative" cell.
        batch_size: The batch size, for a "timing" cell.
    """

    kind: Literal["training", "agreement", "timing", "plain", "alpha", "speculative"]
    study: str
    temperature: float = 0.0
    draft: str = ""
    batch_size: int = 0

    @property
    def name(self) -> str:
        """The name of its file in the work folder, which `only` is matched against."""
        if self.kind == "training":
            return f"{self.study}-training"
        batch = f"b{self.batch_size}" if self.batch_size else ""
        return "-".join(
            filter(None, [self.study, self.kind, self.draft, f"t{self.temperature:g}", batch])
        )

    def needs(self, config: ConfigDict) -> "Cell | None":
        """Returns the cell whose outputs this one reads, if there is one."""
        if self.kind == "timing" and self.batch_size == 1 and config.studies[self.study].replay:
            return Cell("agreement", self.study, self.temperature)
        after_plain = self.kind in ("alpha", "speculative")
        return Cell("plain", self.study, self.temperature) if after_plain else None

    def parts(self, config: ConfigDict) -> list[Part]:
        """Returns the parts that the config asks of this cell."""
        if self.kind not in ("agreement", "timing", "alpha"):
            return [()]
        drafts = config.studies[self.study].drafts.items()
        ks = {label: dict.fromkeys(ks_of(draft, self.temperature)) for label, draft in drafts}
        if self.kind == "timing":
            return [(label, k) for label in ks for k in ks[label]]
        return [(label,) for label in ks if ks[label] or self.kind == "alpha"]


def all_cells(config: ConfigDict) -> list[Cell]:
    """Checks a config, and returns all its cells in the order in which they run.

    Raises:
        InputError: A field is wrong. The message names its study or training.
    """
    check_whole("scoring_batch_size", config.scoring_batch_size, 1, MAX_BATCH_SIZE)
    model_options_of(config)
    if config.estimate_for:
        Topology.parse(config.estimate_for)
    cells: list[Cell] = []
    # A config lists its fields by name, so trainings are ordered by what each one starts from.
    for name in config.trainings:
        try:
            cells += _trainings_for(config, [f"trained/{name}"])
            _check_training(config, config.trainings[name])
        except InputError as error:
            raise InputError(f"training {name!r}: {error}") from error
    for name, study in config.studies.items():
        try:
            _check_study(config, study)
            _trainings_for(config, models_of(study))
        except InputError as error:
            raise InputError(f"study {name!r}: {error}") from error
        cells += _cells(name, study)
    return list(dict.fromkeys(cells))


def chosen_cells(config: ConfigDict) -> list[Cell]:
    """Returns the cells that the config's `only` matches, and those that they depend on."""
    planned = all_cells(config)
    try:
        chosen = [cell for cell in planned if re.search(config.only, cell.name)]
    except re.error as error:
        raise InputError(f"only must be a regular expression: {error}") from error
    if not planned:
        raise InputError(
            "there is nothing to run; give a study `timed` examples and a draft with `ks`, or "
            "`scored` examples"
        )
    if not chosen:
        raise InputError(
            f"there is no cell to run; the config has: {', '.join(c.name for c in planned)}"
        )
    wanted = {*chosen, *(cell.needs(config) for cell in chosen)}
    for cell in chosen:
        trains = cell.kind == "training"
        models = [f"trained/{cell.study}"] if trains else models_of(config.studies[cell.study])
        wanted.update(_trainings_for(config, models))
    return [cell for cell in planned if cell in wanted]


def _trainings_for(
    config: ConfigDict, models: list[str], above: tuple[str, ...] = ()
) -> list[Cell]:
    """Returns the trainings that must run, in order, before these models exist."""
    cells = []
    for name in filter(None, map(trained_in, models)):
        if name not in config.trainings:
            raise InputError(f"trained/{name} names no training of this config")
        if name in above:
            raise InputError(f"trained/{name} starts from itself")
        starts = [config.trainings[name].target, config.trainings[name].draft]
        cells += [*_trainings_for(config, starts, (*above, name)), Cell("training", name)]
    return cells


def _check_training(config: ConfigDict, training: ConfigDict) -> None:
    recipe_of(training)
    method_options_of(training)
    check_whole("examples", training.examples, 0, 10**9)
    training_settings_of(config, training)
    if training.task.split == "test" and not training.task.name.startswith("file:"):
        raise InputError("nothing may be trained on a test split; set its task's split to train")


def _check_study(config: ConfigDict, study: ConfigDict) -> None:
    for name, low in [("timed", 0), ("confirmed", 0), ("scored", 0), ("samples", 1)]:
        check_whole(name, study[name], low, 10**7)
    if study.max_new_tokens != "":  # That leaves it to the model.
        check_whole("max_new_tokens", study.max_new_tokens, 1, 10**7)
    for batch_size in study.batch_sizes:
        check_whole(
            "a batch size", batch_size, 1, min(MAX_BATCH_SIZE, study.timed or MAX_BATCH_SIZE)
        )
    for temperature in study.temperatures:
        settings_of(config, study, temperature)
    for draft in study.drafts.values():
        for k in (*draft.ks, *draft.sampled_ks):
            check_whole("k", k, 1, MAX_K)
        draft_config_of(draft).check_verifier(verifier_named(draft.verifier or config.verifier))
        check_whole("warm_up", draft.warm_up, 0, 10**7)
        if draft_config_of(draft).kind == "none":
            raise InputError("plain decoding is always measured; leave out the draft 'none'")
        if (draft.layers and not model_of(draft)) or (draft.count_vocab and not draft.draft_vocab):
            raise InputError("layers needs a draft model, and count_vocab a draft_vocab")
        if (model_of(draft) in NGRAM_ORDERS or draft.count_vocab) and (
            study.task.split == "train" or study.task.name.startswith("file:")
        ):
            raise InputError("counting tokens needs a training split apart from what is measured")
    for label in study.scored_drafts:
        if label not in study.drafts or not study.drafts[label].ks:
            raise InputError(f"scored_drafts names {label!r}, which is not a draft that has ks")
    if study.baseline and study.baseline not in study.drafts:
        raise InputError(f"baseline names {study.baseline!r}, which is not one of its drafts")
    if study.baseline and study.replay:
        raise InputError("the gains over a baseline come from real runs; turn replay off")
    for lenience in study.leniences:
        Lenient(lenience)
    if Simulated(study.simulated_alpha).alpha and study.scored:
        raise InputError("simulated acceptance gives no text worth scoring; set scored to 0")


def _cells(name: str, study: ConfigDict) -> Iterator[Cell]:
    temperatures, drafts = list(map(float, study.temperatures)), study.drafts.values()
    timed = [t for t in temperatures if study.timed and any(ks_of(one, t) for one in drafts)]
    if study.replay and 1 in study.batch_sizes:  # They come first, as they share a prefill.
        yield from (Cell("agreement", name, temperature) for temperature in timed)
    for temperature in temperatures:
        if temperature in timed:
            yield from (Cell("timing", name, temperature, "", size) for size in study.batch_sizes)
        if study.scored:
            yield Cell("plain", name, temperature)
            if study.drafts:
                yield Cell("alpha", name, temperature)
            yield from (Cell("speculative", name, temperature, d) for d in study.scored_drafts)
