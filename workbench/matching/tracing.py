"""Tracing a text to the documents that hold its rarest spans, after OLMoTrace (arXiv 2504.07096)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import InvalidValue, check_int
from workbench.matching.contexts import longest_matches
from workbench.matching.hits import Hit, hit_table
from workbench.matching.phrases import UNIT
from workbench.matching.shard import as_stream

if TYPE_CHECKING:
    from workbench.matching.suffixes import Query, SuffixIndex
    from workbench.views.trace import TraceBrowser

_TOKENS_PER_SPAN = 20
_MOST_HITS_READ = 4096  # In search of distinct documents.
_COLUMNS = {"start": np.int64, "end": np.int64, "text": str, "count": np.int64, "tokens": np.int64}


def _word_edges(text: str) -> tuple[np.ndarray, np.ndarray]:
    """The characters at which a span may start and end: at a word, or at a sign that has a space on that side."""
    units = [unit.span() for unit in UNIT.finditer(text) if not unit[0].isspace()]
    starts = [a for a, b in units if text[a].isalnum() or not text[a - 1 : a].strip()]
    ends = [b for a, b in units if text[a].isalnum() or not text[b : b + 1].strip()]
    return np.array(starts, np.int64), np.array(ends, np.int64)


def _outermost(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    kept: list[tuple[int, int]] = []
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start < end and (not kept or end > kept[-1][1]):
            kept.append((start, end))
    return kept


class _Tracer:
    """Spans are pairs of character positions."""

    def __init__(self, index: SuffixIndex, text: str) -> None:
        self._index, self._text, (ids, offsets) = index, text, index.speller.encode(text)
        self.ids, self._stream = ids, as_stream([ids], index.shards[0].tokens.dtype)
        self._token_starts, self._token_ends = np.array(offsets, np.int64).reshape(-1, 2).T
        self._starts, self._ends = _word_edges(text)

    def tokens(self, span: tuple[int, int]) -> slice:
        return slice(self._token_ends.searchsorted(span[0], "right"), self._token_starts.searchsorted(span[1]))

    def _maximal(self) -> list[tuple[int, int]]:
        """From each word's start the longest match, cut back to a word's end, unless it lies inside another."""
        first = self._token_ends.searchsorted(self._starts, "right")
        after = first + longest_matches(self._index.shards, self._stream)[first]
        # A character that is spread over several tokens counts only if the last of them matched.
        reach = np.minimum(np.append(0, self._token_ends)[after], np.append(self._token_starts, len(self._text))[after])
        ends = np.append(0, self._ends)[self._ends.searchsorted(reach, "right")]
        return _outermost(list(zip(self._starts.tolist(), ends.tolist(), strict=True)))

    def _surprises(self) -> np.ndarray:
        """Minus the logarithm of each token's share of the corpus."""
        _, places, rows = np.unique(self._stream[: len(self.ids)], return_index=True, return_inverse=True)
        ranks = (shard.many_ranks(self._stream, places, np.ones_like(places)) for shard in self._index.shards)
        counts = np.sum([high - low for low, high in ranks], axis=0)
        return np.asarray(np.log((self._index.num_tokens + 1) / np.maximum(counts, 1))[rows])

    def _occurs(self, start: int, end: int) -> bool:
        return self._index.count(self._text[start:end]) > 0

    def _widened(self, span: tuple[int, int]) -> tuple[int, int]:
        """The word beside a span may be in the source too, in other tokens: without its space, or joined to a sign."""
        start, end = span
        for earlier in self._starts[: self._starts.searchsorted(start)][::-1].tolist():
            if not self._occurs(earlier, end):
                break
            start = earlier
        for later in self._ends[self._ends.searchsorted(end, "right") :].tolist():
            if not self._occurs(start, later):
                break
            end = later
        return start, end

    def rarest(self, count: int) -> list[tuple[int, int]]:
        """Each span is judged by its tokens that no rarer span holds, so that one passage does not take every place."""
        if not (spans := self._maximal()):
            return _outermost([self._widened((start, start)) for start in self._starts[:1].tolist()])
        first, after = np.array([(part.start, part.stop) for part in map(self.tokens, spans)]).T
        surprises, chosen = self._surprises(), []
        for _ in range(count):
            sums = np.append(0, np.cumsum(surprises))
            best = int((sums[after] - sums[first]).argmax())
            if not surprises[first[best] : after[best]].any():
                break
            chosen.append(self._widened(spans[best]))
            surprises[self.tokens(chosen[-1])] = 0
        return _outermost(chosen)

    def query(self, span: tuple[int, int]) -> Query:
        """The span's text, or its ids if it tokenizes otherwise on its own."""
        return self._text[slice(*span)] if self._occurs(*span) else self.ids[self.tokens(span)]


def _first_in_each_document(index: SuffixIndex, query: Query, count: int) -> list[Hit]:
    limit = count
    while True:
        hits, first = index.hits(query, limit), dict[tuple[str, int], Hit]()
        for hit in hits:
            first.setdefault((hit.dataset, hit.document), hit)
        if len(first) >= count or len(hits) < limit or limit >= _MOST_HITS_READ:
            return list(first.values())[:count]
        limit *= 8


class Trace:
    """The rare spans of ``text`` that occur in a corpus. In a notebook it shows itself, as ``browse()`` does.

    ``spans`` has a row for each, in the order of the text: its ``start`` and ``end`` in characters, its ``text``, the
    ``count`` of its occurrences, and its length in ``tokens``. Spans may overlap. ``documents`` has a row for each
    ``span`` and each of the first documents that hold it, in the columns of ``find``.
    """

    def __init__(self, index: SuffixIndex, text: str, max_spans: int | None, max_documents: int) -> None:
        import pandas as pd

        if not isinstance(text, str) or not text.strip():
            raise InvalidValue(f"text={text!r:.80} cannot be traced; give a string with some words.")
        self.text, self.tokenizer, self.datasets = text, index.require_tokenizer(), index.datasets
        tracer, per_span = _Tracer(index, text), check_int("max_documents", max_documents)
        wanted = -(-len(tracer.ids) // _TOKENS_PER_SPAN) if max_spans is None else check_int("max_spans", max_spans)
        rows, self.sources = [], list[list[Hit]]()
        for span in tracer.rarest(wanted):
            query = tracer.query(span)
            rows.append((*span, text[slice(*span)], index.count(query), len(tracer.ids[tracer.tokens(span)])))
            self.sources.append(_first_in_each_document(index, query, per_span))
        self.spans = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS).rename_axis("span")
        self.documents = hit_table([hit for hits in self.sources for hit in hits], self.tokenizer)
        self.documents.insert(0, "span", np.repeat(np.arange(len(rows)), list(map(len, self.sources)) or 0))

    def browse(self) -> TraceBrowser:
        """A widget that underlines the spans. A click on one opens a document that holds it, at that place."""
        from workbench.views.trace import TraceBrowser

        return TraceBrowser(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.browse())

    def _repr_html_(self) -> Any:
        return self.browse()._repr_html_()

    def __repr__(self) -> str:
        return f"Trace(spans={len(self.spans)}, longest={max(self.spans['tokens'], default=0)})"
