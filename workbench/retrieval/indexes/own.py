"""The user's own index: an object with ``build(vectors)`` and ``search(queries, k) -> (scores, rows)``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import InvalidValue
from workbench.retrieval.indexes.base import Database, Found, Index, Queries, best_first
from workbench.retrieval.indexes.exact import RecallTest

OWN = "own "


class OwnIndex(Index):
    """It is not stored: it is built again in each process that searches it."""

    def __init__(self, source: Any) -> None:
        if not all(callable(getattr(source, method, None)) for method in ("build", "search")):
            raise InvalidValue(
                f"index={source!r:.200} is not valid; give 'auto', 'exact', 'lsh', 'bm25', 'hybrid', a faiss "
                "factory string, or an object with build(vectors) and search(queries, k)."
            )
        self.name = f"{OWN}{type(source).__name__} {getattr(source, 'fingerprint', '')}".strip()
        self.opaque = not hasattr(source, "fingerprint")
        self._source, self._size = source, 0

    def unloaded(self) -> Index:
        return self

    def save(self, database: Database, folder: Path, seed: int) -> dict[str, Any]:
        self.load(database, folder, {})
        return {"recall": RecallTest(database, seed)(self)}

    def load(self, database: Database, folder: Path, summary: dict[str, Any]) -> None:
        if not self._size:
            self._source.build(database.vectors)
            self._size = len(database.vectors)

    def search(self, queries: Queries, k: int) -> Found:
        scores, rows = map(np.asarray, self._source.search(queries.vectors, k))
        shaped = rows.ndim == 2 and scores.shape == rows.shape and len(rows) == len(queries)
        if not shaped or rows.dtype.kind not in "iu" or rows.max(initial=-1) >= self._size:
            raise InvalidValue(
                f"The {self.name} gave shapes {scores.shape} and {rows.shape} for {len(queries)} queries; search must "
                f"return scores, then whole-number rows below {self._size:,}, both of shape (queries, k)."
            )
        return best_first(scores, np.maximum(rows.astype(np.int64), -1), k)
