"""The adapter for a user's own index: an object with ``build(vectors)`` and ``search(queries, k)``."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes.base import Database, Filter, Found, Index, Queries, Search, Summary, Task
from workbench.retrieval.indexes.ranking import best_first, nothing_found, post_filter
from workbench.retrieval.indexes.tuning import RecallTest
from workbench.retrieval.own_state import digest_state

OWN = "own "
_TRIED_QUERIES, _TRIED_ROWS = 500, 32


class OwnIndex(Index):
    """Nothing is stored. The user's object is built once in memory, and workers receive a copy of it."""

    def __init__(self, source: Any) -> None:
        self.name = f"{OWN}{type(source).__name__} {getattr(source, 'fingerprint', '')}".strip()
        self.opaque = getattr(source, "fingerprint", None) is None  # Then it can change, and keep its name.
        self.state = digest_state(source) if self.opaque else None  # Read now, because building changes it.
        self._source, self._size = source, 0

    def build(self, task: Task) -> Summary:
        return self._try_out(task.open_database(), task.seed)

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        if not self._size:
            self._source.build(database.vectors)
            self._size = len(database.vectors)
        return self._search

    def _search(self, queries: Queries, k: int, only: Filter) -> Found:
        def propose(numbers: np.ndarray, count: int) -> Found:
            return self._propose(queries.take(asking[numbers]), count)

        (scores, rows), asking = nothing_found(len(queries), k), np.flatnonzero(np.any(queries.vectors, axis=1))
        scores[asking], rows[asking] = post_filter(propose, len(asking), k, only.take(asking), self._size)
        return scores, rows

    def confirm(self, database: Database, summary: Summary, seed: int) -> bool:
        """Whether the stored ``summary`` still holds: the state is the same, or else the sampled answers are."""
        if self.state is not None and self.state == summary.get("state"):
            return True
        found = self._try_out(database, seed)
        return all(found[name] == summary[name] for name in ("recall", "answers") if name in summary)

    def _try_out(self, database: Database, seed: int) -> Summary:
        """Measure the recall, and take a digest of the rows that the index finds for a sample of queries."""
        search = self.open(database, Path(), {})
        queries = np.asarray(database.vectors[sample_rows(self._size, _TRIED_QUERIES, seed)], np.float32)
        answers = store.fingerprint(self._propose(Queries(queries), min(_TRIED_ROWS, self._size))[1])
        recall = RecallTest.of_own_rows(database.vectors, database.documents, seed).measure(search).mean
        return {"recall": recall, "answers": answers, "state": self.state}

    def _propose(self, queries: Queries, k: int) -> Found:
        scores, rows = map(np.asarray, self._source.search(queries.vectors, k))
        shaped = rows.ndim == 2 and scores.shape == rows.shape and len(rows) == len(queries)
        if not shaped or rows.dtype.kind not in "iu" or rows.max(initial=-1) >= self._size:
            raise InvalidValue(
                f"The {self.name} gave shapes {scores.shape} and {rows.shape} for {len(queries)} queries; search must "
                f"return scores, then whole-number rows below {self._size:,}, both of shape (queries, k)."
            )
        return best_first(scores, np.maximum(rows.astype(np.int64), -1), k)
