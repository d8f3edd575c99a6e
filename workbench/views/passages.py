"""Token runs as marked-up text, and the cards in which a chunk and its neighbors are read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.corpus import Tokenizer
from workbench.database import ChunkDatabase, Split
from workbench.database.overlap import shared_tokens
from workbench.database.retrieved import retrieve
from workbench.views.markup import button, div, heading, join, note, span, tag, title, uncut

END = span("wb-end", "end", title="end of document")
_BREAK = span("wb-break", "↵")
_MARKS = (None, "wb-q", "wb-n", "wb-q wb-n")  # Shared with nothing, the query, the next chunk, or both.
_CONTEXT_CHUNKS = 12
_CHARACTER_BYTES = 4


def token_pieces(tokenizer: Tokenizer, tokens: Any, before: Any = ()) -> list[str]:
    """The text of each token. ``before`` are the tokens that lead up to them, in which a character may have begun."""
    lead = list(before[-_CHARACTER_BYTES:])
    pieces = tokenizer.pieces([*lead, *np.asarray(tokens).tolist()])[len(lead) :]
    if written := [index for index, piece in enumerate(pieces) if piece]:
        for edge in (written[0], written[-1]):
            pieces[edge] = uncut(pieces[edge])
    return pieces


def token_texts(
    database: ChunkDatabase, tokens: np.ndarray, mask: np.ndarray, *, flowing: bool = True, before: Any = ()
) -> list[str]:
    """The text or HTML of each real token. With ``flowing``, a line break becomes a sign, which keeps cards short."""
    real = tokens[mask]
    pieces = token_pieces(database.tokenizer, real, before)
    if flowing:
        pieces = [join(re.split(r"\s*\n\s*", piece), _BREAK + " ") if "\n" in piece else piece for piece in pieces]
    for index in np.flatnonzero(real == database.end_token):
        pieces[index] = END
    return pieces


def marked(pieces: Sequence[str], marks: Iterable[int], lit_by: Sequence[str] | None = None) -> str:
    """Tokens with their marks, which index ``_MARKS``. Consecutive tokens with the same mark share one element."""
    kinds = zip(marks, lit_by or itertools.repeat(None), strict=False)
    parts = []
    for (mark, source), run in itertools.groupby(zip(pieces, kinds, strict=False), key=lambda pair: pair[1]):
        joined = join(piece for piece, _ in run)
        parts.append(tag("mark", joined, class_=_MARKS[mark], data_lit_by=source) if mark else joined)
    return join(parts)


def passage(pieces: Sequence[str], marks: Iterable[int], lit_by: Sequence[str] | None = None) -> str:
    return div("wb-text", marked(pieces, marks, lit_by))


def column(label: str, *content: str) -> str:
    return tag("div", div("wb-label", label), *content)


def legend(min_run: int, has_next: bool) -> str:
    return heading(
        note(f"Runs of {min_run} tokens or more, shared with"),
        span("wb-pill wb-q", "the chunk" if has_next else "your text"),
        span("wb-pill wb-n", "the next chunk") if has_next else "",
    )


def source_heading(split: Split, dataset: int, document: int) -> str:
    name = f"{split.datasets[dataset]} · " if len(split.database.datasets) > 1 else ""
    kept = split.metadata(dataset, document).to_pylist()[0] if split.fields else {}
    fields = (
        span("wb-field", note(field), " ", str(value)[:60] + "…" * (len(str(value)) > 60), title=str(value)[:1000])
        for field, value in kept.items()
        if value is not None
    )
    return join([title(split.title(dataset, document)), note(f"{name}document {document}"), *fields], " ")


def chunk_source(database: ChunkDatabase, chunk: int) -> str:
    found = database.chunks(np.array([chunk]))
    return source_heading(database.train, int(found.dataset[0]), int(found.document[0]))


@dataclass
class Comparison:
    """A query beside the first ``count`` of its neighbors ``ids``, in the order ``sort_by``.

    The database chunk ``wanted`` is shown too, whatever its rank, and even if it is no neighbor.
    """

    database: ChunkDatabase
    tokens: np.ndarray  # (side, token): side 0 is the query, and side 1 the chunk after it, if there is one
    mask: np.ndarray
    ids: np.ndarray
    scores: np.ndarray
    min_run: int
    count: int
    sort_by: str = "score"
    wanted: int = -1
    before: Any = ()  # The tokens that lead up to the query.

    def __post_init__(self) -> None:
        self.stored = len(self.ids)
        if self.wanted >= 0 and self.wanted not in self.ids:
            self.ids, self.scores = np.append(self.ids, self.wanted), np.append(self.scores, np.nan)
        self.found, sides = retrieve(self.database, self.ids), list(zip(self.tokens, self.mask, strict=True))
        self.overlaps = [self.found.overlap(*side) for side in sides]
        ranks = np.flatnonzero(self.ids[: self.stored] >= 0)
        if self.sort_by != "score":
            overlap = self.overlaps[-1 if self.sort_by == "next_overlap" else 0]
            ranks = ranks[np.argsort(-overlap[ranks], kind="stable")]
        self.ranks = ranks[: self.count]
        if self.wanted >= 0 and self.wanted not in self.ids[self.ranks]:
            self.ranks = np.append(self.ranks, np.argmax(self.ids == self.wanted))
        self.shown: list[int] = self.ids[self.ranks].tolist()
        others = self.found.tokens[self.ranks], self.found.mask[self.ranks]
        self.shared = [shared_tokens(*side, *others, self.min_run) for side in sides]

    def query(self, side: int, *others: Comparison) -> str:
        """The query or the next chunk, with the runs that it shares with these neighbors and those of ``others``."""
        mask = self.mask[side]
        shared = np.concatenate([part.shared[side][0][:, mask] for part in (self, *others)])
        ids = np.array([chunk for part in (self, *others) for chunk in part.shown])
        lit_by = [" ".join(map(str, ids[lit])) for lit in shared.T]  # Pointing at a neighbor lights its runs.
        before = self.tokens[0][self.mask[0]] if side else self.before
        pieces = token_texts(self.database, self.tokens[side], mask, before=before)
        return passage(pieces, np.where(shared.any(0), side + 1, 0), lit_by)

    def card(self, place: int, *, opened: bool, footer: str = "", flags: str = "") -> str:
        """The neighbor ``shown[place]``: beside its continuation, or within its document if it is ``opened``."""
        database, found, rank, chunk = self.database, self.found, int(self.ranks[place]), self.shown[place]
        marks = np.sum([shared[1][place] * (side + 1) for side, shared in enumerate(self.shared)], 0)[found.mask[rank]]
        pieces = token_texts(database, found.tokens[rank], found.mask[rank], flowing=not opened)
        pills = ["" if np.isnan(self.scores[rank]) else span("wb-pill", f"score {self.scores[rank]:.2f}")]
        for overlap, label, kind in zip(self.overlaps, ("overlap", "next"), ("wb-q", "wb-n"), strict=False):
            tint = f" {kind}" if overlap[rank] >= self.min_run else ""
            pills.append(span(f"wb-pill{tint}", f"{label} {overlap[rank]}", title="longest shared run"))
        verb, wish = ("Close", None) if opened else ("Open", chunk)
        opener = button(verb, "open", wish, class_="wb-live-only", title="Read it within its document")
        source = source_heading(database.train, found.dataset[rank], found.document[rank]), note(f"· chunk {chunk}")
        number = f"#{rank + 1}" if rank < self.stored else "Not a stored neighbor:"
        head = heading(note(number), *source, flags, span("wb-push", join(pills, " "), opener))
        body = self._in_document(chunk, passage(pieces, marks)) if opened else self._two_columns(rank, pieces, marks)
        return div("wb-card wb-neighbor" + " wb-wanted" * (chunk == self.wanted), head, body, footer, data_lights=chunk)

    def _plain(self, ids: np.ndarray, *, flowing: bool) -> str:
        chunks = self.database.chunks(ids)
        pieces = token_texts(self.database, chunks.tokens, chunks.mask, flowing=flowing)
        return div("wb-text wb-context", *pieces) if pieces else ""

    def _two_columns(self, rank: int, pieces: list[str], marks: np.ndarray) -> str:
        own = int(self.found.mask[rank, : self.database.chunk_length].sum())
        rest = passage(pieces[own:], marks[own:]) if pieces[own:] else tag("div", note("The document ends here."))
        if self.found.crosses[rank]:
            rest += span("wb-pill wb-crosses", "Stored continuation crosses into another document; masked")
            rest += self._plain(self.found.chunks[rank, -1:], flowing=True)
        return div("wb-pair", column("neighbor", passage(pieces[:own], marks[:own])), column("continuation", rest))

    def _in_document(self, chunk: int, text: str) -> str:
        document = self.database.document_chunks(chunk)
        after = chunk + self.found.chunks.shape[-1]
        start, end = max(document.start, chunk - _CONTEXT_CHUNKS), min(document.stop, after + _CONTEXT_CHUNKS)
        earlier = note(f"… {start - document.start:,} earlier chunks") if start > document.start else ""
        return div(
            "wb-scroll wb-padded wb-document",
            span("wb-static-only", note(f"… {chunk - document.start:,} earlier chunks") * (chunk > document.start)),
            div("wb-live-only", earlier, self._plain(np.arange(start, chunk), flowing=False)),  # It needs scrolling.
            div("wb-here", text),
            self._plain(np.arange(after, end), flowing=False),
            note(f"… {document.stop - end:,} later chunks") if end < document.stop else "",
        )
