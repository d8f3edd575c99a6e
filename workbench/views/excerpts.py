"""Exact matches within their documents: a hit with the text around it, and the two sides of a leak."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench.corpus import Tokenizer
from workbench.database import ChunkDatabase
from workbench.matching.hits import Hit
from workbench.views.markup import caption, div, heading, join, note, span, tag, title
from workbench.views.passages import column, marked, source_heading, token_texts

if TYPE_CHECKING:
    from workbench.analysis.leaks import Leak

_AROUND = 400  # The tokens that an opened document shows on each side of a match.
_NEAR = 20  # The same for a snippet.
_LONGEST_SHOWN = 2000


def hit_source(hit: Hit, named: bool) -> str:
    """``named`` says whether there are several datasets to tell apart."""
    return join([title(hit.title), note(f"{hit.dataset} · " * named + f"document {hit.document}")], " ")


def snippet(hit: Hit, tokenizer: Tokenizer, phrase: str) -> str:
    """A line or two with the match marked."""
    before, match, after = (text.replace("\n", " ↵ ") for text in hit.around(tokenizer, _NEAR, phrase))
    return div("wb-text", span("wb-context", before), tag("mark", match, class_="wb-q"), span("wb-context", after))


def _scrolled(tokens: np.ndarray, start: int, end: int, far: str, text: str, height: int = 360) -> str:
    """The tokens from ``start`` to ``end`` of a document, in a box that scrolls to its element ``wb-here``.

    ``far`` is the text long before that. A page without a kernel cannot scroll by itself, and leaves it out.
    """
    earlier = note(f"… {start:,} earlier tokens\n") if start > 0 else ""
    lead = join([span("wb-live-only", earlier, far), span("wb-static-only", "… ")]) if far else ""
    later = note(f"… {len(tokens) - end:,} later tokens") if end < len(tokens) else ""
    return div("wb-scroll wb-padded wb-document", div("wb-text", lead, text), later, style=f"max-height:{height}px")


def opened(hit: Hit, tokenizer: Tokenizer, phrase: str, height: int = 240) -> str:
    """The document, scrolled to the marked match."""
    before, match, after = hit.around(tokenizer, _AROUND, phrase)
    near = hit.around(tokenizer, _NEAR, phrase)[0]
    text = join([near, tag("mark", match, class_="wb-q wb-here"), after])
    start, end = hit.offset - _AROUND, hit.offset + hit.length + _AROUND
    return _scrolled(hit.tokens, start, end, before[: len(before) - len(near)], text, height)


def side_by_side(database: ChunkDatabase, leak: Leak) -> str:
    masks, columns = leak.shared_tokens(), []
    sides = (("validation document", "valid", leak.valid), ("database document", "train", leak.source))
    for (label, name, hit), shared in zip(sides, masks, strict=True):
        start, end = max(0, hit.offset - _AROUND), hit.offset + min(hit.length, _LONGEST_SHOWN) + _AROUND
        tokens, split = hit.tokens[start:end], database.split(name)
        pieces = token_texts(database, tokens, np.ones(len(tokens), bool), flowing=False)
        pieces[hit.offset - start] = span("wb-here", pieces[hit.offset - start], style="font-weight:inherit")
        source = heading(source_heading(split, split.datasets.index(hit.dataset), hit.document))
        marks, near = shared[start:end].astype(int), max(0, hit.offset - start - _NEAR)
        text = _scrolled(hit.tokens, start, end, marked(pieces[:near], marks), marked(pieces[near:], marks[near:]))
        columns.append(column(label, source, text))
    remark = (
        f"The longest run has {leak.valid.length:,} tokens. {masks[0].mean():.0%} of the validation document is marked."
    )
    return div("wb-card wb-asked wb-leak", caption("Shared text", remark), div("wb-pair", *columns))
