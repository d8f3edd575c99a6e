"""The neighbour browser: a sample as a strip of chunks, and the chosen chunk beside its neighbours."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

import numpy as np
import traitlets

from workbench import store
from workbench.errors import Damaged, InvalidValue, NotFound, check_choice, check_id, check_int
from workbench.retro.backend import Backend, Sample
from workbench.retro.marks import LABELS, Marks, pair_record
from workbench.retro.retrieved import plain_text, retrieve
from workbench.retro.survey import Passages, Place, check_same_chunks
from workbench.views.markup import button, choice, group, heading, note, number_box, tag, text, title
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
    query = state(traitlets.Any(""))
    opened = state(traitlets.Any(None, allow_none=True))
    min_run = state(traitlets.Any(4))
    _tour = state(traitlets.Any(None, allow_none=True))  # A label, and the places that Previous and Next walk through.
    _stop = state(traitlets.Int())
    _passages = state(traitlets.Any(None, allow_none=True))  # Database chunks that are shown instead of a sample.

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
        self._retro, self._backend, self._beside = retro, retro._backend, beside
        self._per_sample = retro.seq_length // retro.chunk_length
        self._searched: tuple[Any, ...] = (None,)
        self._on_screen: list[int] = []
        self._marks = None
        if marks is not None:
            store.check_not_in_megatron_directory(file := store.as_path("marks", marks))
            self._marks = Marks(file)
        if beside is not None:
            self._names = retro._names_beside(beside)
            check_same_chunks(self._backend, beside._backend)
        super().__init__(data_key=data_key, sample_id=sample_id, chunk_id=chunk_id, num_neighbors=num_neighbors)
        if examples is not None:
            self.show_chunks(examples, "Examples")

    @traitlets.validate("query")
    def _as_text(self, proposal: Any) -> str:
        return "" if proposal.value is None else str(proposal.value)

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

    @traitlets.observe("sample_id", "chunk_id")
    def _leave_passages(self, _change: Any) -> None:
        with self._holding():
            self._passages = None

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
            self.sample_id, self.chunk_id = sample_id, chunk_id
            self.query, self.opened, self._passages = "", None, None

    def show_chunks(self, chunks: Any, label: str = "Chosen chunks") -> None:
        """Make Previous and Next walk through the examples of an audit, or rows of ``sample_id``, ``chunk_id`` and,
        optionally, ``data_key``, as ``retro.overlaps()`` gives them. ``None`` goes back to all samples.
        """
        with self._one_change():
            if chunks is None:
                self._tour = self._passages = None
                return
            if {"sample_id", "chunk_id"} <= set(getattr(chunks, "columns", ())):
                keys = chunks["data_key"].tolist() if "data_key" in chunks else [self.data_key] * len(chunks)
                chunks = list(map(Place, chunks["sample_id"].tolist(), chunks["chunk_id"].tolist(), keys))
            places = [chunks] if isinstance(chunks, Place | Passages) else chunks
            if not isinstance(places, list) or not places or not all(isinstance(p, Place | Passages) for p in places):
                raise InvalidValue(
                    "There are no chunks to show; give an audit row's examples, or a table with sample_id and chunk_id."
                )
            self._tour = label, places
            self._go(0)

    def _go(self, stop: int) -> None:
        self._stop = stop % len(self._tour[1])
        if isinstance(place := self._tour[1][self._stop], Passages):
            self.query, self.opened, self._passages = "", None, place
        else:
            self.select(*place)

    @property
    def marks(self) -> pd.DataFrame:
        """All marks in this browser's file."""
        return self._marks_file.table()

    @property
    def _marks_file(self) -> Marks:
        if self._marks is None:
            raise InvalidValue("This browser has no file for marks; open it with browse(marks='marks.jsonl').")
        return self._marks

    def _pair(self, neighbor: int) -> dict[str, Any]:
        sample = self._retro._sample(self.data_key, self.sample_id)
        neighbor = check_id("database chunk", neighbor, self._backend.num_chunks)
        return pair_record(self._backend, self.data_key, sample, self.chunk_id, neighbor)

    def mark(self, neighbor: int, label: str | None, comment: str = "") -> None:
        """Mark a database chunk as a ``"useful"``, ``"useless"`` or ``"leak"`` neighbour of the selected chunk."""
        with self._one_change():
            self._marks_file.set(self._pair(neighbor), label, comment)

    def _on_mark(self, value: str) -> None:
        neighbor, label = value.split(" ")
        before, comment = self._marks_file.get(self._pair(int(neighbor)))
        self.mark(int(neighbor), None if label == before else label, comment)

    def _on_comment(self, value: list[str]) -> None:
        self.mark(int(value[0]), self._marks_file.get(self._pair(int(value[0])))[0], value[1])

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
        self.show_chunks(None)

    def _navigation(self) -> str:
        splits = (
            button(key, "split", key, aria_pressed=str(key == self.data_key).lower()) for key in self._backend.splits
        )
        return group(*splits, joined=True) + group(
            button("‹", "step", -1, title="Previous (up arrow)", aria_label="Previous"),
            number_box("Sample", "sample", self.sample_id, f"of {self._samples:,}"),
            button("›", "step", 1, title="Next (down arrow)", aria_label="Next"),
            button("Random", "random"),
        )

    def _search_box(self) -> str:
        label = "Search the database"
        return tag("input", type="search", data_action="search", value=self.query, placeholder=label, aria_label=label)

    def _toolbar(self) -> str:
        ranked = button("By overlap", "ranked", title="Walk through chunks from the largest overlap down")
        shown = group(
            number_box("Neighbours", "count", self.num_neighbors), choice("by", "sort", _ORDERS, self.sort_by)
        )
        return self._navigation() + ranked + shown + self._search_box()

    def _body(self) -> str:
        if self.query.strip():
            return self._search_results()
        if self._passages is not None:
            return self._banner() + self._database_chunks(self._passages.chunk, self._passages.other)
        try:
            sample = self._retro._sample(self.data_key, self.sample_id)
        except (Damaged, NotFound) as error:  # The samples around it can still be read.
            self._on_screen = []
            return self._banner() + tag("div", text(error), class_="wb-error")
        comparison = self._compare(self._backend, sample)
        cards = self._cards(comparison, min(self.num_neighbors, self._backend.num_neighbors), sample)
        if self._beside is not None:
            shown, slots = self._on_screen, min(self.num_neighbors, self._beside.num_neighbors)
            try:
                other = self._beside._sample(self.data_key, self.sample_id)
                comparison.include(theirs := self._compare(self._beside._backend, other))
                their_cards = self._cards(theirs, slots, other)
            except (Damaged, NotFound) as error:
                their_cards = tag("div", text(error), class_="wb-error")
            columns = zip(self._names, (cards, their_cards), strict=True)
            cards = tag("div", *(tag("div", heading(title(name)), body) for name, body in columns), class_="wb-columns")
            self._on_screen = shown
        sides = (self._side(sample, comparison, side) for side in (0, 1))
        asked = tag("div", tag("div", *sides, class_="wb-pair"), class_="wb-card wb-asked")
        return self._banner() + self._strip(sample) + asked + legend(self.min_run, True) + cards

    def _compare(self, backend: Backend, sample: Sample) -> Comparison:
        at, pair = self.chunk_id, slice(self.chunk_id, self.chunk_id + 2)
        found = sample.neighbors[at], sample.scores[at]
        comparison = Comparison(backend, sample.tokens[pair], sample.mask[pair], *found, self.min_run)
        comparison.choose(self.num_neighbors, self.sort_by)
        return comparison

    def _database_chunks(self, chunk: int, other: int) -> str:
        own = self._backend.chunks(np.array([check_id("database chunk", chunk, self._backend.num_chunks)]))
        ids = np.array([chunk if other < 0 else other])
        comparison = Comparison(self._backend, own.tokens, own.mask, ids, np.array([np.nan]), self.min_run)
        comparison.choose(1, "score")
        self._on_screen = []
        if other < 0:
            return comparison.card(0, opened=True)
        head = heading(
            source_heading(self._backend, "train", int(own.dataset[0]), int(own.document[0])), note(f"· chunk {chunk}")
        )
        asked = tag("div", head, tag("div", comparison.query(0), class_="wb-padded"), class_="wb-card wb-asked")
        return asked + comparison.card(0, opened=self.opened == other)

    def _marking(self, sample: Sample | None, neighbor: int) -> str:
        if self._marks is None or sample is None:
            return ""
        label, comment = self._marks.get(pair_record(self._backend, self.data_key, sample, self.chunk_id, neighbor))
        buttons = (
            button(name, "mark", f"{neighbor} {name}", aria_pressed=str(name == label).lower()) for name in LABELS
        )
        box = tag(
            "input",
            type="text",
            data_action="comment",
            data_key=neighbor,
            value=comment,
            placeholder="Comment",
            aria_label="Comment",
        )
        saved = (
            tag("div", title(label or ""), text(comment), class_="wb-marking wb-static-only")
            if label or comment
            else ""
        )
        return tag("div", *buttons, box, class_="wb-marking wb-live-only") + saved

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

    def _cards(self, comparison: Comparison, slots: int, sample: Sample | None = None) -> str:
        self._on_screen = comparison.found.ids[comparison.shown].tolist()
        cards = [
            comparison.card(place, opened=chunk == self.opened, footer=self._marking(sample, chunk))
            for place, chunk in enumerate(self._on_screen)
        ]
        if (missing := slots - len(cards)) > 0:
            message = f"{missing} of {slots} neighbours missing: no more were found outside this sample's documents."
            cards.append(tag("div", note(message), class_="wb-card wb-missing"))
        return "".join(cards)

    def __repr__(self) -> str:
        return f"NeighborBrowser(data_key={self.data_key!r}, sample_id={self.sample_id}, chunk_id={self.chunk_id})"
