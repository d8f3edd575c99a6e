"""The corpus browser: a document as text, tokens or ids, under a histogram of all documents' lengths."""

import random
from typing import Any

import numpy as np

from workbench.corpus import Corpus
from workbench.errors import check_choice, check_id
from workbench.retrieval.blocks import sample_rows
from workbench.views.markup import bars, button, caption, choice, div, heading, note, pager, stepper, tag, title
from workbench.views.page import PagedPage, State, sets
from workbench.views.passages import token_pieces

_MODES = {"text": "text", "tokens": "token boundaries", "ids": "token ids"}
_PAGE_TOKENS = 1024
_HISTOGRAM_DOCUMENTS = 1_000_000


class CorpusBrowser(PagedPage):
    """Read or set ``document``, ``mode`` (``"text"``, ``"tokens"`` or ``"ids"``) and ``page`` of a long document."""

    _subject = ("document",)
    document = State(0, lambda self, value: check_id("document", value, len(self._corpus)))
    mode = State("tokens", lambda self, value: check_choice("mode", value, _MODES))
    _on_document = sets("document", number=True)
    _on_mode = sets("mode")

    def __init__(self, corpus: Corpus, document: int) -> None:
        self._corpus = corpus
        self._measured = sample_rows(len(corpus), _HISTOGRAM_DOCUMENTS, 0)
        self._lengths = corpus.lengths[self._measured]
        shortest, longest = max(1, self._lengths.min(initial=2**62)), self._lengths.max(initial=1)
        self._edges = np.unique(np.round(np.geomspace(shortest, longest + 1, 41)).astype(np.int64))
        super().__init__(document=document)

    def _follow(self, name: str) -> None:
        if name == "document":
            self.page = 0

    def _page_count(self) -> int:
        return max(1, -(-len(self._corpus[self.document]) // _PAGE_TOKENS))

    def _bin(self, lengths: Any) -> Any:
        return np.clip(np.searchsorted(self._edges, lengths, side="right") - 1, 0, len(self._edges) - 2)

    def _on_step(self, value: str) -> None:
        self.document = (self.document + int(value)) % len(self._corpus)

    def _on_random(self, _value: None) -> None:
        self.document = random.SystemRandom().randrange(len(self._corpus))

    def _on_bar(self, value: str) -> None:
        inside = self._measured[self._bin(self._lengths) == int(value)]
        self.document = inside[np.searchsorted(inside, self.document, side="right") % len(inside)]

    def _toolbar(self) -> str:
        steps = stepper("Document", "document", self.document, len(self._corpus), button("Random", "random"))
        return steps + choice("Show", "mode", _MODES, self.mode)

    def _body(self) -> str:
        corpus, edges = self._corpus, self._edges
        tokens = corpus[self.document]
        counts = np.bincount(self._bin(self._lengths), minlength=len(edges) - 1)
        tips = [f"{count:,} documents of {edges[n]:,} to {edges[n + 1] - 1:,} tokens" for n, count in enumerate(counts)]
        ticks = [f"{edge:,}" for edge in np.round(np.geomspace(edges[0], edges[-1] - 1, 5)).astype(int)]
        remark = f"median {np.median(self._lengths):,.0f} · log scale · the tallest bar has {counts.max():,} documents"
        histogram = caption("Tokens per document", remark) + bars(counts, tips, ticks, "bar", self._bin(len(tokens)))
        file, line = corpus.source(self.document)
        facts = note(f"document {self.document} · {len(tokens):,} tokens · {file}, line {line:,}")
        start = self.page * _PAGE_TOKENS
        shown = self._tokens(tokens[start:][:_PAGE_TOKENS], tokens[:start])
        head = heading(title(corpus.title(self.document)), facts, pager(self.page, self._page_count()))
        return histogram + div("wb-card", head, shown)

    def _tokens(self, tokens: np.ndarray, before: np.ndarray) -> str:
        tokenizer, classes = self._corpus.tokenizer, "wb-text wb-padded wb-scroll"
        if tokenizer is None:
            return div(f"{classes} wb-tokens", *(tag("span", f"{token} ") for token in tokens))
        pieces = token_pieces(tokenizer, tokens, before)
        if self.mode == "text":
            return div(classes, "".join(pieces))
        pairs = zip(pieces, tokens.tolist(), strict=True)
        if self.mode == "tokens":
            spans = (tag("span", piece.replace("\n", "↵\n"), title=token) for piece, token in pairs)
            return div(f"{classes} wb-tokens", *spans)
        spans = (tag("span", p.replace("\n", "↵").replace(" ", "·") or "…", tag("small", str(t))) for p, t in pairs)
        return div(f"{classes} wb-tokens wb-ids", *spans)

    def __repr__(self) -> str:
        return f"CorpusBrowser(document={self.document}, mode={self.mode!r})"
