"""What the browsers of a Retro folder share: the selected chunk, the controls that change it, and marks."""

from __future__ import annotations

import random
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench import store
from workbench.analysis.leaks import Leak
from workbench.analysis.marks import LABELS, Marks, pair_record
from workbench.analysis.survey import Passages, Place
from workbench.database import Sample, Split
from workbench.errors import InvalidValue, check_choice, check_id, check_int
from workbench.views.markup import button, caption, div, group, join, span, stepper, tag, text_box, title, toggle
from workbench.views.page import Page, State

if TYPE_CHECKING:
    import pandas as pd

    from workbench.inspector import RetroInspector


class _Tour(NamedTuple):
    """The places that Previous and Next walk through."""

    label: str
    places: list[Place | Passages]
    neighbors: list[int] | None  # For each place, the database chunk that it was chosen for.


def flags(marks: list[dict[str, Any]]) -> str:
    """A badge for each label among these marks."""
    counts = Counter(mark["label"] or "comment" for mark in marks)
    return join((span("wb-flag", f"⚑ {label}" + f" ×{n}" * (n > 1)) for label, n in sorted(counts.items())), " ")


class SamplePage(Page):
    """Holds the selection and draws its controls. Subclasses draw what is selected."""

    _subject = ("data_key", "sample_id", "chunk_id", "query")
    data_key = State("train", lambda self, value: check_choice("data_key", value, self._database.splits))
    sample_id = State(0, lambda self, value: check_id(f"{self.data_key} sample", value, self._split.num_samples))
    chunk_id = State(0, lambda self, value: check_id("chunk_id", value, self._per_sample))
    query = State("", lambda self, value: "" if value is None else str(value))
    opened = State(None, lambda self, value: None if value is None else self._check_chunk(value))
    _tour = State()
    _stop = State(0)  # The place of the tour that was last gone to.
    _passages = State()  # Database chunks, or the two sides of a leak, that are shown instead of a sample.

    def __init__(self, retro: RetroInspector, marks: store.StrPath | None, **selection: Any) -> None:
        self._retro, self._database, self._per_sample = retro, retro.database, retro.database.chunks_per_sample
        self._marks = None
        self._marks_drawn: object = None
        if marks is not None:
            store.check_not_in_megatron_directory(file := store.as_path("marks", marks))
            self._marks = Marks(file)
        super().__init__(**selection)

    def _check_chunk(self, chunk: object) -> int:
        return check_id("database chunk", chunk, len(self._database))

    def _follow(self, name: str) -> None:
        if name == "data_key":
            self.sample_id = min(self.sample_id, self._split.num_samples - 1)
        elif name in ("sample_id", "chunk_id"):
            self._passages = None

    @property
    def _split(self) -> Split:
        return self._database.split(self.data_key)

    def select(self, sample_id: int, chunk_id: int = 0, data_key: str | None = None) -> None:
        """Go to chunk ``chunk_id`` of sample ``sample_id`` in the split ``data_key``, by default the current one."""
        with self._one_change():
            self.data_key = self.data_key if data_key is None else data_key
            self.sample_id, self.chunk_id = sample_id, chunk_id
            self.query, self.opened, self._passages = "", None, None

    def show_chunks(self, chunks: Any, label: str = "Chosen chunks") -> None:
        """Make Previous and Next walk through ``chunks``, under the heading ``label``. ``None`` goes back to all.

        Give the examples of an audit, or a table with ``sample_id``, ``chunk_id`` and, optionally, ``data_key``.
        The database chunk in a column ``neighbor_chunk`` is shown too, whatever its rank.
        """
        with self._one_change():
            if chunks is None:
                self._tour = self._passages = None
                return
            neighbors = None
            if {"sample_id", "chunk_id"} <= set(getattr(chunks, "columns", ())):
                chunks = chunks.dropna(subset="sample_id")  # A hit of ``find`` may lie in no sample.
                if "neighbor_chunk" in chunks:
                    neighbors = list(map(self._check_chunk, chunks["neighbor_chunk"].tolist()))
                keys = chunks["data_key"].tolist() if "data_key" in chunks else [self.data_key] * len(chunks)
                chunks = list(map(Place, chunks["sample_id"].tolist(), chunks["chunk_id"].tolist(), keys))
            places = [chunks] if isinstance(chunks, Place | Passages) else chunks
            if not isinstance(places, list) or not places or not all(isinstance(p, Place | Passages) for p in places):
                raise InvalidValue(
                    "There are no chunks to show; give an audit row's examples, or a table with sample_id and chunk_id."
                )
            self._tour = _Tour(label, places, neighbors)
            self._go(0)

    def _go(self, stop: int) -> None:
        self._stop = stop % len(self._tour.places)
        place = self._tour.places[self._stop]
        if isinstance(place, Place) and not (isinstance(place, Leak) and place.sample_id < 0):
            self.select(*place)
        if isinstance(place, Leak | Passages):
            self.query, self.opened, self._passages = "", None, place

    @property
    def _at_stop(self) -> bool:
        """Whether the page shows the tour's place. The reader may have gone elsewhere since."""
        place = self._tour.places[self._stop] if self._tour else None
        if isinstance(place, Place) and not isinstance(place, Leak):
            return self._passages is None and place == (self.sample_id, self.chunk_id, self.data_key)
        return place is not None and self._passages is place

    @property
    def _wanted(self) -> int:
        """The database chunk that the tour came here for, or -1."""
        return int(self._tour.neighbors[self._stop]) if self._at_stop and self._tour.neighbors else -1

    def _on_step(self, value: str) -> None:
        if self._tour:
            self._go(self._stop + int(value))
        else:
            self.select((self.sample_id + int(value)) % self._split.num_samples, self.chunk_id)

    def _on_key(self, key: str) -> None:
        step = -1 if key in ("left", "up") else 1
        if key in ("up", "down"):
            self._on_step(str(step))
        else:
            samples, chunk = divmod(self.chunk_id + step, self._per_sample)
            self.select((self.sample_id + samples) % self._split.num_samples, chunk)

    def _on_random(self, _value: None) -> None:
        if self._tour:
            self._go(random.SystemRandom().randrange(len(self._tour.places)))
        else:
            self.select(random.SystemRandom().randrange(self._split.num_samples))

    def _on_sample(self, value: str) -> None:
        self.select(check_int("sample", value.replace(",", ""), 0))

    def _on_chunk(self, value: str) -> None:
        self.select(self.sample_id, int(value))

    def _on_split(self, value: str) -> None:
        self._tour = None
        self.select(0, 0, value)

    def _on_search(self, value: str | None) -> None:
        self.query, self.opened = value or "", None

    def _on_open(self, value: str | None) -> None:
        self.opened = None if value is None else int(value)

    def _on_stop(self, value: str) -> None:
        if self._tour:
            self._go(int(value))

    def _on_untour(self, _value: None) -> None:
        self.show_chunks(None)

    def _navigation(self) -> str:
        splits = (toggle(key, "split", key, key == self.data_key) for key in self._database.splits)
        steps = stepper("Sample", "sample", self.sample_id, self._split.num_samples, button("Random", "random"))
        marks = button("Marks", "marks", title="Walk through the marked neighbors") if self._marks else ""
        return group(*splits, joined=True) + steps + marks

    def _search_box(self) -> str:
        return text_box("Search the database", "search", self.query, "search", placeholder="Search the database")

    def _banner(self) -> str:
        if not self._tour:
            return ""
        remark, back = f"{self._stop + 1:,} of {len(self._tour.places):,}", ""
        if not self._at_stop:
            remark, back = "You have left this list.", button("Back to the list", "stop", self._stop)
        controls = span("wb-push wb-live-only", back, button("Show all", "untour"))
        return div("wb-banner", caption(self._tour.label, remark, controls))

    @property
    def marks(self) -> pd.DataFrame:
        """The marks in this browser's file, as ``retro.marks`` gives them."""
        return self._marks_file().table(self._database)

    def _marks_file(self) -> Marks:
        if self._marks is None:
            raise InvalidValue("This browser has no file for marks; open it with browse(marks='marks.jsonl').")
        return self._marks

    def _is_stale(self) -> bool:
        return self._marks is not None and self._marks.version() != self._marks_drawn

    def _draw(self) -> None:
        self._marks_drawn = self._marks and self._marks.version()
        super()._draw()

    def _save_mark(self, data_key: str, sample_id: int, chunk_id: int, neighbor: int, **mark: str | None) -> None:
        split = self._database.split(data_key)
        pair = pair_record(split, split.sample(sample_id), chunk_id, self._check_chunk(neighbor))
        place = {"sample_id": sample_id, "chunk_id": chunk_id, "seq_length": self._database.seq_length}
        self._marks_file().set(pair | place, **mark)

    def mark(self, neighbor: int, label: str | None, comment: str = "") -> None:
        """Save a ``label`` and a ``comment`` for the database chunk ``neighbor``, as a neighbor of the selected chunk.

        The label is ``"useful"``, ``"useless"``, ``"leak"`` or ``None``.
        """
        with self._one_change():
            self._save_mark(self.data_key, self.sample_id, self.chunk_id, neighbor, label=label, comment=str(comment))

    def _on_mark(self, value: list[str]) -> None:
        data_key, *ids = value[0].split(" ")
        self._save_mark(data_key, *map(int, ids), label=value[1] or None)

    def _on_comment(self, value: list[str]) -> None:
        data_key, *ids = value[0].split(" ")
        self._save_mark(data_key, *map(int, ids), comment=value[1])

    def _on_marks(self, _value: None) -> None:
        if (marks := self.marks).empty:
            raise InvalidValue("There are no marks yet; give a neighbor a label or a comment first.")
        self.show_chunks(marks, "Marks")

    def _chunk_marks(self, split: Split, sample: Sample, chunk_id: int) -> list[dict[str, Any]]:
        return self._marks.of_chunk(split, sample, chunk_id) if self._marks else []

    def _neighbor_flags(self, neighbor: int) -> str:
        return flags(self._marks.of_neighbor(self._database, neighbor)) if self._marks else ""

    def _marking(self, sample: Sample | None, neighbor: int) -> str:
        """The controls of a pair. Their key names all of it, and a button's value is the label that a click leaves."""
        if self._marks is None or sample is None:
            return ""
        label, comment = self._marks.get(pair_record(self._split, sample, self.chunk_id, neighbor))
        buttons = (toggle(name, "mark", "" if name == label else name, name == label) for name in LABELS)
        box = text_box("Comment", "comment", comment, placeholder="Comment")
        key, held = f"{self.data_key} {self.sample_id} {self.chunk_id} {neighbor}", "held" if label or comment else ""
        saved = div("wb-marking wb-static-only", title(label or ""), comment) if held else ""
        return div("wb-marking wb-live-only", *buttons, box, tag("output"), data_key=key, data_saves=held) + saved
