"""Keeping each query's best rows while a search scores them, with the filter applied on the way."""

from collections.abc import Callable

import numpy as np

from workbench.retrieval.indexes.base import Filter, Found

_PENDING = 4096
_CROWDED = 16  # If more than one score in this many may enter, it is faster to filter the whole block first.
_ROUNDING = 1e-5  # How far a matrix product may be from the exact score, as a share of the largest score.


def _under_kth(scores: np.ndarray, allowed: np.ndarray, k: int) -> np.ndarray:
    """For each query, a score that ``k`` of its allowed ones reach, or -inf. It is the k-th best of groups' maxima."""
    width = scores.shape[1] // max(1, scores.shape[1] // (4 * k))
    maxima = np.full((len(scores), width), -np.inf, np.float32)
    kept = np.where(allowed, scores, np.float32(-np.inf))
    for start in range(0, scores.shape[1] - width + 1, width):
        np.maximum(maxima, kept[:, start : start + width], out=maxima)
    maxima.partition(-k, axis=1)
    return maxima[:, -k]


class Best:
    """A faiss heap for each query. Among equal scores, the lowest rows stay if rows are offered in ascending order.

    Only the few scores above a query's ``floor``, its k-th best so far, reach the filter and the heap.
    A row must score ``above`` a value to count at all. With ``repeats``, a query may be offered a row several times.
    """

    def __init__(self, queries: int, k: int, only: Filter, above: float = -np.inf, repeats: bool = False) -> None:
        import faiss

        self._heaps, self._k, self._only = faiss.ResultHeap(queries, k, keep_max=True), k, only
        self._heaps.D.fill(max(above, float(np.finfo(np.float32).min)))
        self._floor, self._repeats = self._heaps.D[:, 0].copy(), repeats
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._room = self._full_room = min(_PENDING, queries * k // 2)

    def offer_block(
        self,
        numbers: np.ndarray,
        scores: np.ndarray,
        rows: np.ndarray,
        exactly: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Offer the ``scores``, (query, row), of the queries with these ``numbers`` for these ``rows``.

        A matrix product may round equal rows differently. ``exactly`` scores places in the block again, one by one.
        """
        good = scores > self._floor[numbers, None]
        if np.count_nonzero(good) * _CROWDED > good.size:
            good &= (allowed := self._only.allows(numbers, rows[None]))
            if np.count_nonzero(good) > 3 * self._k * len(numbers):
                slack = 0 if exactly is None else _ROUNDING * np.abs(scores).max(1)
                good &= scores >= (_under_kth(scores, allowed, self._k) - slack)[:, None]
        if good.flags.c_contiguous:
            asking, places = np.divmod(np.flatnonzero(good), len(rows))
        else:  # The scores are transposed, and are read in the order in which they lie.
            places, asking = np.divmod(np.flatnonzero(good.T), len(numbers))
        self._add(numbers[asking], scores[asking, places] if exactly is None else exactly(asking, places), rows[places])

    def offer_pairs(self, numbers: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> None:
        """Offer one score for each pair of a query's number and a row."""
        good = np.flatnonzero(scores > self._floor.take(numbers))
        self._add(numbers[good], scores[good], rows[good])

    def _add(self, numbers: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> None:
        self._pending.append((numbers, scores, rows))
        self._room -= len(numbers)
        if self._room <= 0:
            self._push()

    def _push(self) -> None:
        import faiss

        numbers, scores, rows = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending, self._room = [], self._full_room
        if self._repeats:
            new = np.flatnonzero((self._heaps.I.take(numbers, 0) != -2 - rows[:, None]).all(1))
            new = new[np.unique(rows[new] * len(self._floor) + numbers[new], return_index=True)[1]]
            numbers, scores, rows = numbers[new], scores[new], rows[new]
        allowed = self._only.allows(numbers, rows[:, None])[:, 0]
        numbers, threads = numbers[allowed], faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # A query may occur many times, and two threads must not change one heap.
        try:  # Among equal scores a heap drops its lowest id, so the ids run against the rows. -1 stays -1.
            self._heaps.add_result_subset(numbers, scores[allowed, None], -2 - rows[allowed, None])
        finally:
            faiss.omp_set_num_threads(threads)
        self._floor[numbers] = self._heaps.D[numbers, 0]

    def found(self) -> Found:
        if self._pending:
            self._push()
        self._heaps.finalize()
        rows = -2 - self._heaps.I
        return np.where(rows >= 0, self._heaps.D, -np.inf), rows
