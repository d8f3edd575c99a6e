"""The suffix array of some whole documents, and the binary searches in it.

The two largest values of the token type are reserved. The largest follows each document, and the other ends each text
that is searched for. Neither occurs on the other side, so no match crosses the end of a document or of a query.

Suffixes are ordered by their little-endian bytes, so that a comparison is one ``memcmp``. pydivsufsort sorts them. Its
own search is not used, because it takes one pattern at a time, and no read-only bytes.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DOCUMENT = np.dtype([("dataset", "<i4"), ("document", "<i8"), ("start", "<i8")])
WINDOW = 32  # How many tokens a vectorized search compares. Longer matches are rare, and are followed one by one.
_AT_ONCE = 1 << 15
_COLUMNS = np.arange(WINDOW)


def id_type(vocab_size: int) -> np.dtype:
    """The type that holds these ids and the two reserved values."""
    return np.dtype("<u2" if vocab_size <= 2**16 - 2 else "<u4")


def as_stream(texts: Iterable[Sequence[int] | np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Texts to search for, each followed by a stop, and then a window of stops. The id -1 is a stop too."""
    pieces = [piece for text in texts for piece in (np.asarray(text, np.int64), [-1])]
    ids = np.concatenate([*pieces, np.full(WINDOW, -1)])
    return np.where(ids < 0, np.iinfo(dtype).max - 1, ids).astype(dtype)


def run_starts(low: int, high: int, value: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts between ``low`` and ``high``, and its value.

    Equal values must be adjacent. Then ``value`` is asked only for a few places around each change.
    """
    places = np.unique([low, high - 1])
    values = value(places)
    while len(gaps := np.flatnonzero((values[1:] != values[:-1]) & (np.diff(places) > 1))):
        middles = (places[gaps] + places[gaps + 1]) // 2
        places, values = np.insert(places, gaps + 1, middles), np.insert(values, gaps + 1, value(middles))
    first = np.concatenate([[True], values[1:] != values[:-1]])
    return places[first], values[first]


def _as_strings(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"S{WINDOW * rows.itemsize}")[:, 0]


class Shard:
    """``suffixes`` holds the positions of ``tokens`` in sorted order, and a "rank" is an index into it.

    ``tokens`` ends with a window of zeros. ``documents`` says where each document starts, and none is empty.
    """

    def __init__(self, tokens: np.ndarray, suffixes: np.ndarray, documents: np.ndarray) -> None:
        self.tokens, self.suffixes, self.documents = map(np.asarray, (tokens, suffixes, documents))
        self.separator, self._width = np.iinfo(tokens.dtype).max, tokens.itemsize
        self._bytes, self._positions = self.tokens.view(np.uint8).data, self.suffixes.data
        self._rows = sliding_window_view(self.tokens, WINDOW)
        self._strings = _as_strings(self._rows)

    @classmethod
    def sort(cls, texts: Iterable[np.ndarray], documents: np.ndarray, size: int, vocab_size: int) -> Shard:
        """Index ``texts``, which have ``size`` tokens together. This fills in the ``start`` of ``documents``."""
        from pydivsufsort import divsufsort

        tokens, end = np.zeros(size + len(documents) + WINDOW, id_type(vocab_size)), 0
        starts, separator = documents["start"], np.iinfo(tokens.dtype).max
        for row, text in enumerate(texts):
            starts[row], end = end, end + len(text) + 1
            tokens[end - len(text) - 1 : end - 1], tokens[end - 1] = text, separator
        # The library sorts bytes. Those that are zero in every id do not change the order, and are left out.
        width = -(-vocab_size.bit_length() // 8)
        order = divsufsort(tokens[:end, None].view(np.uint8)[:, :width].ravel())
        suffixes, filled = np.empty(end, "<u4"), 0
        for first in range(0, len(order), _AT_ONCE):
            block = order[first : first + _AT_ONCE]
            whole = (positions := block // width).compress(positions * width == block)
            suffixes[filled : filled + len(whole)], filled = whole, filled + len(whole)
        return cls(tokens, suffixes[:size], documents)  # The separators come last.

    def _key(self, size: int) -> Callable[[int], bytes]:
        data, width = self._bytes, self._width
        return lambda position: data[position * width : position * width + size].tobytes()

    def ranks(self, pattern: bytes, within: range | None = None, *, continued: bool = False) -> range:
        """The suffixes that start with these tokens; with ``continued``, those in which another token follows."""
        low, high = (0, len(self.suffixes)) if within is None else (within.start, within.stop)
        positions, key = self._positions, self._key(len(pattern))
        first = bisect_left(positions, pattern, low, high, key=key)
        if first == high or key(positions[first]) != pattern:
            return range(first, first)
        # From the same bounds, the second search mostly reads the pages that the first has just read.
        if continued:
            closed = pattern + b"\xff" * self._width
            return range(first, bisect_left(positions, closed, low, high, key=self._key(len(closed))))
        return range(first, bisect_right(positions, pattern, low, high, key=key))

    def _search(self, rows: np.ndarray) -> np.ndarray:
        """For each window of tokens, the rank of the first suffix that is not smaller."""
        patterns, ranks, size = _as_strings(rows), np.zeros(len(rows), np.int64), len(self.suffixes)
        while size:
            half = max(1, size // 2)
            ranks += half * (self._strings[self.suffixes[ranks + (half - 1)]] < patterns)
            size -= half
        return ranks

    def many_ranks(
        self, stream: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *, continued: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """``ranks`` for many pieces of a stream, as the first ranks and the ends."""
        low, high = np.empty((2, len(starts)), np.int64)
        compared = np.minimum(lengths, WINDOW - 2)
        # No suffix holds two separators in a row, so those are above every suffix that starts with the piece.
        separators = np.where(continued & (compared == lengths), 1, 2)
        for first in range(0, len(starts), _AT_ONCE):
            part = slice(first, first + _AT_ONCE)
            past = _COLUMNS - compared[part, None]
            rows = sliding_window_view(stream, WINDOW)[starts[part]] * (past < 0)
            low[part] = self._search(rows)
            rows[(past >= 0) & (past < separators[part, None])] = self.separator
            high[part] = self._search(rows)
        for row in np.flatnonzero((compared < lengths) & (low < high)).tolist():
            pattern = stream[starts[row] : starts[row] + lengths[row]].tobytes()
            found = self.ranks(pattern, range(low[row], high[row]), continued=continued)
            low[row], high[row] = found.start, found.stop
        return low, high

    def _beside(self, ranks: np.ndarray | int) -> list[np.ndarray]:
        """The positions of the suffixes around these ranks. One of the two shares the most with what was sought."""
        return [self.suffixes.take(ranks - step, mode="clip") for step in (1, 0)]

    def _long_match(self, stream: np.ndarray, start: int, continued: bool) -> int:
        size = WINDOW
        while True:
            size *= 4
            piece, lengths = stream[start : start + size], []
            for position in self._beside(bisect_left(self._positions, piece.tobytes(), key=self._key(piece.nbytes))):
                text = self.tokens[int(position) : int(position) + len(piece)]
                differs = text != piece[: len(text)]
                length = int(differs.argmax())
                lengths.append(length - int(continued and text[length] == self.separator) if differs[length] else size)
            if max(lengths) < size:
                return max(lengths)

    def longest(self, stream: np.ndarray, *, continued: bool = False) -> np.ndarray:
        """For each position of a stream, how many tokens from there occur here; with ``continued``, before a token."""
        windows = sliding_window_view(stream, WINDOW)[:-1]
        lengths = np.zeros(len(windows), np.int64)
        for first in range(0, len(windows), _AT_ONCE):
            rows, best = np.array(windows[first : first + _AT_ONCE], order="C"), lengths[first : first + _AT_ONCE]
            for positions in self._beside(self._search(rows)):
                same = self._rows[positions] == rows
                shared = same.argmin(1)
                ended = continued & (self.tokens[positions + shared] == self.separator)
                np.maximum(best, np.where(same.all(1), WINDOW, shared - ended), out=best)
        if len(long := np.flatnonzero(lengths == WINDOW)):
            # A later start never ends earlier, so a copied passage needs only a few searches.
            def ends(rows: np.ndarray) -> np.ndarray:
                return np.array([start + self._long_match(stream, start, continued) for start in long[rows].tolist()])

            firsts, found = run_starts(0, len(long), ends)
            lengths[long] = np.repeat(found, np.diff(firsts, append=len(long))) - long
        return lengths

    def tokens_after(self, ranks: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return self.tokens[self.suffixes[ranks].astype(np.int64) + lengths]

    def document_row(self, position: int) -> int:
        return bisect_right(self.documents["start"], position) - 1  # NumPy's search would first copy the column.

    def text(self, row: int) -> np.ndarray:
        """The tokens of this row of ``documents``."""
        starts = self.documents["start"]
        return self.tokens[starts[row] : (starts[row + 1] if row + 1 < len(starts) else len(self.tokens) - WINDOW) - 1]
