"""Exact search by inner product or by distance, and the recall of another search against it."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench import launch
from workbench.launch.devices import free_memory
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes.base import (
    Database,
    Documents,
    Filter,
    Found,
    Index,
    Queries,
    Schedule,
    Search,
    Summary,
)
from workbench.retrieval.indexes.ranking import SPARE_CANDIDATES, PostFilter, best_first, rerank
from workbench.retrieval.indexes.stacked import Matrix

_ROWS_AT_ONCE = 1 << 17
_QUICK_ON_CPU_ROWS = 100_000  # Up to here, a GPU saves less time than importing torch takes.


def _faiss_best(block: np.ndarray, queries: np.ndarray, k: int) -> Found:
    import faiss

    return faiss.knn(queries, np.ascontiguousarray(block, np.float32), k, faiss.METRIC_INNER_PRODUCT)


def _faiss_nearest(block: np.ndarray, queries: np.ndarray, k: int) -> Found:
    import faiss

    distances, rows = faiss.knn(queries, np.ascontiguousarray(block, np.float32), k)
    return -distances, rows


class _OnDevice:
    """Searches blocks of ``vectors`` on an accelerator. They stay there for later queries, while memory allows."""

    def __init__(self, vectors: Matrix, device: str, by_distance: bool) -> None:
        self._vectors, self._device, self._by_distance = vectors, device, by_distance
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._room = free_memory(device) // 2

    def _block(self, start: int) -> tuple[Any, Any]:
        """The block and its scale. Inner products are in half precision, so it is scaled to where none overflows."""
        import torch

        if start in self._kept:
            return self._kept[start]
        block = torch.tensor(np.asarray(self._vectors[start : start + _ROWS_AT_ONCE])).to(self._device).float()
        scale = block.norm(dim=1).max().clamp_min(1e-30)
        block = block if self._by_distance else (block / scale).half()
        if block.nbytes <= self._room:
            self._kept[start], self._room = (block, scale), self._room - block.nbytes
        return block, scale

    def __call__(self, queries: Queries, count: int) -> Found:
        import torch

        asked = torch.tensor(np.asarray(queries.vectors, np.float32)).to(self._device)
        norms = asked.norm(dim=1, keepdim=True).clamp_min(1e-30)
        parts = asked.split(1024) if self._by_distance else (asked / norms).half().split(4096)
        scores, rows = asked.new_empty((len(asked), 0)), asked.new_empty((len(asked), 0), dtype=torch.int64)
        for start in range(0, len(self._vectors), _ROWS_AT_ONCE):
            block, scale = self._block(start)
            best = [
                (-torch.cdist(part, block) if self._by_distance else part @ block.T).topk(min(count, len(block)))
                for part in parts
            ]
            found, places = (torch.cat(column) for column in zip(*best, strict=True))
            scores = torch.cat([scores, -found.square() if self._by_distance else found.float() * norms * scale], 1)
            scores, order = (each[:, :count] for each in scores.sort(dim=1, descending=True, stable=True))
            rows = torch.cat([rows, places + start], 1).gather(1, order)
        return scores.cpu().numpy(), rows.cpu().numpy()


def _brute_force(vectors: Matrix, queries: Queries, count: int, by_distance: bool = False) -> Found:
    asked = np.ascontiguousarray(queries.vectors, np.float32)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        block = vectors[start : start + _ROWS_AT_ONCE]
        scores, rows = (_faiss_nearest if by_distance else _faiss_best)(block, asked, min(count, len(block)))
        if start == 0:
            best = scores, rows
        else:
            best = best_first(np.hstack([best[0], scores]), np.hstack([best[1], rows + start]), count)
    return best


def exact_search(vectors: Matrix, queries: np.ndarray, k: int) -> Found:
    _, rows = _brute_force(vectors, Queries(queries), min(k + SPARE_CANDIDATES, len(vectors)))
    return rerank(vectors, queries, rows, k)


def open_exact(vectors: Matrix, device: str = "cpu", by_distance: bool = False) -> Search:
    """Exact search with a filter. A GPU proposes in half precision, so twice as many candidates are rescored."""
    if device == "cpu":
        propose = partial(_brute_force, vectors, by_distance=by_distance)
        return PostFilter(propose, len(vectors), vectors, by_distance=by_distance)
    return PostFilter(_OnDevice(vectors, device, by_distance), len(vectors), vectors, 2, by_distance=by_distance)


class ExactIndex(Index):
    name = "exact"

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        return open_exact(database.vectors, device, database.by_distance)

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        return Schedule("cpu" if device == "auto" and rows <= _QUICK_ON_CPU_ROWS else launch.resolve_device(device))


class RecallTest:
    """Measures recall@k on some queries. Every tuner uses it, and so does ``compare_indexes``.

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
        cls,
        vectors: Matrix,
        documents: Documents | None,
        seed: int,
        k: int = 10,
        count: int = 500,
        by_distance: bool = False,
    ) -> Self:
        """Take a sample of the vectors as the queries. A query may not find itself, or a row of its own group."""
        sample = sample_rows(len(vectors), count, seed)
        groups = np.asarray if documents is None else documents.groups
        forbidden = None if documents is None else documents.document_rows(sample)
        others = Filter(lambda numbers, rows: groups(rows) != groups(sample[numbers])[:, None], forbidden)
        return cls(vectors, vectors[sample], k, others, by_distance)

    def _scored(self, rows: np.ndarray) -> Found:
        scores, rows = rerank(self._vectors, self.queries, rows, self._k, self._by_distance)
        zero = (scores == 0) & (not self._by_distance)
        zero[zero] = ~self._vectors[rows[zero]].any(1)
        return np.where(zero, -np.inf, scores), np.where(zero, -1, rows)

    def recall_of(self, rows: np.ndarray) -> float:
        """The recall of the (query, k) rows that a search found for ``queries``."""
        hits, wanted = (self._scored(rows)[0] >= self._least_score).sum(1), (self.true_rows >= 0).sum(1)
        return float(np.minimum(hits, wanted).sum() / wanted.sum()) if wanted.any() else 1.0

    def measure(self, search: Search) -> float:
        return self.recall_of(search(Queries(self.queries), self._k, self._only)[1])
