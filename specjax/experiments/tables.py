"""Writes an experiment's summary as Markdown tables, with the papers' figures beside ours.

A table is a list of rows, each a mapping from a column's title to its cell.
"""

import re
from collections.abc import Sequence

from specjax.core import theory
from specjax.experiments import naming, published
from specjax.experiments.config_fields import trained_in
from specjax.experiments.results import Summary, grouped
from specjax.experiments.workdir import Json
from specjax.training import Recipe

_REPLAYED = (
    "A **replayed** speed-up is the tokens per round that follow from where the draft agrees with "
    "the target's text, over the measured time of a round. Its interval covers both."
)


def markdown(summary: Summary) -> str:
    """Returns the text of `results.md`: every table for which the summary has figures."""
    config = summary.config
    parts = [
        f"# {_text(config['name'])} ({_text(config['preset'])})".removesuffix(" ()"),
        f"Measured in {config['dtype']}{_quantization(config)} on {_text(summary.hardware)}. "
        "Brackets hold 95% intervals over prompts, or for a speed-up over batches. "
        "Speed-ups leave out prefill.",
        _REPLAYED if any(row.get("replayed") for row in summary.timing) else "",
        f"**Unfinished: {summary.cells_missing} cells are missing.**"
        if summary.cells_missing
        else "",
        table("Studies", [_study(summary, name) for name in config["studies"]]),
        table("Training", [_training(summary, row) for row in summary.training]),
        table("Before and after", before_and_after(summary)),
        table("Speed", [_speed(summary, row) for row in summary.timing]),
        table("Real runs that confirm the replay", confirmations(summary)),
        table("Tokens per round, and speed-up, by category", speed_by_category(summary)),
        table("The best K", best_ks(summary)),
        table("Where speculation stops paying (the interval reaches 1)", _break_even(summary)),
        table("Acceptance", [_acceptance(summary, row) for row in summary.alpha]),
        table("Acceptance by category", by_category(summary)),
        table("Acceptance with lenience (LOSSY)", _lenient(summary)),
        table("Scores", [line for row in summary.plain for line in _scores(summary, row)]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _quantization(config: Json) -> str:
    weights = {"quantize": "targets (**lossy**)", "draft_quantize": "drafts"}
    notes = [
        f" with {config[f]} {kind}" for f, kind in weights.items() if "int" in config.get(f, "")
    ]
    notes += [" with int8 drafts if the CPU kernels ran"] * (config.get("draft_quantize") == "auto")
    return ",".join(["", *notes, ""]) if notes else ""


def _text(value: object, form: str = ".2f") -> str:
    """Formats a cell. Text is escaped, so that a name from a user is never read as Markdown."""
    if isinstance(value, dict):  # A value with its interval.
        low, high = value["interval"] or (None, None)
        interval = "" if low is None else f" ({low:{form}} to {high:{form}})"
        return _text(value["value"], form) + interval
    if isinstance(value, float):
        return f"{value:{form}}"
    words = [] if value is None else str(value).split()
    return re.sub(r"([\\|*`<\[$~&]|\b_)", r"\\\1", " ".join(words))


def table(title: str, rows: Sequence[Json]) -> str:
    """Formats one table.

    Args:
        title: The heading above it.
        rows: Each maps a column's title to text, a number, None, or a `value` with its `interval`.
            A column that is None in every row is left out.

    Returns:
        The heading and the table in Markdown, or "" if there are no rows.
    """
    every = dict.fromkeys(name for row in rows for name in row)
    names = [name for name in every if any(row.get(name) is not None for row in rows)]
    cells: list[Sequence[object]] = [names, ["---"] * len(names)]
    cells += [[row.get(name) for name in names] for row in rows]
    lines = (f"| {' | '.join(map(_text, line))} |" for line in cells)
    return "\n".join([f"## {title}\n", *lines]) if rows else ""


def _key_columns(summary: Summary, row: Json) -> Json:
    """Returns the first columns of a row, which say what was measured."""
    study = row["study"] + (" (SIMULATED)" if row.get("simulated_alpha") else "")
    draft = naming.draft_name(summary, row) if "draft" in row else None
    return {"Study": study, "Draft": draft, "Temperature": f"{row['temperature']:g}"}


def _cut(summary: Summary, name: str, task: Json) -> str | None:
    """Says how many sources were cut. A summary without the counts still has the limit."""
    if counts := summary.sources_cut.get(name):
        return "{cut} of {of}, at {limit} tokens".format(**counts) if counts["cut"] else None
    return f"any over {limit} tokens" if (limit := task["max_source_tokens"]) else None


def _study(summary: Summary, name: str) -> Json:
    study = summary.config["studies"][name]
    shown = ("model", "layers", "ks", "sampled_ks")
    drafts = (
        f"{label}: {draft['model']}"
        + (f", first {draft['layers']} layers" if draft["layers"] else "")
        + "".join(
            f", {field}={value}" for field, value in draft.items() if value and field not in shown
        )
        for label, draft in study["drafts"].items()
    )
    return {
        "Study": name,
        "Target": study["target"],
        "Drafts": "; ".join(drafts),
        "Task": study["task"]["name"],
        "Sources cut": _cut(summary, name, study["task"]),
    }


def _training(summary: Summary, row: Json) -> Json:
    entry, (first, *_, last) = summary.config["trainings"][row["training"]], row["metrics"]
    line = {
        "Training": row["training"],
        "Method": row["method"],
        "Target": entry["target"],
        "From": entry["draft"] or None,
        "Task": entry["task"]["name"],
        "Sources cut": _cut(summary, f"{row['training']}-training", entry["task"]),
        "Loss": "cross-entropy" if row["method"] == "finetune" else entry["loss"],
        "Text": ", ".join(Recipe(method=row["method"], data=entry["data"]).sources),
        "Examples": row["examples"],
        "Steps": row["steps"],
        "Tokens": row["tokens"],
        "Minutes": f"{row['seconds'] / 60:.1f}",
    }
    names = {"alpha": "α on its held-out prompts", "accuracy": "Held-out accuracy"}
    return line | {
        title: f"{first[name]:.3f} to {last[name]:.3f}"
        for name, title in names.items()
        if name in last
    }


def before_and_after(summary: Summary) -> list[Json]:
    """Returns the rows that compare each trained draft with its study's `baseline`."""

    def precise(figure: Json | None, form: str = ".3f") -> str | None:
        return _text(figure, form) if figure else None

    def line(row: Json) -> Json:
        acceptance, gains = summary.acceptance_of(row), row.get("gains", {})
        rounds = {"value": row["tokens_per_round"], "interval": row["tokens_per_round_interval"]}
        return _key_columns(summary, row) | {
            "K": row["k"],
            "α": precise(acceptance.get("alpha")),
            "Gain in α": precise(acceptance.get("gain"), "+.3f"),
            "Tokens per round": rounds,
            "Times the baseline's": precise(gains.get("tokens_per_round")),
            "Speed-up": {"value": row["speedup"], "interval": row["speedup_interval"]},
            "Speed, times the baseline's": gains.get("speed"),
        }

    studies = summary.config["studies"]
    return [
        line(row)
        for row in summary.timing
        if studies[row["study"]].get("baseline")
        or any(trained_in(draft["model"]) for draft in studies[row["study"]]["drafts"].values())
    ]


def _speed(summary: Summary, row: Json) -> Json:
    alpha = summary.alpha_of(row)
    line = _key_columns(summary, row) | {
        "Batch": row["batch_size"],
        "K": row["k"],
        "n": row["prompts"],
        "α": alpha,
        "c": _cost(row["c"]),
        "Verifying pass": row["verify_cost"],
        "Drafted per round": row.get("drafted_per_round"),
        "Tokens per round": row["tokens_per_round"],
        "Paper: tokens per round": published.tokens_per_round(summary, row),
        "Plain ms per token": row["plain"]["ms_per_token"],
        "Speculative ms per token": row["speculative"]["ms_per_token"],
        "Theorem 3.8": row["c"] and alpha and float(theory.speedup(alpha, row["k"], row["c"])),
        "From pass costs": row["predicted_speedup"],
        "Speed-up": {"value": row["speedup"], "interval": row["speedup_interval"]},
        "Basis": naming.basis(row),
    }
    if estimated := row.get("estimated"):
        line[f"ESTIMATED for {estimated['topology']}"] = estimated["speedup"]
    if isinstance(paper := published.timing(summary, row), published.Timed):
        line["Paper: γ, α, c"] = f"{paper.k}, {paper.alpha:.2f}, {paper.c:.2f}"
        line["Paper: expected, measured"] = f"{paper.expected}, {paper.speedup}"
    elif paper:
        line["Paper: ms per token"] = f"{paper.plain_ms} to {paper.speculative_ms}"
        line["Paper: speed-up"] = paper.speedup
    return line


def confirmations(summary: Summary) -> list[Json]:
    """Returns a row for each real run, beside the replay of the same prompts."""
    return [
        _key_columns(summary, row)
        | {
            "K": row["k"],
            "n": real["prompts"],
            "Tokens per round: replayed": real["replayed_tokens_per_round"],
            "Tokens per round: real": real["tokens_per_round"],
            "Round, in plain steps: above": row["round_cost"],
            "Round, in plain steps: timed again": real["replayed_round_cost"],
            "Round, in plain steps: real": real["round_cost"],
            "Speed-up: replayed": real["replayed_speedup"],
            "Speed-up: real": {"value": real["speedup"], "interval": real["speedup_interval"]},
            "Gap": f"{real['replayed_speedup'] / real['speedup'] - 1:+.1%}",
            "Real, with prefill": real["total_speedup"],
        }
        for row in summary.timing
        if (real := row.get("confirmed"))
    ]


def _cost(c: float | None) -> str | None:
    return None if c is None else f"{c:.3f}"


def speed_by_category(summary: Summary) -> list[Json]:
    """Returns rows of acceptance length and speed-up, with a column for each category."""
    return [
        _key_columns(summary, row)
        | {"K": row["k"]}
        | {
            f"{name} (n = {o['prompts']})": f"{o['tokens_per_round']:.2f}, {o['speedup']:.2f}x"
            for name, o in row["by_category"].items()
        }
        for row in summary.timing
        if row.get("by_category")
    ]


def best_ks(summary: Summary) -> list[Json]:
    """Returns a row for each sweep of K: the best K measured, and the best by Theorem 3.8."""
    lines = []
    for rows in grouped(summary.timing, "study", "draft", "temperature", "batch_size").values():
        if len(rows) > 1:
            best = max(rows, key=lambda row: row["speedup"])
            alpha, c = summary.alpha_of(best), max(rows, key=lambda row: row["k"])["c"]
            lines.append(
                _key_columns(summary, best)
                | {
                    "Batch": best["batch_size"],
                    "α": alpha,
                    "c": _cost(c),
                    "K": ", ".join(str(row["k"]) for row in rows),
                    "Best of those": best["k"],
                    "Speed-up": {"value": best["speedup"], "interval": best["speedup_interval"]},
                    "Basis": naming.basis(best),
                    "Best by Theorem 3.8": None
                    if alpha is None or c is None
                    else theory.best_k(alpha, c),
                }
            )
    return lines


def _break_even(summary: Summary) -> list[Json]:
    """Finds the smallest batch size at which the speed-up is not clearly above 1."""
    lines = []
    for rows in grouped(summary.timing, "study", "draft", "temperature", "k").values():
        if len(rows) > 1:
            no_gain = (row for row in rows if (row["speedup_interval"] or [row["speedup"]])[0] <= 1)
            losing = min((row["batch_size"] for row in no_gain), default=None)
            largest = max(row["batch_size"] for row in rows)
            lines.append(
                _key_columns(summary, rows[0])
                | {"K": rows[0]["k"], "Batch": losing or f"above {largest}"}
            )
    return lines


def _acceptance(summary: Summary, row: Json) -> Json:
    paper = published.alpha(summary, row)
    return _key_columns(summary, row) | {
        "n": row["examples"],
        "Tokens": row["tokens"],
        "Counted from": row.get("ngram_examples"),
        "α": row["alpha"],
        "Paper": paper,
    }


def by_category(summary: Summary) -> list[Json]:
    """Returns a row with the acceptance rate α for each draft and category."""
    return [
        _key_columns(summary, row) | {"Category": category, "α": alpha}
        for row in summary.alpha
        for category, alpha in row["alpha_by_category"].items()
    ]


def _lenient(summary: Summary) -> list[Json]:
    return [
        _key_columns(summary, row)
        | {
            "Lenience": lenience,
            "α": alpha,
            "Paper": published.alpha(summary, row, float(lenience)),
        }
        for row in summary.alpha
        for lenience, alpha in row["lossy_alpha"].items()
    ]


def _scores(summary: Summary, plain: Json) -> list[Json]:
    paper = published.scores(summary, plain)
    drafts = [row for row in summary.speculative if summary.plain_of(row) is plain]
    return [
        _key_columns(summary, row)
        | {
            "n": plain["examples"],
            "K": row.get("k"),
            "Metric": metric,
            "Plain": score,
            "Speculative": None if row is plain else row["scores"][metric],
            "Identical outputs": None if row["temperature"] else row.get("identical"),
            "Paper": f"{paper.metric}: {paper.plain_score}, {paper.speculative_score}"
            if paper and paper.metric[:6] == metric[:6]
            else None,
        }
        for row in drafts or [plain]
        for metric, score in plain["scores"].items()
    ]
