"""From candidates to results: filtering, exact rescoring and sorting. Equal scores are ordered by row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from workbench.retrieval.blocks import row_ranges, sample_rows
from workbench.retrieval.indexes.base import Filter, Found, Queries, Search
from workbench.retrieval.indexes.stacked import Matrix, take_rows

SPARE_CANDIDATES = 4  # Rescoring takes a few more than k, because approximate scores can swap close rows.
_MOST_CANDIDATES = 1 << 23
_ROWS_PER_CANDIDATE = 128  # Scanning this many rows takes about as long as fetching one more candidate.
_SAMPLED_ROWS = 128

Probing = Callable[[Queries, int, Filter, int], Found]  # A ``Search`` that also takes how widely to search.


def best_first(scores: np.ndarray, rows: np.ndarray, k: int) -> Found:
    """The ``k`` best of each query's candidates, padded with -1."""
    scores = np.where(rows >= 0, scores, -np.inf).astype(np.float32)
    order = np.argsort(-scores, axis=1, kind="stable")
    ranked = np.take_along_axis(scores, order, 1)
    tied = np.flatnonzero(((ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] > -np.inf)).any(1))
    order[tied] = np.lexsort((rows[tied], -scores[tied]), axis=1)  # This sort is slower, so only ties get it.
    order = order[:, :k]
    padding = ((0, 0), (0, k - order.shape[1]))
    return (
        np.pad(np.take_along_axis(scores, order, 1), padding, constant_values=-np.inf),
        np.pad(np.take_along_axis(rows, order, 1).astype(np.int64), padding, constant_values=-1),
    )


def rerank(vectors: Matrix, queries: np.ndarray, rows: np.ndarray, k: int, by_distance: bool = False) -> Found:
    """Score candidates exactly, and keep ``k``. A score does not depend on the batch, so equal vectors always tie."""
    scores = np.empty(rows.shape, np.float32)
    step = max(1, (1 << 18) // max(1, rows.shape[1] * vectors.shape[1]))
    queries = np.asarray(queries, np.float32)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        gathered = take_rows(vectors, rows[part]).astype(np.float32, copy=False)
        if by_distance:
            gathered -= queries[part, None]
            scores[part] = -np.einsum("qcd,qcd->qc", gathered, gathered)
        else:
            scores[part] = np.einsum("qcd,qd->qc", gathered, queries[part])
    return best_first(scores, rows, k)


def inner_products(vectors: np.ndarray, rows: np.ndarray, queries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The inner product of ``vectors[rows[i]]`` and ``queries[numbers[i]]``, for each i. Equal vectors tie."""
    import faiss

    if vectors.dtype != np.float32 or not vectors.flags.c_contiguous:  # Otherwise faiss reads the rows in place.
        distinct, rows = np.unique(rows, return_inverse=True)
        vectors = np.ascontiguousarray(vectors[distinct], np.float32)
    scores, queries = np.empty(len(rows), np.float32), np.ascontiguousarray(queries, np.float32)
    arrays = vectors, np.ascontiguousarray(rows, np.int64), queries, np.ascontiguousarray(numbers, np.int64), scores
    faiss.pairwise_indexed_inner_product(vectors.shape[1], len(rows), *map(faiss.swig_ptr, arrays))
    return scores


def nothing_found(queries: int, k: int) -> Found:
    return np.full((queries, k), -np.inf, np.float32), np.full((queries, k), -1)


def _batches(numbers: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """These queries, in groups whose ``count`` candidates each fit in memory."""
    return (numbers[part] for part in row_ranges(len(numbers), max(1, _MOST_CANDIDATES // count)))


def probe_until_full(
    search: Probing, queries: Queries, k: int, only: Filter, probes: int, most: int, size: int, repeats: bool = True
) -> Found:
    """Search a database of ``size`` rows with ``probes``. A query that finds too few is repeated, up to the ``most``.

    A query that may find only a small share of the rows starts with more probes in proportion, to keep its recall.
    """
    sample, widths = sample_rows(size, _SAMPLED_ROWS, 0), np.empty(len(queries), np.int64)
    for part in row_ranges(len(queries)):
        allowed = np.maximum(only.allows(part, sample[None]).sum(1), 1)
        widths[part] = np.minimum(most, probes << np.log2(len(sample) / allowed).round().astype(np.int64))
    (scores, rows), todo = nothing_found(len(queries), k), np.ones(len(queries), bool)
    while todo.any():
        part = np.flatnonzero(todo & (widths == (width := int(widths[todo].min()))))
        scores[part], rows[part] = search(queries.take(part), k, only.take(part), width)
        todo[part], widths[part] = (rows[part, -1] < 0) & (width < most and repeats), min(most, 4 * width)
    return scores, rows


@dataclass(frozen=True)
class Rescored:
    """A ``Search`` that scores the candidates of another exactly, from the stored vectors."""

    propose: Search
    vectors: Matrix
    depth: int = 1  # How many candidates are rescored for each result.
    by_distance: bool = False

    def __call__(self, queries: Queries, k: int, only: Filter) -> Found:
        asked, size = np.asarray(queries.vectors), len(self.vectors)
        (scores, rows), count = nothing_found(len(queries), k), min(k * self.depth + SPARE_CANDIDATES, size)
        # By inner product, a zero vector is equally near to every row, so it finds none.
        hopeful = (asked.any(1) | self.by_distance) & (only.own_sizes(len(queries)) < size)
        for part in _batches(np.flatnonzero(hopeful), count):
            found = self.propose(Queries(np.ascontiguousarray(asked[part], np.float32)), count, only.take(part))[1]
            scores[part], rows[part] = rerank(self.vectors, asked[part], found, k, self.by_distance)
        return scores, rows


def post_filter(
    propose: Callable[[np.ndarray, int], Found],
    queries: int,
    k: int,
    only: Filter,
    size: int,
    scan: Callable[[np.ndarray], Found] | None = None,
    whole_ties: bool = False,
) -> Found:
    """Filter for an index of ``size`` rows that cannot: ask it for more and more rows, until enough are allowed.

    ``propose`` gives the best rows of the queries with some numbers, best first, and -1 only if there are no more.
    Queries that would need very many, such as a long document's, go to ``scan`` instead, if there is one.
    ``whole_ties`` fetches every row that ties with the last result, so that the lowest rows win.
    """
    (scores, rows), own = nothing_found(queries, k), only.own_sizes(queries)
    todo, fetch = np.arange(queries), k + max(8, k // 2)
    longest = max(_ROWS_PER_CANDIDATE, size // _ROWS_PER_CANDIDATE)  # It is the same for every k, the tuner's too.
    most = max(4 * fetch, longest)
    while len(todo):
        if scan is not None and (far := (own[todo] > longest) | (fetch > most)).any():
            part, todo = todo[far], todo[~far]
            scores[part], rows[part] = scan(part)
        fetch, short = min(fetch, size), [todo[:0]]
        for part in _batches(todo, fetch):
            found_scores, found = propose(part, fetch)
            usable = (found >= 0) & only.allows(part, np.maximum(found, 0))
            settled = usable & (found_scores > found_scores[:, -1:]) if whole_ties else usable
            done = (settled.sum(1) >= k) | (found < 0).any(1) | (fetch >= size)
            short.append(part[~done])
            scores[part[done]], rows[part[done]] = best_first(found_scores[done], np.where(usable, found, -1)[done], k)
        todo = np.concatenate(short)
        fetch = max(4 * fetch, fetch + int(np.median(own[todo])) if len(todo) else 0)
    return scores, rows
