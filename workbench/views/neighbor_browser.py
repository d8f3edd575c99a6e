"""The neighbor browser: a sample as a strip of chunks, and the chosen chunk beside its neighbors."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import store
from workbench.analysis.leaks import Leak
from workbench.analysis.survey import Passages, check_same_chunks, distinct_names
from workbench.database import ChunkDatabase, Sample, database_of
from workbench.database.retrieved import plain_text, retrieve
from workbench.errors import Damaged, NotFound, WorkbenchError, check_choice, check_int
from workbench.views.excerpts import side_by_side
from workbench.views.hit_page import HitPage
from workbench.views.markup import (
    button,
    caption,
    choice,
    div,
    group,
    heading,
    join,
    note,
    number_box,
    span,
    tag,
    title,
    uncut,
)
from workbench.views.page import State, sets
from workbench.views.passages import Comparison, chunk_source, column, legend, passage, source_heading

if TYPE_CHECKING:
    import pandas as pd

    from workbench.inspector import RetroInspector

_ORDERS = {"score": "score", "overlap": "overlap", "next_overlap": "next overlap"}
_SHADING_NEIGHBORS = 10


class NeighborBrowser(HitPage):
    """Read or set ``data_key``, ``sample_id``, ``chunk_id``, ``num_neighbors``, ``sort_by``, ``query`` (free text to
    search for), ``opened`` (a neighbor to read within its document) and ``min_run`` (the shortest run to mark).

    A search lists its exact ``hits`` first, and ``open_hit`` goes to one. The nearest chunks follow.

    Left and right arrows change the chunk; up and down change the sample.
    """

    num_neighbors = State(4, lambda self, value: check_int("num_neighbors", value))
    sort_by = State("score", lambda self, value: check_choice("sort_by", value, _ORDERS))
    min_run = State(4, lambda self, value: check_int("min_run", value))
    _on_count = sets("num_neighbors")
    _on_sort = sets("sort_by")

    def __init__(
        self,
        retro: RetroInspector,
        sample_id: int,
        chunk_id: int,
        data_key: str,
        num_neighbors: int,
        *,
        examples: Any = None,
        beside: RetroInspector | None = None,
        marks: store.StrPath | None = None,
    ) -> None:
        self._beside = beside
        self._search = lru_cache(1)(lambda query, k: retro.searcher([query], k))
        if beside is not None:
            self._names = distinct_names(retro.database, database_of("beside", beside))
            check_same_chunks(retro.database, beside.database)
        place = {"data_key": data_key, "sample_id": sample_id, "chunk_id": chunk_id}
        super().__init__(retro, marks, **place, num_neighbors=num_neighbors)
        if examples is not None:
            self.show_chunks(examples, "Examples")

    @property
    def _searching(self) -> bool:
        """Whether search results fill the page."""
        return bool(self.query.strip())

    @property
    def neighbors(self) -> pd.DataFrame:
        """The neighbors or search results on screen, in their order."""
        if self._searching:
            table, order = self._retro.search(self.query, self._search_depth), "overlap"  # A query has no next chunk.
        else:
            table, order = self._retro.neighbors(self.sample_id, self.chunk_id, self.data_key), self.sort_by
        if self.sort_by != "score":
            table = table.sort_values(order, ascending=False, kind="stable", ignore_index=True)
        if self._searching:
            return table.head(self.num_neighbors)
        shown = (np.arange(len(table)) < self.num_neighbors) | (table["chunk"] == self._wanted)
        return table.head(0) if isinstance(self._passages, Passages) else table[shown].reset_index(drop=True)

    def _on_ranked(self, _value: None) -> None:
        table = self._retro.overlaps(self.data_key)
        ranked = table.sort_values(["overlap", "next_overlap"], ascending=False, kind="stable")
        whole = len(set(table["sample_id"])) == self._split.num_samples
        self.show_chunks(ranked, "Chunks by overlap" if whole else "A random sample of chunks, by overlap")

    def _toolbar(self) -> str:
        ranked = button("By overlap", "ranked", title="Walk through chunks from the largest overlap down")
        shown = group(number_box("Neighbors", "count", self.num_neighbors), choice("by", "sort", _ORDERS, self.sort_by))
        return self._navigation() + ranked + shown + self._search_box()

    def _body(self) -> str:
        if self._searching:
            return self._search_results()
        top = join([self._banner(), self._open_hit()])
        if isinstance(self._passages, Leak):
            top = join([top, side_by_side(self._database, self._passages)])
            if self._passages.sample_id < 0:
                return top
        elif self._passages is not None:
            return self._banner() + self._database_chunks(self._passages.chunk, self._passages.other)
        if self._hit is not None and self._hit[1].sample_id is None:
            return top
        try:
            return top + self._sample_view()
        except (Damaged, NotFound) as error:  # The samples around it can still be read.
            return top + div("wb-error", error)

    def _sample_view(self) -> str:
        sample, others = self._split.sample(self.sample_id), []
        comparison, cards = self._compare(self._database, sample)
        if self._beside is not None:
            try:
                other = self._beside.database.split(self.data_key).sample(self.sample_id)
                theirs, their_cards = self._compare(self._beside.database, other)
                others.append(theirs)
            except (Damaged, NotFound) as error:
                their_cards = div("wb-error", error)
            columns = zip(self._names, (cards, their_cards), strict=True)
            cards = div("wb-columns", *(tag("div", heading(title(name)), body) for name, body in columns))
        sides = (self._side(sample, side, comparison.query(side, *others)) for side in (0, 1))
        asked = div("wb-card wb-asked", div("wb-pair", *sides))
        return self._strip(sample) + asked + legend(self.min_run, True) + cards

    def _compare(self, database: ChunkDatabase, sample: Sample) -> tuple[Comparison, str]:
        """The selected chunk beside its neighbors in ``database``, and their cards."""
        at, pair = self.chunk_id, slice(self.chunk_id, self.chunk_id + 2)
        chunk = sample.tokens[pair], sample.mask[pair], sample.neighbors[at], sample.scores[at]
        wanted, before = self._wanted if database is self._database else -1, sample.tokens[:at][sample.mask[:at]]
        comparison = Comparison(database, *chunk, self.min_run, self.num_neighbors, self.sort_by, wanted, before)
        cards, slots = self._cards(comparison, sample), min(self.num_neighbors, database.num_neighbors)
        if (missing := slots - int((sample.neighbors[at] >= 0).sum())) > 0:
            message = f"{missing} of {slots} neighbors missing: no more were found outside this sample's documents."
            cards += div("wb-card wb-missing", note(message))
        return comparison, cards

    def _database_chunks(self, chunk: int, other: int) -> str:
        own = self._database.chunks(np.array([self._check_chunk(chunk)]))
        ids = np.array([chunk if other < 0 else other])
        comparison = Comparison(self._database, own.tokens, own.mask, ids, np.array([np.nan]), self.min_run, 1)
        if other < 0:
            return comparison.card(0, opened=True)
        head = heading(chunk_source(self._database, chunk), note(f"· chunk {chunk}"))
        return div("wb-card wb-asked", head, div("wb-padded", comparison.query(0))) + self._cards(comparison)

    def _strip(self, sample: Sample) -> str:
        tokens, mask = sample.tokens[:-1], sample.mask[:-1]
        overlaps = retrieve(self._database, sample.neighbors[:, :_SHADING_NEIGHBORS]).overlap(tokens, mask).max(-1)
        cells = []
        for index, overlap in enumerate(overlaps):
            empty, first = not mask[index].any(), index > 0 and sample.documents[index] != sample.documents[index - 1]
            start = uncut(plain_text(self._database, tokens[index, :24], mask[index, :24]))
            cell = div(
                "wb-cell" + (" wb-empty" if empty else " wb-first" if first else ""),
                tag("div", note(index), " ", self._chunk_flag(sample, index), tag("b", "" if empty else str(overlap))),
                tag("div", "padding" if empty else start),
                style=f"--shade:{overlap / max(1, mask[index].sum()):.2f}",
                data_action="chunk",
                data_value=index,
                aria_current="true" if index == self.chunk_id else None,
            )
            cells.append(cell)
        count = min(_SHADING_NEIGHBORS, self._database.num_neighbors)
        remark = f"Each chunk shows its longest run shared with {count} neighbors, shaded as a share of its tokens."
        strip = div("wb-strip wb-long" if len(cells) > 16 else "wb-strip", *cells)
        return caption(f"{self.data_key.capitalize()} sample {self.sample_id}", remark) + strip

    def _chunk_flag(self, sample: Sample, chunk_id: int) -> str:
        """How many of a chunk's neighbors are marked."""
        marks = self._chunk_marks(self._split, sample, chunk_id) if sample.mask[chunk_id].any() else []
        labels = ", ".join(mark["label"] or "comment" for mark in marks)
        return span("wb-flag", f"⚑ {len(marks)}", title=f"Marked: {labels}") if marks else ""

    def _side(self, sample: Sample, side: int, marked: str) -> str:
        at = self.chunk_id + side
        label = f"chunk {at}" if side == 0 else "next chunk: Retro predicts it from the neighbors below"
        if at == self._per_sample:
            label = "next chunk: beyond this sample"
        if not sample.mask[at].any():
            return column(label, note("Only padding."))
        return column(label, heading(source_heading(self._split, sample.dataset, int(sample.documents[at]))), marked)

    @property
    def _search_depth(self) -> int:
        return min(max(self.num_neighbors, 20), len(self._database))

    def _search_results(self) -> str:
        head = heading(tag("b", "Search"), button("Back to the sample", "search", class_="wb-push wb-live-only"))
        try:
            scores, ids = self._search(self.query, self._search_depth)
        except WorkbenchError as error:  # The exact hits need no embedder.
            asked, nearest = passage([self.query], [0]), div("wb-error", error)
        else:
            tokens = np.array([self._database.tokenizer.encode(self.query)], np.int64)
            display = self.min_run, self.num_neighbors, self.sort_by
            comparison = Comparison(self._database, tokens, tokens >= 0, ids[0], scores[0], *display)
            cards = self._cards(comparison) or div("wb-card wb-missing", note("No chunk matches."))
            asked, nearest = comparison.query(0), join([legend(self.min_run, False), cards])
        top = div("wb-card wb-asked", head, div("wb-padded", asked))
        return join([top, self._exact_hits(), caption("Nearest chunks", "of the database"), nearest])

    def _cards(self, comparison: Comparison, sample: Sample | None = None) -> str:
        """Beside a ``sample`` the cards can be marked. Without one they show the marks that they have elsewhere."""
        return join(
            comparison.card(
                place,
                opened=chunk == self.opened,
                footer=self._marking(sample, chunk),
                flags=self._neighbor_flags(chunk) if sample is None else "",
            )
            for place, chunk in enumerate(comparison.shown)
        )

    def __repr__(self) -> str:
        place = f"data_key={self.data_key!r}, sample_id={self.sample_id}, chunk_id={self.chunk_id}"
        return f"{type(self).__name__}({place})"
