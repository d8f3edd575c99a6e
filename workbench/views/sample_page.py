"""What the browsers of a Retro folder share: the selected chunk, the controls that change it, and marks."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

from workbench import store
from workbench.analysis.leaks import Leak
from workbench.analysis.marks import LABELS, Marks, pair_record
from workbench.analysis.survey import Passages, Place
from workbench.database import Sample, Split
from workbench.errors import InvalidValue, check_choice, check_id, check_int
from workbench.views.markup import button, caption, div, group, stepper, text_box, title, toggle
from workbench.views.page import Page, State

if TYPE_CHECKING:
    import pandas as pd

    from workbench.inspector import RetroInspector


class SamplePage(Page):
    """Holds the selection and draws its controls. Subclasses draw what is selected."""

    data_key = State("train", lambda self, value: check_choice("data_key", value, self._database.splits))
    sample_id = State(0, lambda self, value: check_id(f"{self.data_key} sample", value, self._split.num_samples))
    chunk_id = State(0, lambda self, value: check_id("chunk_id", value, self._per_sample))
    query = State("", lambda self, value: "" if value is None else str(value))
    opened = State(None, lambda self, value: None if value is None else self._check_chunk(value))
    _tour = State()  # A label, and the places that Previous and Next walk through.
    _stop = State(0)  # The current place in that list.
    _passages = State()  # Database chunks, or the two sides of a leak, that are shown instead of a sample.

    def __init__(self, retro: RetroInspector, marks: store.StrPath | None, **selection: Any) -> None:
        self._retro, self._database, self._per_sample = retro, retro.database, retro.database.chunks_per_sample
        self._marks = None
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
        """
        with self._one_change():
            if chunks is None:
                self._tour = self._passages = None
                return
            if {"sample_id", "chunk_id"} <= set(getattr(chunks, "columns", ())):
                chunks = chunks.dropna(subset="sample_id")  # A hit of ``find`` may lie in no sample.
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
        place = self._tour[1][self._stop]
        if isinstance(place, Place) and not (isinstance(place, Leak) and place.sample_id < 0):
            self.select(*place)
        if isinstance(place, Leak | Passages):
            self.query, self.opened, self._passages = "", None, place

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
            self._go(random.SystemRandom().randrange(len(self._tour[1])))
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

    def _on_open(self, value: str) -> None:
        self.opened = None if self.opened == int(value) else int(value)

    def _on_untour(self, _value: None) -> None:
        self.show_chunks(None)

    def _navigation(self) -> str:
        splits = (toggle(key, "split", key, key == self.data_key) for key in self._database.splits)
        steps = stepper("Sample", "sample", self.sample_id, self._split.num_samples, button("Random", "random"))
        return group(*splits, joined=True) + steps

    def _search_box(self) -> str:
        return text_box("Search the database", "search", self.query, "search", placeholder="Search the database")

    def _banner(self) -> str:
        if not self._tour:
            return ""
        (label, places), leave = self._tour, button("Show all", "untour", class_="wb-push wb-live-only")
        return div("wb-banner", caption(label, f"{self._stop + 1:,} of {len(places):,}", leave))

    @property
    def marks(self) -> pd.DataFrame:
        """The marks in this browser's file, as ``retro.marks`` gives them."""
        return self._marks_file().table(self._database)

    def _marks_file(self) -> Marks:
        if self._marks is None:
            raise InvalidValue("This browser has no file for marks; open it with browse(marks='marks.jsonl').")
        return self._marks

    def _pair(self, neighbor: int) -> dict[str, Any]:
        sample = self._split.sample(self.sample_id)
        place = {"sample_id": self.sample_id, "chunk_id": self.chunk_id, "seq_length": self._database.seq_length}
        return pair_record(self._split, sample, self.chunk_id, self._check_chunk(neighbor)) | place

    def mark(self, neighbor: int, label: str | None, comment: str = "") -> None:
        """Save a ``label`` and a ``comment`` for the database chunk ``neighbor``, as a neighbor of the selected chunk.

        The label is ``"useful"``, ``"useless"``, ``"leak"`` or ``None``.
        """
        with self._one_change():
            self._marks_file().set(self._pair(neighbor), label, comment)

    def _on_mark(self, value: str) -> None:
        neighbor, label = value.split(" ")
        before, comment = self._marks_file().get(self._pair(int(neighbor)))
        self.mark(int(neighbor), None if label == before else label, comment)

    def _on_comment(self, value: list[str]) -> None:
        self.mark(int(value[0]), self._marks_file().get(self._pair(int(value[0])))[0], value[1])

    def _marking(self, sample: Sample | None, neighbor: int) -> str:
        if self._marks is None or sample is None:
            return ""
        label, comment = self._marks.get(pair_record(self._split, sample, self.chunk_id, neighbor))
        buttons = (toggle(name, "mark", f"{neighbor} {name}", name == label) for name in LABELS)
        box = text_box("Comment", "comment", comment, data_key=neighbor, placeholder="Comment")
        saved = div("wb-marking wb-static-only", title(label or ""), comment) if label or comment else ""
        return div("wb-marking wb-live-only", *buttons, box) + saved
