"""Exact search by inner product or by distance, and the recall of another search against it."""

from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from workbench import launch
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


def _torch_nearest(block: np.ndarray, queries: np.ndarray, k: int, device: str) -> Found:
    import torch

    database, asked = (torch.tensor(np.asarray(part), device=device).float() for part in (block, queries))
    best = [torch.cdist(part, database).topk(k, largest=False) for part in asked.split(1024)]
    distances, rows = (torch.cat(column).cpu().numpy() for column in zip(*best, strict=True))
    return -(distances**2), rows


def _torch_best(block: np.ndarray, queries: np.ndarray, k: int, device: str) -> Found:
    """Multiply in half precision. Both sides are scaled first, so that no product overflows."""
    import torch

    database, asked = (torch.tensor(np.asarray(part), dtype=torch.float32, device=device) for part in (block, queries))
    scale, norms = database.norm(dim=1).max().clamp_min(1e-30), asked.norm(dim=1, keepdim=True).clamp_min(1e-30)
    database = (database / scale).half()
    best = [(part @ database.T).topk(k) for part in (asked / norms).half().split(4096)]
    scores = torch.cat([part.values for part in best]).float() * norms * scale
    return scores.cpu().numpy(), torch.cat([part.indices for part in best]).cpu().numpy()


def _brute_force(vectors: Matrix, device: str, queries: Queries, count: int, by_distance: bool = False) -> Found:
    asked = np.ascontiguousarray(queries.vectors, np.float32)
    on_cpu, on_gpu = (_faiss_nearest, _torch_nearest) if by_distance else (_faiss_best, _torch_best)
    search = on_cpu if device == "cpu" else partial(on_gpu, device=device)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        block = vectors[start : start + _ROWS_AT_ONCE]
        scores, rows = search(block, asked, min(count, len(block)))
        if start == 0:
            best = scores, rows
        else:
            best = best_first(np.hstack([best[0], scores]), np.hstack([best[1], rows + start]), count)
    return best


def exact_search(vectors: Matrix, queries: np.ndarray, k: int) -> Found:
    _, rows = _brute_force(vectors, "cpu", Queries(queries), min(k + SPARE_CANDIDATES, len(vectors)))
    return rerank(vectors, queries, rows, k)


def open_exact(vectors: Matrix, device: str = "cpu", by_distance: bool = False) -> Search:
    """Exact search with a filter. A GPU proposes in half precision, so twice as many candidates are rescored."""
    propose, depth = partial(_brute_force, vectors, device, by_distance=by_distance), 1 if device == "cpu" else 2
    return PostFilter(propose, len(vectors), vectors, depth, by_distance=by_distance)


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
