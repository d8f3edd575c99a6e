"""Finding sentences in tokens. No token changes, so one corpus serves the Inverse Cloze Task and everything else."""

from __future__ import annotations

import re

import numpy as np

from workbench.corpus.tokenizer import Tokenizer

LONGEST_SENTENCE = 512  # Megatron passes over a document with a longer one; we cut there.
_TOKENS_AT_ONCE = 1 << 22
_ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Mt Gen Col Lt Capt Sgt Rev Hon Gov Sen No Fig Vol vs cf approx e.g i.e"
_CLOSERS = "\"'”’»)\\]」』"
_PATTERNS = {
    "ends": rf"(?s).*[.!?…।؟][{_CLOSERS}]*\s*",
    "period": r"\s*\.\s*",
    "closer": rf"[{_CLOSERS}]+\s*",
    "blank": r"\s+",
    "space_before": r"(?s)\s.*",
    "space_after": r"(?s).*\s",
    "opens": r"(?s)\s*[\w\"'“‘«(\[<¿¡`\ufffd].*",
    "letter": r"\s*[^\W\d_]",
    "digit_first": r"(?s)\s*\d.*",
    "digit_last": r"(?s).*\d",
}


class SentenceSplitter:
    """A sentence ends at a blank line, or at a stop that no abbreviation precedes and no lower-case word follows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Each token is decoded behind another, since a decoder drops the space with which a text starts.
        lead = tokenizer.encode("a")[-1:]
        skipped = len(tokenizer.decode(lead))
        texts = tokenizer.backend.decode_batch([[*lead, token] for token in range(tokenizer.vocab_size)], False)
        pieces = [text[skipped:] for text in texts]
        self._is = {
            name: np.fromiter(map(bool, map(re.compile(pattern).fullmatch, pieces)), bool, len(pieces))
            for name, pattern in _PATTERNS.items()
        }
        self._cased = tokenizer.encode("The") != tokenizer.encode("the")
        if self._cased:
            self._is["opens"] &= ~np.array([piece.lstrip()[:1].islower() for piece in pieces])
        self._newlines = np.array([piece.count("\n") for piece in pieces], np.int32)
        if tokenizer.eod_id is not None:  # It stays with the sentence before it.
            self._is["blank"][tokenizer.eod_id] = True

        def spellings(words: list[str]) -> set[tuple[int, ...]]:
            encoded = ((text, tokenizer.encode(text)) for text in words)
            found = (ids for text, ids in encoded if tokenizer.decode(ids).replace(" ", "").lower() == _bare(text))
            return {tuple(token for token in ids if not self._is["blank"][token]) for ids in found}

        words = [word for word in _ABBREVIATIONS.split() if self._cased or word != "No"]
        self._abbreviations = spellings([space + word for word in words for space in ("", " ")])
        self._wide_stops = spellings(list("。！？"))

    def _starts(self, tokens: np.ndarray, openings: np.ndarray) -> np.ndarray:
        """Where sentences start in documents that begin at ``openings``. Each takes the space before it."""
        known = self._is
        places = np.flatnonzero(~known["blank"].take(tokens, mode="clip"))
        words = np.clip(tokens[places], 0, len(self._newlines) - 1)
        spaced = known["space_before"][words]
        spaced[1:] |= (np.diff(places) > 1) | known["space_after"][words[:-1]]
        spaced[places.searchsorted(openings[openings <= places.max(initial=-1)])] = True

        stops = np.flatnonzero(known["ends"][words[:-1]])
        before = np.maximum(stops - 1, 0)
        shortened = known["letter"][words[before]] & (spaced[before] | known["period"][words[before - 1]])
        for spelling in self._abbreviations:
            shortened |= _ends_with(words, before, spelling) & spaced[np.maximum(stops - len(spelling), 0)]
        if not self._cased:  # WordPiece forgets that 3.14 had no space.
            shortened |= known["digit_last"][words[before]] & known["digit_first"][words[stops + 1]]
        after = stops[~(shortened & known["period"][words[stops]])] + 1
        for _ in range(2):
            after += known["closer"][words[after]] & ~spaced[after] & (after < len(words) - 1)
        found = [after[spaced[after] & known["opens"][words[after]]]]

        for spelling in self._wide_stops:
            stops = np.flatnonzero(words[:-1] == spelling[-1])
            found.append(stops[_ends_with(words, stops, spelling)] + 1)
        lines = np.cumsum(self._newlines.take(tokens, mode="clip"))[places]
        found.append(np.flatnonzero(np.diff(lines) > 1) + 1)
        return places[np.concatenate(found) - 1] + 1

    def __call__(self, tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of the sentences of documents that lie end to end, and how many each document has."""
        edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        cuts = np.unique(edges[edges.searchsorted(np.arange(0, edges[-1], _TOKENS_AT_ONCE))])
        found = [edges]
        for start, end in zip(cuts, [*cuts[1:], edges[-1]], strict=False):
            part = tokens[start:end]
            starts = self._starts(part, edges[(edges >= start) & (edges < end)] - start) + start
            # A start must have text after it in its own document, which a closing end token is not.
            text = np.concatenate([[0], np.cumsum(~self._is["blank"].take(part, mode="clip"))])
            found.append(starts[text[edges[edges.searchsorted(starts)] - start] > text[starts - start]])
        bounds = np.unique(np.concatenate(found))
        long = np.flatnonzero(np.diff(bounds) > LONGEST_SENTENCE)
        more = [np.arange(bounds[at], bounds[at + 1] - 1, LONGEST_SENTENCE - 1) for at in long]
        bounds = np.unique(np.concatenate([bounds, *more]))
        return np.diff(bounds).astype(np.int32), np.diff(bounds.searchsorted(edges))


def _bare(text: str) -> str:
    return text.strip().lower()


def _ends_with(words: np.ndarray, ends: np.ndarray, spelling: tuple[int, ...]) -> np.ndarray:
    same = ends >= len(spelling) - 1
    for back, token in enumerate(reversed(spelling)):
        same &= words[np.maximum(ends - back, 0)] == token
    return same
