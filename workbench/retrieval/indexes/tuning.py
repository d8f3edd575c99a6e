"""Measuring the recall of a search against exact search, as every tuner does."""

import math
from typing import NamedTuple, Self

import numpy as np

from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes.base import Documents, Filter, Found, Queries, Search
from workbench.retrieval.indexes.exact import open_exact
from workbench.retrieval.indexes.ranking import rerank
from workbench.retrieval.indexes.stacked import Matrix

QUERIES = 1000


class Recall(NamedTuple):
    """``assured`` is ``mean`` less two standard errors. Tuners meet their target with it, so that other queries do."""

    mean: float
    assured: float

    @classmethod
    def of(cls, hits: np.ndarray, wanted: np.ndarray) -> Self:
        """From each query's number of hits, and of true neighbors."""
        if not (asked := wanted > 0).any():
            return cls(1.0, 1.0)
        shares, mean = np.minimum(hits, wanted)[asked] / wanted[asked], np.minimum(hits, wanted).sum() / wanted.sum()
        return cls(float(mean), float(mean - 2 * shares.std() / math.sqrt(len(shares))))


def other_groups(documents: Documents | None, sample: np.ndarray) -> Filter:
    """For queries that are these rows: none may find itself, or a row of its own group."""
    groups = np.asarray if documents is None else documents.groups
    own, theirs = None if documents is None else documents.document_spans(sample), groups(sample)
    return Filter(lambda numbers, rows: groups(rows) != theirs[numbers, None], own)


class RecallTest:
    """Measures recall@k among vectors. Every tuner of vectors uses it, and so does ``compare_indexes``.

    A row that scores as well as the k-th true neighbor is a hit, so an index is free to break ties in another way.
    A zero vector is similar to nothing, so it is never a true neighbor or a hit.
    """

    def __init__(self, vectors: Matrix, queries: np.ndarray, k: int, only: Filter, by_distance: bool = False) -> None:
        self._vectors, self.queries, self._k, self._only = vectors, np.asarray(queries, np.float32), k, only
        self._by_distance, exact = by_distance, open_exact(vectors, by_distance=by_distance)
        scores, self.true_rows = self._scored(exact(Queries(self.queries), k, only)[1])
        self._least_score = np.where(self.true_rows >= 0, scores, np.inf).min(1, keepdims=True)

    @classmethod
    def of_own_rows(
        cls, vectors: Matrix, documents: Documents | None, seed: int, k: int = 10, by_distance: bool = False
    ) -> Self:
        sample = sample_rows(len(vectors), QUERIES, seed)
        return cls(vectors, vectors[sample], k, other_groups(documents, sample), by_distance)

    def _scored(self, rows: np.ndarray) -> Found:
        scores, rows = rerank(self._vectors, self.queries, rows, self._k, self._by_distance)
        zero = (scores == 0) & (not self._by_distance)
        zero[zero] = ~self._vectors[rows[zero]].any(1)
        return np.where(zero, -np.inf, scores), np.where(zero, -1, rows)

    def recall_of(self, rows: np.ndarray) -> Recall:
        """The recall of the (query, k) rows that a search found for ``queries``."""
        return Recall.of((self._scored(rows)[0] >= self._least_score).sum(1), (self.true_rows >= 0).sum(1))

    def measure(self, search: Search) -> Recall:
        return self.recall_of(search(Queries(self.queries), self._k, self._only)[1])
