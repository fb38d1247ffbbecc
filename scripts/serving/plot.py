"""The figure of `bench_server`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

PANELS = {
    "tokens_per_s": "Throughput, tokens a second",
    "first_token_s": "Median time to the first token, s",
    "ms_per_token": "Time per token, ms",
}


def plot(lines: Sequence[dict[str, Any]], file: Path) -> None:
    frame, figure = pd.DataFrame(lines), Figure((11, 3.4), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for side, own in frame.groupby("side", sort=False):
            axes.plot(own.clients, own[column], "o-" if "specjax" in side else "s--", label=side)
        axes.set(title=title, xlabel="Clients", xscale="log", ylim=(0, None))
        axes.set_xticks(frame.clients.unique(), frame.clients.unique().astype(str))
        axes.minorticks_off()
    figure.axes[-1].legend(frameon=False)
    figure.savefig(file, dpi=110)
