"""Exact inner-product search over the stored vectors, and the recall of other indexes against it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes.base import Database, Found, Index, Queries, best_first, rerank

_ROWS_AT_ONCE = 1 << 17
_RECALL_QUERIES = 500


def exact_search(vectors: np.ndarray, queries: np.ndarray, k: int) -> Found:
    import faiss

    queries = np.ascontiguousarray(queries, np.float32)
    scores, rows = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        block = np.ascontiguousarray(vectors[start : start + _ROWS_AT_ONCE], np.float32)
        new_scores, new_rows = faiss.knn(queries, block, min(k, len(block)), faiss.METRIC_INNER_PRODUCT)
        new_rows += start
        scores, rows = best_first(np.hstack([scores, new_scores]), np.hstack([rows, new_rows]), k)
    return rerank(vectors, queries, rows, k)


class ExactIndex(Index):
    name = "exact"

    def load(self, database: Database, folder: Path, summary: dict[str, Any]) -> None:
        self._vectors = database.vectors

    def search(self, queries: Queries, k: int) -> Found:
        assert queries.vectors is not None
        return exact_search(self._vectors, queries.vectors, k)


class RecallTest:
    """Recall@10 on a sample of the database's own rows. Finding the query itself does not count."""

    def __init__(self, vectors: np.ndarray, seed: int) -> None:
        rows = sample_rows(len(vectors), _RECALL_QUERIES, seed)
        self._rows = rows[vectors[rows].any(1)]
        self._vectors, self._k = vectors, min(10, len(vectors) - 1)
        self._queries = np.asarray(vectors[self._rows], np.float32)
        self._needed = self._others(exact_search(vectors, self._queries, self._k + 1)[1])[:, -1:]

    def _others(self, rows: np.ndarray) -> np.ndarray:
        return rerank(self._vectors, self._queries, np.where(rows == self._rows[:, None], -1, rows), self._k)[0]

    def __call__(self, index: Index) -> float:
        """A row that scores as well as the tenth true neighbour is a hit, so ties are not held against an index."""
        if self._needed.size == 0:
            return 1.0
        return float((self._others(index.search(Queries(self._queries), self._k + 1)[1]) >= self._needed).mean())
