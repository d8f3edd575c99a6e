"""Any faiss index, tuned to a recall target, with its candidates scored exactly from the stored vectors."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch
from workbench.errors import Damaged, InvalidValue
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes.base import Database, Found, Index, Queries, rerank
from workbench.retrieval.indexes.exact import RecallTest

_FILE = "index.faiss"
_TARGET_RECALL = 0.96
_ROWS_AT_ONCE = 1 << 16


def automatic_factory(rows: int) -> str:
    return f"IVF{2 ** round(math.log2(2 * math.sqrt(rows)))},SQ8"


class FaissIndex(Index):
    def __init__(self, factory: str) -> None:
        self.name = factory
        lists = re.search(r"IVF(\d+)", factory)
        self._lists = int(lists[1]) if lists else 0
        codes = re.search(r"(?<!O)PQ\d+(?:x(\d+))?", factory)
        self._centroids = max(self._lists, 2 ** int(codes[1] or 8) if codes else 0, 256 * ("OPQ" in factory))

    def unloaded(self) -> Index:
        return FaissIndex(self.name)

    def default_workers(self, queries: int) -> int:
        return launch.usable_cores() if queries > 100_000 else 1

    def _create(self, dim: int) -> Any:
        import faiss

        # faiss's LSH compares codes by Hamming distance, and refuses another metric.
        metric = faiss.METRIC_L2 if "LSH" in self.name else faiss.METRIC_INNER_PRODUCT
        return faiss.index_factory(dim, self.name, metric)

    def _refusal(self, error: Exception) -> InvalidValue:
        reason = re.split(r":\d+: ", str(error))[-1].strip()
        return InvalidValue(
            f"index={self.name!r} cannot be built ({reason}); give 'auto', 'exact', 'bm25', or a faiss factory string "
            "that suits the vectors, such as 'IVF256,Flat'."
        )

    def check(self, rows: int) -> None:
        try:
            self._create(768)
        except RuntimeError as error:
            if "could not parse" in str(error):  # Other faults may depend on the dimension, which is not known yet.
                raise self._refusal(error) from None
        if rows < self._centroids:
            raise InvalidValue(
                f"index={self.name!r} needs at least {self._centroids:,} vectors to train on, and there are {rows:,}; "
                "use fewer clusters or codes, or index='auto'."
            )

    def save(self, database: Database, folder: Path, seed: int) -> dict[str, Any]:
        import faiss

        vectors = self._vectors = database.vectors
        try:
            index = self._index = self._create(vectors.shape[1])
            if not index.is_trained:
                _quieten(index)
                rows = sample_rows(len(vectors), max(20_000, 48 * self._centroids), seed)
                index.train(np.asarray(vectors[rows], np.float32))
            with launch.progress(len(vectors), "Indexing", "row") as bar:
                for start in range(0, len(vectors), _ROWS_AT_ONCE):
                    block = np.asarray(vectors[start : start + _ROWS_AT_ONCE], np.float32)
                    index.add(block)
                    bar.update(len(block))
        except RuntimeError as error:
            raise self._refusal(error) from None
        with (folder / _FILE).open("wb") as file:
            faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
        return self._tune(RecallTest(vectors, seed))

    def _tune(self, test: RecallTest) -> dict[str, Any]:
        """Search more widely until the target is met, or nothing is left to widen."""
        lossy = bool(re.search(r"PQ|LSH|SQ[46]|PCA|RQ|RaBitQ", self.name))
        effort = 1.0
        while True:
            steps = math.ceil(effort)
            settings = {"candidates": min(32, 2 + steps // 2) if lossy else 1}
            if self._lists:
                settings["nprobe"] = min(steps, self._lists)
            if "HNSW" in self.name:
                settings["quantizer_efSearch" if self._lists else "efSearch"] = max(32, 4 * steps)
            self._apply(settings)
            recall = test(self)
            if recall >= _TARGET_RECALL or steps >= max(self._lists, 64):
                return {"recall": recall, "settings": settings}
            effort = max(effort * 1.4, steps + 1)

    def _apply(self, settings: dict[str, int]) -> None:
        import faiss

        self._candidates = settings["candidates"]
        for name, value in settings.items():
            if name != "candidates":
                faiss.ParameterSpace().set_index_parameter(self._index, name, value)

    def load(self, database: Database, folder: Path, summary: dict[str, Any]) -> None:
        import faiss

        self._vectors = database.vectors
        try:
            self._index = faiss.read_index(str(folder / _FILE), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        except RuntimeError as error:
            raise Damaged(f"{folder / _FILE} cannot be read ({error}); build again with overwrite=True.") from None
        self._apply(summary["settings"])

    def search(self, queries: Queries, k: int) -> Found:
        vectors = np.ascontiguousarray(queries.vectors, np.float32)
        _, rows = self._index.search(vectors, min(k * self._candidates, len(self._vectors)))
        return rerank(self._vectors, vectors, rows, k)


def _quieten(index: Any) -> None:
    """faiss prints a warning for every small training set; the measured recall says whether it mattered."""
    import faiss

    for part in (index, getattr(index, "index", None)):
        part = part and faiss.downcast_index(part)
        for owner in (part, getattr(part, "pq", None)):
            if hasattr(owner, "cp"):
                owner.cp.min_points_per_centroid = 1  # type: ignore[union-attr]
