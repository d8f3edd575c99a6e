"""Exact search by inner product or by distance."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch
from workbench.launch.devices import free_memory
from workbench.retrieval.blocks import row_ranges
from workbench.retrieval.indexes.base import Database, Filter, Found, Index, Queries, Schedule, Search, Summary
from workbench.retrieval.indexes.ranking import SPARE_CANDIDATES, Rescored, inner_products, post_filter, rerank
from workbench.retrieval.indexes.selection import Best
from workbench.retrieval.indexes.stacked import Matrix

_ROWS_AT_ONCE = 1 << 17  # On an accelerator.
_SCORES_AT_ONCE, _QUERIES_AT_ONCE = 1 << 19, 512
_QUICK_ON_CPU_ROWS = 100_000  # Up to here, a GPU saves less time than importing torch takes.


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

    def __call__(self, queries: Queries, k: int, only: Filter) -> Found:
        def propose(numbers: np.ndarray, count: int) -> Found:
            return self._best(queries.take(numbers), count)

        return post_filter(propose, len(queries), k, only, len(self._vectors), whole_ties=True)

    def _best(self, queries: Queries, count: int) -> Found:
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


def _rescore(
    block: np.ndarray, offsets: np.ndarray, asked: np.ndarray, numbers: np.ndarray, places: np.ndarray
) -> np.ndarray:
    return np.asarray(inner_products(block, places, asked, numbers) + offsets[places])


def scan(vectors: Matrix, by_distance: bool, queries: Queries, k: int, only: Filter) -> Found:
    """Score every row. With ``by_distance``, the scores give the order of the distances, but are not distances."""
    asked, best = np.asarray(queries.vectors), Best(len(queries), k, only)
    step = _SCORES_AT_ONCE // min(max(len(asked), 16), _QUERIES_AT_ONCE)
    for rows in row_ranges(len(vectors), step):
        block = np.ascontiguousarray(vectors[rows[0] : rows[-1] + 1], np.float32)
        offsets = -0.5 * np.einsum("rd,rd->r", block, block) if by_distance else np.zeros(len(block), np.float32)
        for numbers in row_ranges(len(asked), _QUERIES_AT_ONCE):
            scores = (part := asked[numbers]) @ block.T
            if by_distance:
                scores += offsets
            best.offer_block(numbers, scores, rows, partial(_rescore, block, offsets, part))
    return best.found()


def open_exact(vectors: Matrix, device: str = "cpu", by_distance: bool = False) -> Search:
    """Exact search with a filter. A GPU proposes in half precision, so twice as many candidates are rescored."""
    if device == "cpu":
        return Rescored(partial(scan, vectors, by_distance), vectors, 1, by_distance)
    return Rescored(_OnDevice(vectors, device, by_distance), vectors, 2, by_distance)


def exact_search(vectors: Matrix, queries: np.ndarray, k: int) -> Found:
    """Without a filter. A zero vector ties with every row, and finds the first."""
    asked, count = Queries(np.ascontiguousarray(queries, np.float32)), min(k + SPARE_CANDIDATES, len(vectors))
    return rerank(vectors, queries, scan(vectors, False, asked, count, Filter())[1], k)


class ExactIndex(Index):
    name = "exact"

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        return open_exact(database.vectors, device, database.by_distance)

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        return Schedule("cpu" if device == "auto" and rows <= _QUICK_ON_CPU_ROWS else launch.resolve_device(device))
