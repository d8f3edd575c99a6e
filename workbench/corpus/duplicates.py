"""Near-duplicate detection: documents whose sets of token 13-grams have a Jaccard similarity of 0.8 or more.

MinHash proposes pairs, and each is then checked exactly, so there are no false positives. With 16 bands of 4 hashes, a
pair at exactly 0.8 is missed once in 4,600 times.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from workbench import launch
from workbench.corpus.corpus import Corpus
from workbench.corpus.splitting import mix

_GRAM, _THRESHOLD = 13, 0.8
_BANDS, _HASHES_PER_BAND = 16, 4
_CANDIDATES_PER_BAND = 8
_TOKENS_AT_ONCE = _DOCUMENTS_AT_ONCE = 1 << 18
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PERMUTATIONS = (mix(np.arange(_BANDS * _HASHES_PER_BAND), 1) | np.uint64(1)).astype(np.uint32)


@dataclass(frozen=True)
class Documents:
    """Some of one dataset's documents. ``spans(ids)`` says where they start and end in ``tokens``."""

    tokens: np.ndarray
    ids: Sequence[int] | np.ndarray
    spans: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    end_token: int

    @classmethod
    def of(cls, corpus: Corpus) -> Documents:
        """All of a corpus or view, numbered from 0."""
        starts, ends = corpus.spans()
        end_token = -1 if corpus.tokenizer is None or corpus.tokenizer.eod_id is None else corpus.tokenizer.eod_id
        return cls(corpus.tokens, range(len(corpus)), lambda ids: (starts[ids], ends[ids]), end_token)

    def only(self, ids: Sequence[int] | np.ndarray) -> Documents:
        return replace(self, ids=ids)

    def text_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each document starts, and how many tokens it has without its end token."""
        starts, ends = self.spans(np.asarray(self.ids, np.int64))
        closed = (ends > starts) & (self.tokens.take(ends - 1, mode="clip") == self.end_token)
        return starts, ends - starts - closed

    def texts(self) -> Iterator[np.ndarray]:
        """Each document's tokens, without its end token."""
        tokens = np.asarray(self.tokens)  # A plain view of a memory map is faster to slice.
        return (tokens[start : start + size] for start, size in zip(*self.text_spans(), strict=True))

    def hashes(self, with_end: bool = False) -> np.ndarray:
        """A hash of each document's tokens, the same in any corpus or Retro folder, and for any width of token."""
        end = np.array([self.end_token] if with_end else [], "<i4").tobytes()
        hashes = (xxhash.xxh3_64_intdigest(text.astype("<i4").tobytes() + end) for text in self.texts())
        return np.fromiter(hashes, np.uint64, len(self.ids))


def _grams(tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A hash of every 13-gram, and the index of each document's first hash. A shorter document counts as one gram."""
    padded = np.maximum(sizes, _GRAM)
    edges = np.cumsum(padded) - padded
    offsets = np.arange(padded.sum()) - np.repeat(edges, padded)
    stream = tokens.take(np.repeat(starts, padded) + offsets, mode="clip").astype(np.uint64) + np.uint64(1)
    stream[offsets >= np.repeat(sizes, padded)] = 0
    hashes = np.zeros(len(stream) - _GRAM + 1, np.uint64)
    for shift in range(_GRAM):
        hashes = hashes * _MULTIPLIER + stream[shift : shift + len(hashes)]
    whole = (offsets <= np.repeat(padded - _GRAM, padded))[: len(hashes)]
    counts = padded - _GRAM + 1
    return mix(hashes[whole], 0), np.cumsum(counts) - counts


class Signatures:
    """MinHash signatures of the documents of several datasets, with one row for each document that is not empty."""

    def __init__(self, datasets: list[Documents]) -> None:
        self._datasets = datasets
        columns, keys = [], [np.empty((0, _BANDS), np.uint64)]
        for number, documents in enumerate(datasets):
            ids, (starts, sizes) = np.asarray(documents.ids, np.int64), documents.text_spans()
            ids, starts, sizes = (column[sizes > 0] for column in (ids, starts, sizes))
            columns.append((np.full(len(ids), number), ids, starts, sizes))
            cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _TOKENS_AT_ONCE, prepend=-1))
            parts = (np.split(column, cuts)[1:] for column in (starts, sizes))
            with ThreadPoolExecutor(launch.usable_cores()) as threads:
                keys += threads.map(self._band_keys, itertools.repeat(documents.tokens), *parts)
        self.dataset, self.document, self._starts, self._sizes = map(np.concatenate, zip(*columns, strict=True))
        self.keys = np.concatenate(keys)
        self.gram_set = functools.lru_cache(maxsize=256)(self._read_gram_set)

    def __len__(self) -> int:
        return len(self.document)

    @staticmethod
    def _band_keys(tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        grams, edges = _grams(tokens, starts, sizes)
        short, keys = grams.astype(np.uint32), np.zeros((_BANDS, len(edges)), np.uint64)
        for number, factor in enumerate(_PERMUTATIONS):
            keys[number % _BANDS] = keys[number % _BANDS] * _MULTIPLIER + np.minimum.reduceat(short * factor, edges)
        return keys.T

    def _read_gram_set(self, row: int) -> np.ndarray:
        tokens = self._datasets[self.dataset[row]].tokens
        return np.unique(_grams(tokens, self._starts[row : row + 1], self._sizes[row : row + 1])[0])

    def copies_in(self, others: Signatures) -> dict[int, int]:
        """Map each row that nearly copies a row of ``others`` to that row.

        If ``others`` is this object, each row is compared only with earlier rows.
        """
        pairs = [np.empty((0, 2), np.int64)]
        for band in range(_BANDS):
            order = np.argsort(others.keys[:, band], kind="stable")
            first, end = (
                np.searchsorted(others.keys[order, band], self.keys[:, band], side) for side in ("left", "right")
            )
            if others is self:
                end = np.argsort(order)
            for step in range(_CANDIDATES_PER_BAND):  # Only the latest few rows of each bucket are candidates.
                rows = np.flatnonzero(end - 1 - step >= first)
                pairs.append(np.stack([rows, order[end[rows] - 1 - step]], 1))
        found: dict[int, int] = {}
        for row, other in np.unique(np.concatenate(pairs), axis=0).tolist():
            if row not in found:
                own, theirs = self.gram_set(row), others.gram_set(other)
                shared = len(np.intersect1d(own, theirs, assume_unique=True))
                if shared >= _THRESHOLD * (len(own) + len(theirs) - shared):
                    found[row] = other
        return found


def near_copies(datasets: list[Documents], among: list[Documents]) -> list[np.ndarray]:
    """For each of ``datasets``, the sorted ids of the documents that nearly copy one of ``among``.

    The smaller side's signatures are kept in memory, and the larger side is read once, a block at a time.
    """
    found = [[np.empty(0, np.int64)] for _ in datasets]
    asked, known = (sum(len(documents.ids) for documents in side) for side in (datasets, among))
    if asked and known:
        kept, read = (Signatures(datasets), among) if asked < known else (Signatures(among), datasets)
        with launch.progress(max(asked, known), "Finding near copies", "document", quiet=asked + known < 1e5) as bar:
            for number, documents in enumerate(read):
                for start in range(0, len(documents.ids), _DOCUMENTS_AT_ONCE):
                    block = Signatures([documents.only(ids := documents.ids[start : start + _DOCUMENTS_AT_ONCE])])
                    if asked < known:
                        rows = np.array(list(kept.copies_in(block)), np.int64)
                        for dataset, parts in enumerate(found):
                            parts.append(kept.document[rows[kept.dataset[rows] == dataset]])
                    else:
                        found[number].append(block.document[list(block.copies_in(kept))])
                    bar.update(len(ids))
    return [np.unique(np.concatenate(parts)) for parts in found]


def _gram_blocks(documents: Documents) -> Iterator[np.ndarray]:
    """The hashes of the documents' 13-grams, a bounded number at a time. A long document is cut with an overlap."""
    starts, sizes = documents.text_spans()
    pieces = np.where(sizes > 0, np.maximum(sizes - _GRAM, 0) // _TOKENS_AT_ONCE + 1, 0)
    skipped = (np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * _TOKENS_AT_ONCE
    starts = np.repeat(starts, pieces) + skipped
    sizes = np.minimum(np.repeat(sizes, pieces) - skipped, _TOKENS_AT_ONCE + _GRAM - 1)
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _TOKENS_AT_ONCE, prepend=-1))
    for part in zip(np.split(starts, cuts)[1:], np.split(sizes, cuts)[1:], strict=True):
        yield _grams(documents.tokens, *part)[0]


def shared_grams(asked: Documents, among: Iterable[Documents]) -> list[np.ndarray]:
    """For each document, which of its 13-grams also occur in ``among``, which is read once."""
    grams, places = np.unique(np.concatenate([np.empty(0, np.uint64), *_gram_blocks(asked)]), return_inverse=True)
    found, maybe = np.zeros(len(grams), bool), np.zeros(1 << 24, bool)
    maybe[grams >> np.uint64(40)] = True  # A table of the first bits spares most of the binary searches.
    for documents in among if len(grams) else ():
        for block in _gram_blocks(documents):
            block = block[maybe[block >> np.uint64(40)]]
            nearest = np.searchsorted(grams, block).clip(max=len(grams) - 1)
            found[nearest[grams[nearest] == block]] = True
    sizes = asked.text_spans()[1]
    return np.split(found[places], np.cumsum(np.where(sizes > 0, np.maximum(sizes - _GRAM, 0) + 1, 0))[:-1])


def copy_pairs(datasets: list[Documents], among: list[Documents]) -> np.ndarray:
    """A row for each document that nearly copies one of ``among``: its dataset and id, and then those of that one."""
    kept, pairs = Signatures(among), [np.empty((0, 4), np.int64)]
    for number, documents in enumerate(datasets if len(kept) else []):
        for start in range(0, len(documents.ids), _DOCUMENTS_AT_ONCE):
            block = Signatures([documents.only(documents.ids[start : start + _DOCUMENTS_AT_ONCE])])
            rows, others = np.array(list(block.copies_in(kept).items()), np.int64).reshape(-1, 2).T
            columns = np.full(len(rows), number), block.document[rows], kept.dataset[others], kept.document[others]
            pairs.append(np.column_stack(columns))
    return np.concatenate(pairs)
