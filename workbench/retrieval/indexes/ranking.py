"""From candidates to results: filtering, exact rescoring and sorting. Equal scores are ordered by row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench.retrieval.indexes.base import Filter, Found, Queries
from workbench.retrieval.indexes.stacked import Matrix, take_rows

SPARE_CANDIDATES = 4  # Rescoring takes a few more than k, because approximate scores can swap close rows.
_MOST_CANDIDATES = 1 << 23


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


def probe_until_full(
    search: Callable[[np.ndarray, int], Found], queries: np.ndarray, probes: int, most: int, factor: int
) -> Found:
    """Run ``search(queries, probes)``. A query that finds too few rows is repeated with ``factor`` times the probes."""
    scores, rows = search(queries, probes)
    while probes < most and len(short := np.flatnonzero(rows[:, -1] < 0)):
        probes *= factor
        scores[short], rows[short] = search(queries[short], probes)
    return scores, rows


@dataclass(frozen=True)
class PostFilter:
    """A ``Search`` by post-filtering: it asks ``propose`` for more and more rows until enough of them are allowed."""

    propose: Callable[[Queries, int], Found]  # The best rows without a filter. It gives -1 only if there are no more.
    size: int  # The rows in the database.
    rescore: Matrix | None = None  # The stored vectors, if the proposed scores are only approximate.
    depth: int = 1  # How many candidates are rescored for each result.
    uses_texts: bool = False
    by_distance: bool = False

    def __call__(self, queries: Queries, k: int, only: Filter) -> Found:
        scores, rows = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
        needed = k if self.rescore is None else k * self.depth + SPARE_CANDIDATES
        todo, fetch = np.arange(len(queries)), needed + max(8, k // 2)
        if queries.vectors is not None and not (self.uses_texts or self.by_distance):
            todo = todo[queries.vectors.any(1)]  # A zero vector is equally near to every row, so it finds none.
        while len(todo):
            fetch, short = min(fetch, self.size), []
            for part in np.array_split(todo, min(len(todo), -(-len(todo) * fetch // _MOST_CANDIDATES))):
                found_scores, found = self.propose(queries.take(part), fetch)
                usable = (found >= 0) & only.allows(part, np.maximum(found, 0))
                done = (usable.sum(1) >= needed) | (found < 0).any(1) | (fetch >= self.size)
                short.append(part[~done])
                first = np.argsort(~usable[done], axis=1, kind="stable")[:, :needed]
                kept, part = np.take_along_axis(np.where(usable, found, -1)[done], first, 1), part[done]
                if self.rescore is None or queries.vectors is None:
                    scores[part], rows[part] = best_first(np.take_along_axis(found_scores[done], first, 1), kept, k)
                else:
                    scores[part], rows[part] = rerank(self.rescore, queries.vectors[part], kept, k, self.by_distance)
            todo = np.concatenate(short)
            forbidden = int(np.median(only.forbidden[todo])) if only.forbidden is not None and len(todo) else 0
            fetch = max(4 * fetch, fetch + forbidden)
        return scores, rows
