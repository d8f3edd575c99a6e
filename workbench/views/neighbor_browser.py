"""The neighbour browser: a sample as a strip of chunks, and the chosen chunk beside its neighbours."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import numpy as np
import traitlets

from workbench.errors import InvalidValue, check_choice, check_id, check_int
from workbench.retro.backend import Sample
from workbench.retro.retrieved import plain_text, retrieve
from workbench.views.markup import button, choice, group, heading, note, number_box, tag, text
from workbench.views.page import Page, state
from workbench.views.passages import Comparison, legend, source_heading

if TYPE_CHECKING:
    import pandas as pd

    from workbench.retro import RetroInspector

_ORDERS = {"score": "score", "overlap": "overlap", "next_overlap": "next overlap"}
_SHADING_NEIGHBORS = 10


class NeighborBrowser(Page):
    """Read or set ``data_key``, ``sample_id``, ``chunk_id``, ``num_neighbors``, ``sort_by``, ``query`` (free text to
    search for), ``opened`` (a neighbour to read within its document) and ``min_run`` (the shortest run to mark).

    Left and right arrows change the chunk; up and down change the sample.
    """

    data_key = state(traitlets.Any("train"))
    sample_id = state(traitlets.Any(0))
    chunk_id = state(traitlets.Any(0))
    num_neighbors = state(traitlets.Any(4))
    sort_by = state(traitlets.Any("score"))
    query = state(traitlets.Unicode())
    opened = state(traitlets.Any(None, allow_none=True))
    min_run = state(traitlets.Any(4))
    _tour = state(traitlets.Any(None, allow_none=True))  # A label, and the places that Previous and Next walk through.
    _stop = state(traitlets.Int())

    def __init__(self, retro: RetroInspector, sample_id: int, chunk_id: int, data_key: str, num_neighbors: int) -> None:
        self._retro, self._backend = retro, retro._backend
        self._per_sample = retro.seq_length // retro.chunk_length
        self._searched: tuple[Any, ...] = (None,)
        super().__init__(data_key=data_key, sample_id=sample_id, chunk_id=chunk_id, num_neighbors=num_neighbors)

    @traitlets.validate("data_key", "sample_id", "chunk_id", "num_neighbors", "sort_by", "opened", "min_run")
    def _check(self, proposal: Any) -> Any:
        name, value = proposal.trait.name, proposal.value
        if name in ("data_key", "sort_by"):
            return check_choice(name, value, self._backend.splits if name == "data_key" else _ORDERS)
        if name in ("num_neighbors", "min_run"):
            return check_int(name, value)
        if name == "opened":
            return None if value is None else check_id("database chunk", value, self._backend.num_chunks)
        if name == "sample_id":
            return check_id(f"{self.data_key} sample", value, self._samples)
        return check_id(name, value, self._per_sample)

    @traitlets.observe("data_key")
    def _stay_in_range(self, _change: Any) -> None:
        with self._holding():
            self.sample_id = min(self.sample_id, self._samples - 1)

    @property
    def _samples(self) -> int:
        return self._retro.get_pt_num_samples(self.data_key)

    @property
    def neighbors(self) -> pd.DataFrame:
        """The neighbours or search results on screen, in their order."""
        if self.query.strip():
            table = self._retro.search(self.query, self._search_depth)
        else:
            table = self._retro.neighbors(self.sample_id, self.chunk_id, self.data_key)
        return table.set_index("chunk").loc[self._on_screen].reset_index()

    def select(self, sample_id: int, chunk_id: int = 0, data_key: str | None = None) -> None:
        """Go to a chunk of a sample."""
        with self._one_change():
            self.data_key = self.data_key if data_key is None else data_key
            self.sample_id, self.chunk_id, self.query, self.opened = sample_id, chunk_id, "", None

    def show_chunks(self, chunks: pd.DataFrame | None, label: str = "Chosen chunks") -> None:
        """Make Previous and Next walk through these rows of ``sample_id``, ``chunk_id`` and, optionally, ``data_key``.

        ``retro.overlaps()`` gives such a table. ``None`` goes back to all samples.
        """
        with self._one_change():
            if chunks is None:
                self._tour = None
                return
            if not {"sample_id", "chunk_id"} <= set(getattr(chunks, "columns", ())) or len(chunks) == 0:
                raise InvalidValue("chunks must be a table with sample_id, chunk_id and at least one row.")
            keys = chunks["data_key"] if "data_key" in chunks else [self.data_key] * len(chunks)
            self._tour = label, list(zip(chunks["sample_id"].tolist(), chunks["chunk_id"].tolist(), keys, strict=True))
            self._go(0)

    def _go(self, stop: int) -> None:
        self._stop = stop % len(self._tour[1])
        self.select(*self._tour[1][self._stop])

    def _on_step(self, value: str) -> None:
        if self._tour:
            self._go(self._stop + int(value))
        else:
            self.select((self.sample_id + int(value)) % self._samples, self.chunk_id)

    def _on_key(self, key: str) -> None:
        step = -1 if key in ("left", "up") else 1
        if key in ("up", "down"):
            self._on_step(str(step))
        else:
            place = (self.sample_id * self._per_sample + self.chunk_id + step) % (self._samples * self._per_sample)
            self.select(*divmod(place, self._per_sample))

    def _on_random(self, _value: None) -> None:
        if self._tour:
            self._go(random.SystemRandom().randrange(len(self._tour[1])))
        else:
            self.select(random.SystemRandom().randrange(self._samples))

    def _on_sample(self, value: str) -> None:
        self.select(check_int("sample", value.replace(",", ""), 0))

    def _on_chunk(self, value: str) -> None:
        self.select(self.sample_id, int(value))

    def _on_split(self, value: str) -> None:
        self._tour = None
        self.select(0, 0, value)

    def _on_count(self, value: str) -> None:
        self.num_neighbors = value

    def _on_sort(self, value: str) -> None:
        self.sort_by = value

    def _on_search(self, value: str | None) -> None:
        self.query, self.opened = value or "", None

    def _on_open(self, value: str) -> None:
        self.opened = None if self.opened == int(value) else int(value)

    def _on_ranked(self, _value: None) -> None:
        table = self._retro.overlaps(self.data_key)
        ranked = table.sort_values(["overlap", "next_overlap"], ascending=False, kind="stable")
        whole = len(set(table["sample_id"])) == self._samples
        self.show_chunks(ranked, "Chunks by overlap" if whole else "A random sample of chunks, by overlap")

    def _on_untour(self, _value: None) -> None:
        self._tour = None

    def _toolbar(self) -> str:
        splits = (
            button(key, "split", key, aria_pressed=str(key == self.data_key).lower()) for key in self._backend.splits
        )
        return "".join(
            [
                group(*splits, joined=True),
                group(
                    button("‹", "step", -1, title="Previous (up arrow)", aria_label="Previous"),
                    number_box("Sample", "sample", self.sample_id, f"of {self._samples:,}"),
                    button("›", "step", 1, title="Next (down arrow)", aria_label="Next"),
                    button("Random", "random"),
                    button("By overlap", "ranked", title="Walk through chunks from the largest overlap down"),
                ),
                group(
                    number_box("Neighbours", "count", self.num_neighbors), choice("by", "sort", _ORDERS, self.sort_by)
                ),
                tag(
                    "input",
                    type="search",
                    data_action="search",
                    value=self.query,
                    placeholder="Search the database",
                    aria_label="Search the database",
                ),
            ]
        )

    def _body(self) -> str:
        if self.query.strip():
            return self._search_results()
        sample, at = self._retro._sample(self.data_key, self.sample_id), self.chunk_id
        pair = slice(at, at + 2)
        comparison = Comparison(
            self._backend, sample.tokens[pair], sample.mask[pair], sample.neighbors[at], sample.scores[at], self.min_run
        )
        comparison.choose(self.num_neighbors, self.sort_by)
        sides = (self._side(sample, comparison, side) for side in (0, 1))
        asked = tag("div", tag("div", *sides, class_="wb-pair"), class_="wb-card wb-asked")
        slots = min(self.num_neighbors, self._backend.num_neighbors)
        return (
            self._banner() + self._strip(sample) + asked + legend(self.min_run, True) + self._cards(comparison, slots)
        )

    def _banner(self) -> str:
        if not self._tour:
            return ""
        label, places = self._tour
        position = tag("b", text(label)), note(f"{self._stop + 1:,} of {len(places):,}")
        return tag(
            "div", heading(*position, button("Show all", "untour", class_="wb-push wb-live-only")), class_="wb-banner"
        )

    def _strip(self, sample: Sample) -> str:
        tokens, mask = sample.tokens[:-1], sample.mask[:-1]
        overlaps = retrieve(self._backend, sample.neighbors[:, :_SHADING_NEIGHBORS]).overlap(tokens, mask).max(-1)
        cells = []
        for index, overlap in enumerate(overlaps):
            empty, first = not mask[index].any(), index > 0 and sample.documents[index] != sample.documents[index - 1]
            cells.append(
                tag(
                    "div",
                    tag("div", note(index), " ", tag("b", "" if empty else str(overlap))),
                    tag(
                        "div",
                        "padding" if empty else text(plain_text(self._backend, tokens[index, :24], mask[index, :24])),
                    ),
                    class_="wb-cell" + (" wb-empty" if empty else " wb-first" if first else ""),
                    style=f"--shade:{overlap / max(1, mask[index].sum()):.2f}",
                    data_action="chunk",
                    data_value=index,
                    aria_current="true" if index == self.chunk_id else None,
                )
            )
        count = min(_SHADING_NEIGHBORS, self._backend.num_neighbors)
        caption = heading(
            tag("b", f"{text(self.data_key.capitalize())} sample {self.sample_id}"),
            note(f"Chunks are shaded by the longest run of tokens shared with their first {count} neighbours."),
        )
        return caption + tag("div", *cells, class_="wb-strip wb-long" if len(cells) > 16 else "wb-strip")

    def _side(self, sample: Sample, comparison: Comparison, side: int) -> str:
        at = self.chunk_id + side
        label = f"chunk {at}" if side == 0 else "next chunk: Retro predicts it from the neighbours below"
        if side and at == self._per_sample:
            label = "next chunk: beyond this sample"
        if not sample.mask[at].any():
            return tag("div", tag("div", label, class_="wb-label"), note("Only padding."))
        source = heading(source_heading(self._backend, self.data_key, sample.dataset, int(sample.documents[at])))
        return tag("div", tag("div", label, class_="wb-label"), source, comparison.query(side))

    @property
    def _search_depth(self) -> int:
        return min(max(self.num_neighbors, 20), self._backend.num_chunks)

    def _search_results(self) -> str:
        if self._searched[0] != (key := (self.query, self._search_depth)):
            self._searched = key, *self._backend.search([self.query], self._search_depth)
        _, scores, ids = self._searched
        tokens = np.array([self._backend.tokenizer.encode(self.query)], np.int64)
        comparison = Comparison(self._backend, tokens, tokens >= 0, ids[0], scores[0], self.min_run)
        comparison.choose(self.num_neighbors, self.sort_by)
        head = heading(tag("b", "Search"), button("Back to the sample", "search", class_="wb-push wb-live-only"))
        asked = tag("div", head, tag("div", comparison.query(0), class_="wb-padded"), class_="wb-card wb-asked")
        nothing = "" if len(comparison.shown) else tag("div", note("No chunk matches."), class_="wb-card wb-missing")
        return asked + legend(self.min_run, False) + self._cards(comparison, 0) + nothing

    def _cards(self, comparison: Comparison, slots: int) -> str:
        self._on_screen = comparison.found.ids[comparison.shown].tolist()
        cards = [comparison.card(place, opened=chunk == self.opened) for place, chunk in enumerate(self._on_screen)]
        if (missing := slots - len(cards)) > 0:
            message = f"{missing} of {slots} neighbours missing: no more were found outside this sample's documents."
            cards.append(tag("div", note(message), class_="wb-card wb-missing"))
        return "".join(cards)

    def __repr__(self) -> str:
        return f"NeighborBrowser(data_key={self.data_key!r}, sample_id={self.sample_id}, chunk_id={self.chunk_id})"
