"""What tables and figures call a row's models, and which kind of draft it has."""

from specjax.experiments.config_fields import NGRAM_ORDERS, trained_in
from specjax.experiments.results import Summary
from specjax.experiments.workdir import Json
from specjax.system.imports import is_import_name

_METHODS = {
    "lookup": "prompt lookup",
    "suffix": "suffix decoding",
    "recycle": "token recycling",
    "self": "its quantized self",
}
_TRAINED = {
    "distill": "distilled",
    "finetune": "fine-tuned",
    "medusa": "Medusa",
    "eagle": "EAGLE",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
}
_OPTIONS = {
    "layers": "first {} layers",
    "tree": "tree of {}",
    "tree_shape": "{} shape",
    "confidence": "confidence {}",
    "draft_vocab": "vocabulary of {}",
    "verifier": "{} rule",
}


def model_name(summary: Summary, name: str) -> str:
    """Returns a model's name without its owner or folder. A training's result is described."""
    if name.startswith("lookup+"):
        return "lookup + " + model_name(summary, name.removeprefix("lookup+"))
    if (entry := summary.config.get("trainings", {}).get(trained_in(name))) is None:
        return _METHODS.get(name) or name.partition("@")[0].rstrip("/").rpartition("/")[2]
    method = _TRAINED.get(entry["method"], entry["method"])
    if entry["method"] not in ("distill", "finetune"):
        return method
    layers = [f"{len(entry['layers'])} layers"] * bool(entry["layers"])
    return ", ".join([model_name(summary, entry["draft"] or entry["target"]), *layers, method])


def target_name(summary: Summary, row: Json) -> str:
    """Returns the name of a row's target."""
    return model_name(summary, summary.config["studies"][row["study"]]["target"])


def draft_name(summary: Summary, row: Json) -> str:
    """Returns the name of a row's draft, with its label too if another draft has that name."""

    def described(draft: Json) -> str:
        options = (form.format(draft[name]) for name, form in _OPTIONS.items() if draft.get(name))
        return ", ".join([model_name(summary, draft["model"]), *options])

    drafts = summary.config["studies"][row["study"]]["drafts"]
    name, everyone = described(drafts[row["draft"]]), list(map(described, drafts.values()))
    return name if everyone.count(name) == 1 else f"{name} ({row['draft']})"


def draft_kind(summary: Summary, row: Json) -> str:
    """Returns what sort of draft a row has. Only drafts of one sort belong on one curve."""
    draft = summary.config["studies"][row["study"]]["drafts"][row["draft"]]
    name, entry = (
        draft["model"],
        summary.config.get("trainings", {}).get(trained_in(draft["model"])),
    )
    if name in NGRAM_ORDERS:
        return "n-gram"
    if name in _METHODS or name.startswith(("lookup+", "skip")) or draft.get("tree"):
        return "other method"
    if draft["layers"]:
        return "cut, not retrained"
    if method := row.get("trained_by") or (entry and entry["method"]):
        return _TRAINED[method] if method in ("distill", "finetune") else "trained heads"
    if name.startswith("random:"):
        return "random weights"
    return "other method" if is_import_name(name) else "pretrained"


def is_random(summary: Summary, row: Json) -> bool:
    """Returns whether a row's target or draft has random weights."""
    study = summary.config["studies"][row["study"]]
    draft = study["drafts"][row["draft"]]["model"] if row.get("draft") else ""
    return any("random:" in model_name(summary, name) for name in (study["target"], draft))


def basis(row: Json) -> str:
    """Says how a timing was found."""
    if row.get("simulated_alpha"):
        return "simulated"
    return "replayed" if row.get("replayed") else "measured"
