"""The tables of an evaluation and of scores as plots, with their 95% intervals."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, NullLocator

from workbench.errors import InvalidValue, check_choice
from workbench.inference.evaluation import Evaluation
from workbench.scoring.scores import Scores
from workbench.views.axes import label_axes, new_axes

_AXES = {
    "next_overlap": "Longest run shared with the neighbors that were read (tokens)",
    "overlap": "Chunks with overlap r(C) of at most α",
    "position": "Position in the chunk",
    "neighbors": "Neighbors read",
    "retriever": "Retriever",
    "database_size": "Database size (chunks)",
}
_METRICS = {"loss": "Loss (nats per token)", "bits_per_byte": "Bits per byte", "perplexity": "Perplexity"}
_CONDITIONS = {
    "on": ("retrieval on", "#19aa64"),
    "off": ("retrieval off", "#808080"),
    "random": ("random neighbors", "#e09410"),
    "baseline": ("baseline", "#2d8ae0"),
}


def _series(ax: Any, x: Any, table: pd.DataFrame, metric: str, condition: str, *, joined: bool) -> None:
    label, color = _CONDITIONS[condition]
    value, low, high = (table[metric + suffix].to_numpy() for suffix in ("", "_low", "_high"))
    value = np.where(np.isnan(low), np.nan, value)  # A group without an interval gets no point.
    if joined:
        ax.plot(x, value, color=color, label=label, marker="o" if len(value) < 12 else None, markersize=4)
        ax.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
    else:
        ax.plot(x, value, "o", color=color, label=label)
        ax.vlines(x, low, high, color=color)


def _by_condition(ax: Any, table: pd.DataFrame, by: str, metric: str) -> None:
    groups, conditions = table.index.unique(0), table.index.unique(1)
    for number, condition in enumerate(conditions):
        rows = table.xs(condition, level=1)
        beside = np.arange(len(groups)) + 0.13 * (number - (len(conditions) - 1) / 2)
        _series(ax, beside if by == "next_overlap" else groups, rows, metric, condition, joined=by != "next_overlap")
    if by == "next_overlap":
        labels = [f"{row.Index}\n{row.documents:,} documents\n{row.tokens:,} tokens" for row in rows.itertuples()]
        ax.set_xticks(range(len(groups)), labels)
        ax.set_xlim(-0.5, len(groups) - 0.5)
    elif by == "overlap":
        ax.set_xticks(groups, [f"{row.Index:g}\n{row.documents:,}\n{row.tokens:,}" for row in rows.itertuples()])
        ax.set_xlim(groups[0] - 0.05, groups[-1] + 0.05)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def _by_variant(ax: Any, table: pd.DataFrame, summary: pd.DataFrame, by: str, metric: str) -> None:
    x = np.arange(len(table)) if by == "retriever" else table.get("database_chunks", table.index).to_numpy()
    _series(ax, x, table, metric, "on", joined=by != "retriever")
    for condition in summary.index.drop("on"):
        label, color = _CONDITIONS[condition]
        ax.axhline(summary.loc[condition, metric], color=color, linestyle="--", label=label)
    if by == "retriever":
        ax.set_xticks(x, table.index, parse_math=False)
        ax.set_xlim(-0.5, len(table) - 0.5)
        return
    if by == "database_size":
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xticks(x, [f"{value:,}" for value in x])


def plot_evaluation(evaluation: Evaluation, by: str, metric: str, ax: Any, against: str | None) -> Any:
    table = getattr(evaluation, f"by_{check_choice('by', by, _AXES)}")(against=against)
    if check_choice("metric", metric, [*_METRICS, "gain"]) not in table:
        raise InvalidValue(f"metric={metric!r} is not known by {by}; use 'loss'.")
    ax = new_axes(ax, 7.5, 4)
    if table.index.nlevels == 2:
        _by_condition(ax, table, by, metric)
    else:
        _by_variant(ax, table, evaluation.summary(against), by, metric)
    control = table["against"].iloc[0]
    counted = f" (over {evaluation.overlap_neighbors} neighbors), their documents and tokens"
    measure = _METRICS.get(metric, f"Gain over {_CONDITIONS[control.split()[0]][0]} (nats)")
    label_axes(ax, _AXES[by] + (counted if by == "overlap" else ""), measure)
    ax.grid(axis="y", alpha=0.25)
    notes = [f"Control: {_CONDITIONS.get(control, (control,))[0]}."]
    if len(evaluation.left_out):
        notes.append(f"{len(evaluation.left_out):,} seen documents are left out.")
    if evaluation.excluded:
        notes.append(f"{len(evaluation.excluded):,} documents of the database are excluded.")
    if (seen := evaluation.chunks["seen"].sum()) > 0:
        notes.append(f"{seen:,} of the chunks are seen text.")
    if table[f"{metric}_low"].isna().any():
        notes.append("Groups with too little text have no point.")
    ax.set_title(textwrap.fill(" ".join(notes), 100), loc="left", fontsize="small", pad=22)
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2, fontsize="small")
    return ax


def plot_scores(scores: Scores, metric: str, ax: Any, against: Any) -> Any:
    measures = _METRICS | {"word_perplexity": "Perplexity per word", "gain": "Gain (nats per token)"}
    measures["gain_bits_per_byte"] = "Gain (bits per byte)"
    table, is_gain = scores.summary(against), check_choice("metric", metric, measures).startswith("gain")
    if is_gain and scores.methods and table.loc["none", "against"] == "none":
        table = table.drop("none")
    ax, places = new_axes(ax, 7.5, 1.3 + 0.45 * len(table)), np.arange(len(table))
    ax.axvline(0 if is_gain else table.loc["none", metric], color=_CONDITIONS["off"][1], linestyle="--")
    ax.plot(table[metric], places, "o", color=_CONDITIONS["on"][1])
    ax.hlines(places, table[f"{metric}_low"], table[f"{metric}_high"], color=_CONDITIONS["on"][1])
    labels = [f"{name}\nagainst {control}" if is_gain else name for name, control in table["against"].items()]
    ax.set_yticks(places, labels, parse_math=False)
    label_axes(ax, measures[metric], ylim=(len(table) - 0.5, -0.5))
    ax.grid(axis="x", alpha=0.25)
    notes = [f"{table['documents'].iloc[0]:,} documents, {table['tokens'].iloc[0]:,} tokens."]
    notes.append("Too few for intervals." if table[f"{metric}_low"].isna().all() else "Lines are 95% intervals.")
    if len(scores.left_out):
        notes.append(f"{len(scores.left_out):,} seen documents are left out.")
    if seen := (scores.documents["seen"] != "").sum():
        notes.append(f"{seen:,} of the documents are seen text.")
    ax.set_title(textwrap.fill(" ".join(notes), 90), loc="left", fontsize="small")
    return ax
