"""A checkpoint at a glance: its summary, and which file holds what."""

from typing import Any

import numpy as np

from workbench.checkpoints import Checkpoint
from workbench.views.axes import new_axes
from workbench.views.markup import tag

_MOST_LABELS = 32
_MOST_ANNOTATED_CELLS = 16 * 16


def summary_html(checkpoint: Checkpoint) -> str:
    config, layout = checkpoint.config, checkpoint.layout
    tokens = f"{config.vocab_size:,} tokens" if config.vocab_size else "true size not recorded"
    counters = (f"{name.replace('_', ' ')} {count:,}" for name, count in checkpoint.counters.items())
    rows = {
        "Format": checkpoint.format,
        "Model": f"{config.kind}: {config.layers} layers, hidden {config.hidden}, {config.heads} heads",
        "Parameters": f"{checkpoint.num_parameters:,} in {str(checkpoint.dtype).removeprefix('torch.')}",
        "Vocabulary": f"{config.vocab_rows:,} rows, {tokens}",
        "Layout": f"tensor {layout.tp} × pipeline {layout.pp} × data {layout.dp}",
        "Iteration": ", ".join([f"{checkpoint.iteration:,}", *counters]),
        "Training": "can resume, with its optimizer state" if checkpoint.resumable else "starts from the weights only",
    }
    if checkpoint.megatron_versions:
        rows |= {"Loads in": checkpoint.megatron_versions, "Flags": checkpoint.megatron_flags}
    left = {"style": "text-align:left"}
    return tag("table", *(tag("tr", tag("th", name, **left), tag("td", fact, **left)) for name, fact in rows.items()))


def plot_shards(checkpoint: Checkpoint, ax: Any = None) -> Any:
    """Files against parts of the model. A share above 1/tp comes from the norms and tables that every rank copies."""
    shares = checkpoint.shards
    files, parts = shares.shape
    ax = new_axes(ax, min(3.6 + 0.65 * parts, 14), min(1.8 + 0.35 * files, 10))
    percent = 100 * shares.to_numpy()
    held = np.ma.masked_equal(percent, 0)
    cells = ax.pcolormesh(held, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=0.5)
    ax.figure.colorbar(cells, ax=ax, label="share held, %", aspect=12)
    if parts <= 16 and percent.size <= _MOST_ANNOTATED_CELLS:
        for row, column in np.argwhere(percent):
            share = percent[row, column]
            label, color = f"{share:.0f}%" if share >= 1 else "<1%", "white" if share > 60 else "black"
            ax.text(column + 0.5, row + 0.5, label, ha="center", va="center", color=color, fontsize=9)
    # Distributed Checkpoint gives every file the same long ending.
    names = [name.removesuffix("-model-00001-of-00001.safetensors") for name in shares.index]
    across, down = -(-parts // _MOST_LABELS), -(-files // _MOST_LABELS)
    ax.set_xticks(np.arange(parts)[::across] + 0.5, shares.columns[::across], rotation=40, ha="right")
    ax.set_yticks(np.arange(files)[::down] + 0.5, names[::down], parse_math=False)
    layout = checkpoint.layout
    ax.set(xlabel="part of the model", ylabel="file", ylim=(files, 0), facecolor="#f3f3f3")
    ax.set_title(f"{checkpoint.config.kind}, {checkpoint.format} format, tp={layout.tp}, pp={layout.pp}")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax
