"""The view of a trace: a text with its spans underlined, above a document that holds the chosen one."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from workbench.errors import check_id
from workbench.views import excerpts
from workbench.views.markup import asset, button, caption, div, group, heading, join, note, span, tag, toggle
from workbench.views.page import STYLE, Page, State

if TYPE_CHECKING:
    from workbench.matching.tracing import Trace


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


class TraceBrowser(Page):
    """Read or set ``span``, a row of ``trace.spans``, and ``source``, the one of its documents that is open.

    The arrow keys change the span.
    """

    _style = STYLE + asset("trace.css")
    _subject = ("span",)
    span = State(None, lambda self, value: check_id("span", value, len(self._rows)))
    source = State(0, lambda self, value: check_id("source", value, len(self._trace.sources[self.span or 0])))

    def __init__(self, trace: Trace) -> None:
        self._trace, self._rows = trace, trace.spans.to_dict("records")
        super().__init__(**({"span": int(trace.spans["tokens"].argmax())} if self._rows else {}))

    def _follow(self, name: str) -> None:
        if name == "span":
            self.source = 0

    def _on_span(self, value: str) -> None:
        self.span = int(value)

    def _on_source(self, value: str) -> None:
        self.source = int(value)

    def _on_step(self, value: str) -> None:
        if self._rows:
            self.span = (self.span + int(value)) % len(self._rows)

    def _toolbar(self) -> str:
        return group(button("‹ Previous span", "step", -1), button("Next span ›", "step", 1)) if self._rows else ""

    def _underlined(self) -> str:
        """Where spans overlap, the text belongs to the open one, or else to the longest."""
        text, rows, parts = self._trace.text, self._rows, []
        cuts = sorted({0, len(text), *(row[edge] for row in rows for edge in ("start", "end"))})
        for start, end in itertools.pairwise(cuts):
            inside = [number for number, row in enumerate(rows) if row["start"] <= start < row["end"]]
            if not inside:
                parts.append(text[start:end])
                continue
            number = max(inside, key=lambda each: (each == self.span, rows[each]["tokens"]))
            current = "true" if number == self.span else None
            action = {"data_action": "span", "data_value": number, "aria_current": current}
            parts.append(
                span(
                    "wb-traced wb-here" if current else "wb-traced",
                    text[start:end],
                    title=f"Occurs {_times(rows[number]['count'])}",
                    **action,
                )
            )
            parts += [tag("sup", each) for each in inside if rows[each]["end"] == end]
        return div("wb-text wb-padded wb-scroll", *parts)

    def _source(self) -> str:
        trace, row = self._trace, self._rows[self.span]
        hits, named = trace.sources[self.span], len(trace.datasets) > 1
        facts = span("wb-push", note(f"span {self.span} · {row['tokens']:,} tokens · occurs {_times(row['count'])}"))
        names = (hit.title[:40] or f"{hit.dataset} · " * named + f"document {hit.document}" for hit in hits)
        others = (toggle(name, "source", number, number == self.source) for number, name in enumerate(names))
        return div(
            "wb-card wb-source",
            heading(excerpts.hit_source(hits[self.source], named), facts),
            excerpts.opened(hits[self.source], trace.tokenizer, row["text"]),
            div("wb-marking wb-live-only", *others) if len(hits) > 1 else "",
        )

    def _line(self, number: int) -> str:
        row, first = self._rows[number], self._trace.sources[number][0]
        facts = note(f"· {row['tokens']:,} tokens, {_times(row['count'])} ·")
        parts = [note(number), excerpts.hit_source(first, len(self._trace.datasets) > 1), facts, row["text"][:200]]
        return div("wb-line", join(parts, " "), data_action="span", data_value=number)

    def _body(self) -> str:
        found = (
            "Underlined spans occur in the corpus word for word." if self._rows else "No word of it is in the corpus."
        )
        text = div("wb-card wb-asked", caption("Trace", found), self._underlined())
        if not self._rows:
            return text
        return join([text, self._source(), div("wb-scroll", *map(self._line, range(len(self._rows))))])

    def __repr__(self) -> str:
        return f"TraceBrowser(spans={len(self._rows)}, span={self.span}, source={self.source})"
