"""Retrievers' accuracy, and indexes' recall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_MARKERS = "osD^vPX"


def _style(ax: Any, **settings: Any) -> None:
    ax.set(**settings)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)


def _legend(ax: Any, handles: list[Any], labels: Sequence[str]) -> None:
    """Labels are set afterwards, as matplotlib would drop one that starts with an underscore."""
    legend = ax.legend(handles, ["label"] * len(handles), frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def plot_accuracy(table: pd.DataFrame, ks: Sequence[int], ax: Any) -> Any:
    import matplotlib.pyplot as plt

    ax = ax or plt.subplots(figsize=(8, 3.8), layout="constrained")[1]
    handles = []
    for number, (_, row) in enumerate((100 * table).iterrows()):
        mean, low, high = (row[[f"top{k}{end}" for k in ks]].to_numpy() for end in ("", "_low", "_high"))
        places = np.arange(len(ks)) + 0.04 * (number - (len(table) - 1) / 2)  # Apart, so that no interval hides.
        style = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 5, "capsize": 2, "linewidth": 1.3}
        handles.append(ax.errorbar(places, mean, np.maximum([mean - low, high - mean], 0), **style))
    ax.set_xticks(range(len(ks)), map(str, ks))
    _style(ax, xlabel="Blocks returned (k)", ylabel="Questions answered (%), 95% interval", ylim=(0, 102))
    _legend(ax, handles, list(table.index))
    return ax


def plot_recall(table: pd.DataFrame, k: int, axes: Any) -> Any:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import FuncFormatter, NullFormatter

    if axes is None:
        axes = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained", sharey=True)[1]
    curves = dict(iter(table.assign(scanned=100 * table.scanned).groupby("index", sort=False)))
    for ax, x, label in zip(axes, ("scanned", "ms"), ("Rows scanned (%)", "Time per query (ms)"), strict=True):
        handles = []
        for number, (name, rows) in enumerate(curves.items()):
            style = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 3.5, "linewidth": 1.3}
            exact = {"marker": "*", "markersize": 11, "color": "0.3", "linewidth": 0}
            handles += ax.plot(rows[x], rows.recall, **(exact if name == "exact" else style))
        _style(ax, xlabel=label, xscale="log", ylim=(0, 1.04))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
    axes[0].set_ylabel(f"Recall@{k} against exact search")
    _legend(axes[1], handles, list(curves))
    return axes
