"""BM25 without scoring every row: a query reads only the rows that have one of its most telling words.

Those rows get their full scores. As in an IVF index, all the queries that chose a word score its rows together.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from workbench.retrieval.blocks import row_ranges, spanned
from workbench.retrieval.indexes.base import Filter, Found
from workbench.retrieval.indexes.postings import Postings, rarity
from workbench.retrieval.indexes.selection import Best

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_QUERIES_AT_ONCE, _ROWS_AT_ONCE, _COUNTS_AT_ONCE = 64, 4096, 1 << 25
_LEAST_SHARING, _NEIGHBORING_QUERIES = 4, 8


def _prices(postings: Postings, counts: csr_array) -> csr_array:
    """(query, word): the least budget, in rows read, with which the query chooses the word. Its first word costs 1.

    Words go by the rows that have them, over the square of their weight in the query. That order found the most.
    """
    sizes, frequency = np.diff(counts.indptr), postings.frequency(counts.indices)
    worth = counts.data * rarity(frequency, postings.size)
    order = np.lexsort((frequency / worth**2, np.repeat(np.arange(len(sizes)), sizes)))
    spent = np.concatenate([[0], frequency[order].cumsum()])
    before, prices = spent[:-1] - np.repeat(spent[counts.indptr[:-1]], sizes), counts.astype(np.int64)
    prices.data[order] = np.where(before > 0, before + frequency[order] * 3 // 4, 1)
    return prices


def budgets_needed(postings: Postings, counts: csr_array, rows: np.ndarray) -> np.ndarray:
    """The least budget with which each query reads each of its ``rows``, (query, target). For -1 it is infinite."""
    prices = _prices(postings, counts)[np.repeat(np.arange(len(rows)), rows.shape[1])].astype(np.float64)
    inverse = prices.power(-1).multiply(postings.by_row[np.maximum(rows, 0).ravel()] > 0).max(1).toarray()
    with np.errstate(divide="ignore"):
        return np.where(rows >= 0, np.round(1 / inverse.reshape(rows.shape)), np.inf)


def _lists(postings: Postings, counts: csr_array, budget: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some queries' numbers, and rows for them to score. Rare words come first, since they find the best rows."""
    chosen, by_word = _prices(postings, counts), postings.by_word
    chosen.data[chosen.data > budget] = 0
    # Too few queries share a rare word to pay for a step of its own. Neighboring queries read theirs in one step.
    rare = chosen.copy()
    rare.data[postings.frequency(rare.indices) * counts.shape[0] >= _LEAST_SHARING * postings.size] = 0
    rare.eliminate_zeros()
    for numbers in row_ranges(counts.shape[0], _NEIGHBORING_QUERIES):
        words = np.unique(rare.indices[rare.indptr[numbers[0]] : rare.indptr[numbers[-1] + 1]])
        yield numbers, np.unique(by_word[words].indices)
    askers = (chosen - rare).tocsc()
    words = np.flatnonzero(np.diff(askers.indptr))
    for word in words[np.argsort(postings.frequency(words), kind="stable")].tolist():
        yield (
            askers.indices[askers.indptr[word] : askers.indptr[word + 1]],
            by_word.indices[by_word.indptr[word] : by_word.indptr[word + 1]],
        )


def search_pruned(postings: Postings, counts: csr_array, k: int, only: Filter, budget: int) -> Found:
    best, vocabulary = Best(counts.shape[0], k, only, above=0, repeats=True), counts.shape[1]
    step = min(_QUERIES_AT_ONCE, max(1, _COUNTS_AT_ONCE // vocabulary))
    zeros, sizes = np.zeros(vocabulary * step, np.float32), np.diff(counts.indptr)
    for asking, listed in _lists(postings, counts, budget):
        for first in range(0, len(listed), _ROWS_AT_ONCE):
            weights = postings.by_row[rows := listed[first : first + _ROWS_AT_ONCE].astype(np.int64)]
            for numbers in np.array_split(asking.astype(np.int64), -(-len(asking) // step)):
                entries = spanned(counts.indptr[numbers], sizes[numbers])
                places = counts.indices[entries], np.repeat(np.arange(len(numbers)), sizes[numbers])
                table = zeros[: vocabulary * len(numbers)].reshape(vocabulary, -1)
                table[places] = counts.data[entries]
                best.offer_block(numbers, (weights @ table).T, rows)
                table[places] = 0
    return best.found()
