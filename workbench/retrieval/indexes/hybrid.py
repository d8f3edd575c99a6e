"""BM25 and inner products together: each is standardised over all rows for the query, and the two are added."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from workbench.retrieval.indexes.base import Database, Found, Queries, best_first
from workbench.retrieval.indexes.bm25 import Bm25Index

_SCORES_AT_ONCE = 1 << 23
_ROWS_AT_ONCE = 1 << 15


def _standardise(scores: np.ndarray) -> np.ndarray:
    """In place. Scores that are all equal say nothing, and become zeros."""
    scores -= scores.mean(1, np.float64, keepdims=True)
    spread = np.sqrt(np.einsum("qr,qr->q", scores, scores) / scores.shape[1])[:, None]
    scores *= np.divide(1, spread, np.zeros_like(spread), where=spread > 1e-12)
    return scores


class HybridIndex(Bm25Index):
    name = "hybrid"
    uses_vectors = True

    def load(self, database: Database, folder: Path, summary: dict[str, Any]) -> None:
        super().load(database, folder, summary)
        self._vectors = np.asarray(database.vectors)

    def search(self, queries: Queries, k: int) -> Found:
        assert queries.texts is not None and queries.vectors is not None
        size, lexical = len(self._vectors), self.scores(queries.texts)
        step, kept = max(1, _SCORES_AT_ONCE // size), min(k, size)
        scores, rows = np.zeros((len(queries), kept), np.float32), np.full((len(queries), kept), -1)
        for first in range(0, len(queries), step):
            vectors = np.asarray(queries.vectors[first : first + step], np.float32)
            total = np.empty((len(vectors), size), np.float32)
            for start in range(0, size, _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                total[:, part] = vectors @ self._vectors[part].astype(np.float32, copy=False).T
            total = _standardise(total) + _standardise(np.stack([next(lexical) for _ in vectors]))
            best = np.argpartition(total, -kept, axis=1)[:, -kept:]
            scores[first : first + step] = np.take_along_axis(total, best, 1)
            rows[first : first + step] = np.where(total.any(1, keepdims=True), best, -1)
        return best_first(scores, rows, k)
