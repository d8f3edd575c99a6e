"""One view for every method: each token shaded by its gain, with the evidence for the token that is pointed at."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.errors import OutOfRange, check_choice, check_id
from workbench.views import markup
from workbench.views.markup import div, heading, join, note, pill, span, tag, title
from workbench.views.page import STYLE, PagedPage, State, sets
from workbench.views.shading import gain_pill, shaded_token, shading_legend

if TYPE_CHECKING:
    from workbench.scoring.scores import Scores

_PAGE_TOKENS, _CONTEXT_CHARACTERS, _TIP_CHARACTERS = 300, 300, 90


def _shown(token: str) -> str:
    """A line break is given a sign, so that it can be shaded and pointed at."""
    return join(token.split("\n"), span("wb-break", "↵") + "\n")


class TokenView(PagedPage):
    """Read or set ``method``, ``document``, ``page``, the control ``against``, and the ``position`` that was clicked.

    ``tokens`` and ``evidence`` are the tables behind the page.
    """

    _style = STYLE + markup.asset("explain.css") + markup.asset("tokens.css")
    _subject = ("document",)
    method = State(None, lambda self, value: check_choice("method", value, self._methods))
    document = State(None, lambda self, value: self._check_document(value))
    against = State(None, lambda self, value: value and self._check_control(value))
    position = State(None, lambda self, value: self._check_position(value))
    _on_method = sets("method")
    _on_against = sets("against")
    _on_document = sets("document", number=True)
    _on_position = sets("position", number=True)

    def __init__(self, scores: Scores, method: str | None, document: int | None, against: str | None) -> None:
        self._scores, self._methods = scores, list(scores.methods) or ["none"]
        self._documents = scores.documents.set_index("document")
        self._first_rows = self._documents["tokens"].cumsum() - self._documents["tokens"]
        self._controls: dict[tuple[str, str | None], tuple[str, pd.Series]] = {}
        start = int(self._documents.index[0]) if document is None else document
        super().__init__(method=self._methods[0] if method is None else method, document=start, against=against)

    def _check_document(self, value: Any) -> int:
        if check_id("document", value, 1 << 62) not in self._documents.index:
            known = self._documents.index
            raise OutOfRange(
                f"document {value} was not scored; give one of the {len(known):,} from {known[0]} to {known[-1]}."
            )
        return int(value)

    def _check_control(self, value: Any) -> str:
        self._scores.control(self.method, value)
        return str(value)

    def _check_position(self, value: Any) -> int | None:
        known = self._scores.tokens["position"].iloc[self._rows]
        if value is not None and not known.iloc[0] <= check_id("position", value, 1 << 62) <= known.iloc[-1]:
            raise OutOfRange(f"position {value} was not scored; give one from {known.iloc[0]} to {known.iloc[-1]}.")
        return None if value is None else int(value)

    def _follow(self, name: str) -> None:
        if name == "document":
            self.page, self.position = 0, None
        elif name == "position" and self.position is not None:
            self.page = (self.position - int(self._scores.tokens["position"].iloc[self._rows.start])) // _PAGE_TOKENS

    @property
    def _rows(self) -> slice:
        first = int(self._first_rows[self.document])
        return slice(first, first + int(self._documents["tokens"][self.document]))

    @property
    def _control(self) -> tuple[str, pd.Series]:
        if (key := (self.method, self.against)) not in self._controls:
            self._controls[key] = self._scores.control(*key)
        return self._controls[key]

    @property
    def tokens(self) -> pd.DataFrame:
        """The document's tokens, with their ``loss``, that of the ``control``, and the ``gain``."""
        own, control = self._scores.tokens.iloc[self._rows], self._control[1].iloc[self._rows]
        return own[["position", "token"]].assign(
            loss=own[self.method], control=control, gain=control - own[self.method]
        )

    @property
    def evidence(self) -> pd.DataFrame:
        """What the method read in this document, or only for the token at ``position`` if there is one."""
        return self._evidence(*(0, np.inf) if self.position is None else (self.position, self.position))

    def _evidence(self, first: float, last: float) -> pd.DataFrame:
        table = self._scores.evidence
        table = table[(table["document"] == self.document) & (table["start"] <= last) & (table["end"] > first)]
        return table[table["method"] == self.method]

    def _page_count(self) -> int:
        return -(-int(self._documents["tokens"][self.document]) // _PAGE_TOKENS)

    def _on_step(self, value: str) -> None:
        known = self._documents.index
        self.document = int(known[(known.get_loc(self.document) + int(value)) % len(known)])

    def _on_key(self, key: str) -> None:
        (self._on_page if key in ("left", "right") else self._on_step)("-1" if key in ("left", "up") else "1")

    def _on_best(self, value: str) -> None:
        tokens = self.tokens
        self.position = int(tokens["position"][(int(value) * tokens["gain"]).idxmax()])

    def _toolbar(self) -> str:
        controls = dict.fromkeys(["none", *["random"] * (self.method in self._scores.controls), *self._methods])
        first, last = map(int, self._documents.index[[0, -1]])
        return join(
            [
                markup.stepper("Document", "document", self.document, last - first + 1, first=first),
                markup.choice("Method", "method", {name: name for name in self._methods}, self.method),
                markup.choice("Against", "against", {name: name for name in controls}, self._control[0]),
                markup.group(markup.button("Most helped", "best", 1), markup.button("Most hurt", "best", -1)),
            ]
        )

    def _card(self, passage: Any, spans: pd.DataFrame, positions: range) -> str:
        served = [each for row in spans.itertuples() for each in range(row.start, row.end) if each in positions]
        source = "" if pd.isna(passage.source_document) else f"document {passage.source_document}"
        weight = "" if pd.isna(passage.weight) else pill(f"weight {passage.weight:.2g}")
        top = [
            title(passage.title),
            source and note(f"{passage.source_dataset} {source}"),
            weight,
            passage.note and note(passage.note),
        ]
        following = tag("mark", _shown(passage.continuation), class_="wb-n") if passage.continuation else ""
        parts = [heading(*top)] * any(top) + [div("wb-text wb-padded", passage.text, following)]
        classes = "wb-card" + " wb-pinned" * (self.position in served)
        return div(classes, *parts, data_lit_by=" ".join(f"at{each}" for each in served))

    def _body(self) -> str:
        every, facts, control = self.tokens, self._documents.loc[self.document], self._control[0]
        before, tokens = every.iloc[: self.page * _PAGE_TOKENS], every.iloc[self.page * _PAGE_TOKENS :][:_PAGE_TOKENS]
        positions = range(int(tokens["position"].iloc[0]), int(tokens["position"].iloc[-1]) + 1)
        evidence, words, lines = self._evidence(positions[0], positions[-1]), [], []
        starts, ends, passages = evidence["start"].to_numpy(), evidence["end"].to_numpy(), list(evidence.itertuples())
        for row in tokens.itertuples():
            tip = f"loss {row.loss:.2f} with {self.method}, {row.control:.2f} with {control}"
            read = [passages[place] for place in np.flatnonzero((starts <= row.position) & (row.position < ends))]
            sources = (each.title or (each.text + each.continuation)[-_TIP_CHARACTERS:] for each in read)
            pinned, name = row.position == self.position, f"at{row.position}"
            marks = {"data_action": "position", "data_value": row.position, "aria_current": "true" if pinned else None}
            words.append(shaded_token(_shown(row.token), row.gain, "\n".join([tip, *sources]), name, **marks))
            said = heading(
                tag("b", repr(row.token)), gain_pill(tip, row.gain, ""), "" if read else note("No evidence.")
            )
            lines.append(div("wb-pinned" if pinned else None, said, data_lit_by=name))
        alike = evidence.groupby(list(evidence.columns.drop(["start", "end"])), dropna=False, sort=False)
        cards = [self._card(next(spans.itertuples()), spans, positions) for _, spans in alike]
        loss, other = every["loss"].mean(), every["control"].mean()
        head = heading(
            tag("b", f"Document {self.document}"),
            title(facts["title"]),
            gain_pill(f"loss {loss:.2f} with {self.method}, {other:.2f} with {control}", other - loss, "wb-loss"),
            pill(f"Seen text: {facts['seen']}", "wb-seen") if facts["seen"] else "",
            markup.pager(self.page, self._page_count()),
        )
        context = (facts["opening"] + "".join(before["token"].iloc[-_CONTEXT_CHARACTERS:]))[-_CONTEXT_CHARACTERS:]
        text = div("wb-card wb-asked", head, div("wb-text wb-padded", span("wb-context", context), *words))
        hint = span("wb-live-only", note("Point at a token to see its evidence, and click to keep it."))
        return shading_legend(self.method, hint) + div(
            "wb-reading", text, div("wb-evidence wb-live-only", *lines, *cards)
        )

    def __repr__(self) -> str:
        return f"TokenView(method={self.method!r}, document={self.document}, against={self._control[0]!r})"
