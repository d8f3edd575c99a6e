"""Statistics of a set of neighbors, above a browser that a click on any of them filters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.survey import Survey, choose_samples
from workbench.views.markup import bars, caption, div, join, note, tag, uncut
from workbench.views.neighbor_browser import NeighborBrowser

if TYPE_CHECKING:
    from workbench.inspector import RetroInspector

_BINS = 16
_HUBS_SHOWN = 5


def _panel(label: str, remark: str, *body: str) -> str:
    return div("wb-card", caption(label, remark), div("wb-padded", *body))


class Statistics(NeighborBrowser):
    """The tables behind the panels are ``chunks``, ``sources`` and ``most_retrieved``."""

    def __init__(self, retro: RetroInspector, k: int, limit: int | None, seed: int, **options: Any) -> None:
        survey = Survey(retro.database, k)
        for split in retro.database.splits.values():
            survey.add(split, choose_samples(split, limit, seed))
        self.chunks, self.sources, self.most_retrieved = survey.chunks, survey.sources, survey.most_retrieved(100)
        self._ids, self._k = survey.ids, min(k, retro.num_neighbors)
        # Bin b holds b/16 < r <= (b + 1)/16, as results are reported for "r at most alpha". -1 is no neighbors.
        self._bins = (np.ceil(self.chunks["r"] * _BINS) - 1).clip(lower=0).fillna(-1).to_numpy(int)
        self._scatter = self._draw_scatter()
        super().__init__(retro, int(self.chunks["sample_id"][0]), 0, self.chunks["data_key"][0], 3, **options)

    def _bar_label(self, split: str, index: int) -> str:
        start = f"above {index / _BINS:.2f}, up" if index else "from 0"
        return f"{split.capitalize()} chunks with r(C) {start} to {(index + 1) / _BINS:.2f}"

    def _on_bar(self, value: str) -> None:
        split, index = value.split(" ")
        chosen = (self._bins == int(index)) & (self.chunks["data_key"] == split)
        self.show_chunks(self.chunks[chosen], self._bar_label(split, int(index)))

    def _on_hub(self, value: str) -> None:
        chosen = self.chunks[(self._ids == int(value)).any(1)]
        self.show_chunks(chosen.assign(neighbor_chunk=int(value)), f"Chunks that retrieve chunk {value}")

    def _on_source(self, value: str) -> None:
        row, column = map(int, value.split(" "))
        asking, source = self.sources.index[row], self.sources.columns[column]
        rows = np.flatnonzero(self.chunks["dataset"] == asking)[:5000]
        from_source = self._database.chunks(self._ids[rows]).dataset == column
        chosen = self.chunks.iloc[rows].assign(neighbor_chunk=self._ids[rows, from_source.argmax(1)])
        self.show_chunks(chosen[from_source.any(1)], f"Chunks of {asking} that retrieve from {source}")

    def _histogram(self, split: str) -> str:
        own = (self.chunks["data_key"] == split).to_numpy() & (self._bins >= 0)
        counts = np.bincount(self._bins[own], minlength=_BINS)
        labels = [self._bar_label(split, index) for index in range(_BINS)]
        current = labels.index(self._tour.label) if self._at_stop and self._tour.label in labels else None
        tips = [f"{label}: {count:,}" for label, count in zip(labels, counts, strict=True)]
        chart = bars(counts, tips, ["0", "0.25", "0.5", "0.75", "1"], "bar", current, prefix=f"{split} ")
        remark = f"{own.sum():,} chunks · median {self.chunks['r'][own].median():.2f} · tallest bar {counts.max():,}"
        return _panel(f"Overlap r(C), {split}", remark, chart)

    def _draw_scatter(self) -> str:
        scored = self.chunks.dropna(subset="score")
        if scored.empty:
            return _panel("Score against overlap", "", note("This folder does not store scores."))
        points = scored.iloc[:: -(-len(scored) // 600)]
        low, high = scored["score"].min(), scored["score"].max()
        dots = (
            tag("circle", cx=f"{1 + 98 * (score - low) / ((high - low) or 1):.0f}%", cy=f"{97 - 94 * r:.0f}%", r=2.5)
            for score, r in zip(points["score"], points["r"], strict=True)
        )
        axis = div("wb-axis", join(map(note, (f"{low:.2f}", "best score", f"{high:.2f}")), " "))
        chart = tag("svg", *dots, class_="wb-scatter")
        return _panel("Score against overlap", "r(C) runs from 0 at the bottom to 1", chart, axis)

    def _sources(self) -> str:
        rows = [tag("tr", tag("th"), *(tag("th", name) for name in self.sources.columns))]
        for row, (name, counts) in enumerate(self.sources.iterrows()):
            cells = []
            for column, share in enumerate(counts / max(1, counts.sum())):
                click = {"data_action": "source" if share else None, "data_value": f"{row} {column}"}
                cells.append(tag("td", f"{share:.0%}", style=f"--shade:{share:.2f}", **click))
            rows.append(tag("tr", tag("th", name), *cells))
        table = tag("table", *rows, class_="wb-table")
        return _panel("Who retrieves from whom", "each row's neighbors, by source", table)

    def _hubs(self) -> str:
        lines = []
        for row in self.most_retrieved.head(_HUBS_SHOWN).itertuples():
            parts = tag("b", f"{row.retrieved:,}×"), note(row.title or f"chunk {row.chunk}"), uncut(row.text)
            lines.append(div("wb-line", join(parts, " "), data_action="hub", data_value=row.chunk))
        return _panel("Most retrieved", f"among the first {self._k} neighbors", *lines)

    def _overview(self) -> str:
        panels = [*map(self._histogram, self.chunks["data_key"].unique()), self._scatter, self._hubs()]
        if self.sources.size > 1:
            panels.append(self._sources())
        explanation = note(
            f"r(C) is the longest run that a chunk shares with its first {self._k} neighbors, over its length. "
            "Click a bar, a cell or a line to read those chunks."
        )
        return div("wb-panels", *panels) + explanation

    def __repr__(self) -> str:
        return f"Statistics(chunks={len(self.chunks):_}, k={self._k})"
