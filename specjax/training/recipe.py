"""The options of a run, checked against each other, and what follows from them."""

import dataclasses

from specjax.drafters.heads.registry import BUILT_IN, import_method, is_method_name
from specjax.errors import InputError
from specjax.options.training import TrainingOptions

MODEL_METHODS = ("distill", "finetune")
SOURCES = ("target", "draft", "reference")
# These may change when an unfinished run is resumed: to end it sooner, or after it has diverged.
ADJUSTABLE = ("steps", "minutes", "learning_rate", "clip", "evaluations", "save_minutes")
_MODEL_RATE = 3e-3
_PRETRAINED_RATE = 5e-4  # At a higher rate, a whole pretrained model forgets more than it learns.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(TrainingOptions):
    """What to train, and how. `TrainingOptions` describes the fields.

    Making one never imports the module that `method` names, so it may come from a stored result.

    Raises:
        InputError: A field is invalid, or does nothing for the method.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trains_heads and not is_method_name(self.method):
            raise InputError(
                f"method must be one of {', '.join([*MODEL_METHODS, *BUILT_IN])}, or "
                f"package.module:NAME; not {self.method!r}"
            )
        if not set(self.sources) <= set(SOURCES):
            raise InputError(
                f"data must be mix, or some of {', '.join(SOURCES)} with commas; not {self.data!r}"
            )
        if self.steps and self.minutes:
            raise InputError("give steps or minutes, not both")
        self._refuse_idle_fields()

    @property
    def trains_heads(self) -> bool:
        return self.method not in MODEL_METHODS

    @property
    def sources(self) -> list[str]:
        """Whose text the batches have, in turn. Each is one of `SOURCES`."""
        named = self.data or ("reference" if self.method == "finetune" else "target")
        return [one.strip() for one in ("target,draft" if named == "mix" else named).split(",")]

    def has_teacher(self, has_draft: bool) -> bool:
        """Returns whether the target stays frozen. If not, it is the target that is fine-tuned."""
        return has_draft or self.method != "finetune"

    @property
    def peak_rate(self) -> float:
        default = import_method(self.method).learning_rate if self.trains_heads else _MODEL_RATE
        return self.learning_rate or default

    def for_a_whole_model(self) -> "Recipe":
        """Returns the recipe with the lower default rate that a whole pretrained model needs."""
        return dataclasses.replace(self, learning_rate=self.learning_rate or _PRETRAINED_RATE)

    def _refuse_idle_fields(self) -> None:
        if self.trains_heads:
            idle = dict.fromkeys(
                ("layers", "encoder_layers", "from_scratch"), "distill or finetune"
            )
        else:
            idle = dict.fromkeys(("k", "draft_vocab", "hidden_layers"), "heads, such as eagle3")
        if self.method == "finetune":
            idle["loss"] = "distill or heads"
        for name, needed in idle.items():
            if getattr(self, name) != getattr(Recipe, name):
                raise InputError(f"{name} does nothing for {self.method}: it is for {needed}")
        if self.method == "finetune" and self.sources != ["reference"]:
            raise InputError("finetune learns the references; for a model's text, use distill")
        if self.trains_heads and "draft" in self.sources:
            raise InputError(f"{self.method} writes no text by itself; use target or reference")
