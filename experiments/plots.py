"""A summary's figures. Each function gives None if the summary does not vary what it plots."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from experiments.results import Summary, grouped
from experiments.workdir import Json
from specjax import theory

_SETTINGS = {"draft": "{}", "temperature": "T = {:g}", "batch_size": "batch {}", "k": "K = {}"}


def _series(rows: Sequence[Json], along: str, by: str | None = None) -> dict[str, list[Json]]:
    """Runs of rows that differ only in `along`, by a label that names the rest."""
    fixed = [key for key in _SETTINGS if key != along]
    series = {}
    for (study, *values), group in grouped(rows, "study", *fixed).items():
        if len(group) > 1:
            named = (_SETTINGS[key].format(value) for key, value in zip(fixed, values, strict=True))
            label = f"{study}: {', '.join(named)}" + (
                " (simulated)" if group[0]["simulated_alpha"] else ""
            )
            series[label.replace("$", r"\$")] = sorted(group, key=lambda row: row[by or along])
    return series


def _figure(summary: Summary, xlabel: str, *ylabels: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(2.5 + 4 * len(ylabels), 4.6), layout="constrained")
    figure.suptitle(f"{summary.config['name']}, on {summary.provenance[0]['hardware']}")
    panels = list(figure.subplots(1, len(ylabels), squeeze=False)[0])
    for axes, ylabel in zip(panels, ylabels, strict=True):
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.grid(alpha=0.3)
    return figure, panels


def _with_intervals(
    axes: Axes, x: Sequence, values: Sequence[float], intervals: Sequence, label: str
) -> str:
    """Draws them, and gives the colour that they got."""
    bounds = np.array(
        [interval or (value, value) for value, interval in zip(values, intervals, strict=True)]
    )
    errors = np.maximum([values - bounds[:, 0], bounds[:, 1] - values], 0)
    return to_hex(
        axes.errorbar(x, values, errors, marker="o", capsize=3, label=label)[0].get_color()
    )


def _speedups(axes: Axes, rows: Sequence[Json], along: str, label: str) -> str:
    axes.axhline(1, color="grey", linewidth=1)
    x, values, intervals = (
        [row[key] for row in rows] for key in (along, "speedup", "speedup_interval")
    )
    return _with_intervals(axes, x, values, intervals, label)


def against_k(summary: Summary) -> Figure | None:
    if not (series := _series(summary.timing, "k")):
        return None
    figure, (axes,) = _figure(summary, "K, tokens drafted in a round", "speed-up (95% interval)")
    for label, rows in series.items():
        best = max(rows, key=lambda row: row["speedup"])
        colour = _speedups(axes, rows, "k", f"{label}; best K = {best['k']}")
        if (alpha := summary.alpha_of(best)) is not None:
            measured, c = [row["k"] for row in rows], np.median([row["c"] for row in rows])
            ks = np.linspace(measured[0], measured[-1])
            verify_cost = np.interp(ks, measured, [row["verify_cost"] for row in rows])
            axes.plot(ks, theory.speedup(alpha, ks, c), ":", color=colour)
            axes.plot(ks, theory.speedup(alpha, ks, c, verify_cost), "--", color=colour)
    axes.plot([], ":", color="grey", label="Theorem 3.8")
    axes.plot([], "--", color="grey", label="the same, with the measured verifying pass")
    axes.set_xticks(sorted({row["k"] for row in summary.timing}))
    axes.legend(fontsize="small")
    return figure


def chen_figure_1(summary: Summary) -> Figure | None:
    """K = 0 is plain decoding."""
    if not (series := _series(summary.timing, "k")):
        return None
    ylabels = (
        "ms per 128 tokens (± standard deviation)",
        "tokens per round / (K + 1)",
        "ms per round",
    )
    figure, (time, efficiency, loop) = _figure(summary, "K", *ylabels)
    for label, rows in series.items():
        ks, sides = (
            [0, *(row["k"] for row in rows)],
            [rows[0]["plain"], *(row["speculative"] for row in rows)],
        )
        mean, spread = (
            128 * np.array([side[key] for side in sides])
            for key in ("ms_per_token", "ms_per_token_std")
        )
        time.errorbar(ks, mean, spread, marker="o", capsize=3)
        efficiency.plot(
            ks, [1, *(row["tokens_per_round"] / (row["k"] + 1) for row in rows)], "o-", label=label
        )
        loop.plot(ks, [side["ms_per_round"] for side in sides], "o-")
    for axes in (time, efficiency, loop):
        axes.set_xticks(sorted({0, *(row["k"] for row in summary.timing)}))
    efficiency.legend(fontsize="small")
    return figure


def against_draft_size(summary: Summary) -> Figure | None:
    series = _series(
        [row for row in summary.timing if summary.acceptance_of(row)], "draft", "draft_parameters"
    )
    if not series:
        return None
    ylabels = ("α (95% interval)", "c, a draft step in target steps", "speed-up (95% interval)")
    figure, panels = _figure(summary, "the draft's parameters", *ylabels)
    for label, rows in series.items():
        sizes, alphas = (
            [row["draft_parameters"] for row in rows],
            [summary.acceptance_of(row)["alpha"] for row in rows],
        )
        _with_intervals(
            panels[0], sizes, [a["value"] for a in alphas], [a["interval"] for a in alphas], label
        )
        panels[1].plot(sizes, [row["c"] for row in rows], "o-", label=label)
        _speedups(panels[2], rows, "draft_parameters", label)
        for size, row in zip(sizes, rows, strict=True):
            panels[1].annotate(
                row["draft"], (size, row["c"]), xytext=(4, -10), textcoords="offset points"
            )
    for axes in panels:
        axes.set_xscale("log")
    panels[1].legend(fontsize="small")
    return figure


def _against(along: str, xlabel: str) -> Callable[[Summary], Figure | None]:
    def plot(summary: Summary) -> Figure | None:
        if not (series := _series(summary.timing, along)):
            return None
        figure, (axes,) = _figure(summary, xlabel, "speed-up (95% interval)")
        for label, rows in series.items():
            _speedups(axes, rows, along, label)
        axes.set_xticks(sorted({row[along] for row in summary.timing}))
        axes.legend(fontsize="small")
        return figure

    return plot


PLOTS = {
    "speedup_by_k": against_k,
    "chen_figure_1": chen_figure_1,
    "speedup_by_draft_size": against_draft_size,
    "speedup_by_temperature": _against("temperature", "temperature"),
    "speedup_by_batch_size": _against("batch_size", "batch size"),
}
