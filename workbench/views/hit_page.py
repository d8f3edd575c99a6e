"""The exact hits of a search in a browser of samples, and opening one of them."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from workbench.database.exact import Found
from workbench.errors import Damaged, NotFound, WorkbenchError, check_id
from workbench.views import excerpts
from workbench.views.markup import button, caption, div, heading, join, note, pill, span
from workbench.views.page import State
from workbench.views.sample_page import SamplePage, flags

if TYPE_CHECKING:
    import pandas as pd

_FIRST_HITS = 6


class HitPage(SamplePage):
    _listed = State(_FIRST_HITS)  # The most hits that are shown.
    _hit = State()  # The text that was searched for, and the hit that is open.

    def _follow(self, name: str) -> None:
        super()._follow(name)
        if name == "query" and self.query and self._hit is None:
            self._listed = _FIRST_HITS
        if name in ("data_key", "sample_id", "chunk_id", "query", "_passages"):
            self._hit = None

    def _found(self) -> list[Found]:
        return self._database.exact.find(self.query, self._listed) if self.query.strip() else []

    @property
    def hits(self) -> pd.DataFrame:
        """The exact hits of ``query`` that are on screen, in the columns of ``retro.find``."""
        return self._database.exact.table(self._found())

    def open_hit(self, row: int) -> None:
        """Go to the chunk in which this ``row`` of ``hits`` starts, and show the hit within its document."""
        query, hits = self.query, self._found()
        found = hits[check_id("hit", row, len(hits))]
        with self._one_change():
            self._tour, self.query = None, ""
            if found.sample_id is not None and found.position is not None:
                self.select(found.sample_id, found.position // self._database.chunk_length, found.data_key)
            self._hit = query, found

    def _on_hit(self, value: str) -> None:
        self.open_hit(int(value))

    def _on_more(self, _value: None) -> None:
        self._listed = min(4 * self._listed, self._listed + 100)

    def _hit_heading(self, found: Found, *more: str) -> str:
        split, place, marked = self._database.split(found.data_key), "in no sample", ""
        if found.sample_id is not None and found.position is not None:
            chunk_id = found.position // self._database.chunk_length
            place = f"sample {found.sample_id}, chunk {chunk_id}"
            with suppress(Damaged, NotFound):  # The sample says so itself when it is opened.
                marked = flags(self._chunk_marks(split, split.sample(found.sample_id), chunk_id)) if self._marks else ""
        source = excerpts.hit_source(found.hit, len(split.datasets) > 1)
        return heading(pill(found.data_key), source, marked, span("wb-push", note(place), *more))

    def _exact_hits(self) -> str:
        try:
            counts, hits = self._database.exact.counts(self.query), self._found()
        except WorkbenchError as error:  # The nearest chunks can still be shown.
            return div("wb-banner", error)
        total, cards = sum(counts.values()), []
        for row, found in enumerate(hits):
            opener = button("Open", "hit", row, class_="wb-live-only", title="Go to this place")
            text = div("wb-padded", excerpts.snippet(found.hit, self._database.tokenizer, self.query))
            cards.append(div("wb-card wb-hit", self._hit_heading(found, opener), text))
        label = f"{total:,} exact {'hit' if total == 1 else 'hits'}" if total else "No exact hit"
        remark = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
        more = button("Show more", "more", class_="wb-live-only")
        rest = heading(note(f"{len(hits):,} of {total:,} are shown."), more) if len(hits) < total else ""
        return join(
            [
                caption(label, remark if total else "Type whole words. Capitals, signs and line ends must match."),
                *cards,
                rest,
            ]
        )

    def _open_hit(self) -> str:
        if self._hit is None:
            return ""
        query, found = self._hit
        back = button("Back to the hits", "search", query, class_="wb-live-only")
        document = excerpts.opened(found.hit, self._database.tokenizer, query, height=130)
        return div("wb-card wb-hit", self._hit_heading(found, back), document)
