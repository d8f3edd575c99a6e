"""``compare_indexes``: the recall of several indexes, against the rows that they scan and the time that they take."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import faiss
import numpy as np
import pandas as pd

from workbench.errors import InvalidValue, check_float, check_int, check_labelled
from workbench.retrieval.embeddings import Embeddings
from workbench.retrieval.indexes import inverted
from workbench.retrieval.indexes.base import Filter, Found
from workbench.retrieval.indexes.exact import exact_search
from workbench.retrieval.indexes.faiss_index import Faiss, explaining_errors
from workbench.retrieval.indexes.lsh import LSHIndex
from workbench.retrieval.indexes.ranking import SPARE_CANDIDATES, rerank
from workbench.retrieval.indexes.tuning import RecallTest
from workbench.retrieval.vectors import as_vectors, check_finite

_ENOUGH_RECALL = 0.995


@dataclass(frozen=True, repr=False, eq=False)
class IndexComparison:
    """``table`` has a row for each index and setting: ``recall``, the share of rows ``scanned``, and ``ms`` a query."""

    table: pd.DataFrame
    k: int

    def recall_at(self, *shares: float) -> pd.DataFrame:
        """Each index's best recall among the settings that scan at most these ``shares`` of the rows."""
        table, labels = self.table, self.table["index"].unique()
        best = {
            f"{s:.1%}": table[table.scanned <= s].groupby("index").recall.max() for s in shares or (0.01, 0.05, 0.2)
        }
        return pd.DataFrame(best).reindex(labels).rename_axis(index="index", columns="scanning at most")

    def plot(self, axes: Any = None) -> Any:
        """Plot recall against the share of rows scanned, and against time. ``axes`` is an optional pair to draw on."""
        from workbench.views.retrieval_plots import plot_recall

        return plot_recall(self.table, self.k, axes)

    def __repr__(self) -> str:
        return str(self.recall_at().round(2).to_string())


# For each setting of an index: its name, a call that runs the search, and the share of rows that the search scans.
_Sweep = Iterator[tuple[str, Callable[[], Found], float]]


def _widths(limit: int, start: int = 1) -> Iterator[int]:
    width = start
    while width < limit:
        yield width
        width = max(width + 1, round(width * 1.3))
    yield limit


def _sweep_lsh(index: LSHIndex, queries: np.ndarray, k: int) -> _Sweep:
    for probes in _widths(index.buckets):
        yield f"probes={probes}", partial(index.search, queries, k, probes), index.scanned(queries, probes)


def _sweep_faiss(factory: str, vectors: np.ndarray, queries: np.ndarray, k: int, seed: int) -> _Sweep:
    """An IVF index probes more and more lists. Any other index proposes more and more rows for exact scoring."""
    filled = Faiss.train(factory, vectors, seed)
    with explaining_errors(factory):
        filled.fill(vectors)

    def search(candidates: int, effort: int) -> Found:
        if inverted.has_plain_lists(filled.index):
            filled.set_effort(effort, candidates)
            return rerank(vectors, queries, inverted.Probes(filled.index, queries).search(candidates)[1], k)
        return rerank(vectors, queries, filled.search(queries, candidates, effort)[1], k)

    if not filled.structure.lists:
        for candidates in _widths(len(vectors), k):
            yield f"candidates={candidates}", partial(search, candidates, 1), candidates / len(vectors)
        return
    for probes in _widths(filled.structure.lists):
        filled.set_effort(probes, k)
        faiss.cvar.indexIVF_stats.reset()
        filled.index.search(queries, k)  # faiss counts the rows that it scans only in its own search.
        scanned = faiss.cvar.indexIVF_stats.ndis / len(queries) / len(vectors)
        yield f"nprobe={probes}", partial(search, k + SPARE_CANDIDATES, probes), scanned


def compare_indexes(
    indexes: Mapping[str, LSHIndex | str],
    vectors: Any,
    queries: Any,
    k: int = 10,
    *,
    max_scanned: float = 0.3,
    seed: int = 0,
) -> IndexComparison:
    """Measure recall@k against exact search, while each index searches more and more widely.

    Args:
        indexes: Maps a label to an ``LSHIndex`` of ``vectors``, or to a faiss factory string such as ``"IVF256,Flat"``.
            A faiss index is built as ``build_retro`` builds it.
        vectors: The rows to search, as an array or ``Embeddings``.
        queries: An array or ``Embeddings``. Use queries that are not among the vectors.
        k: The number of neighbors. A row that scores as well as the k-th true neighbor is a hit.
        max_scanned: An index stops widening when it scans this share of the rows, or finds nearly every neighbor.
        seed: The seed for the sample on which a faiss index is trained.
    """
    named = check_labelled("indexes", indexes, LSHIndex | str, "an LSHIndex or a faiss factory string")
    array = as_vectors("vectors", vectors.vectors if isinstance(vectors, Embeddings) else vectors)
    asked = as_vectors("queries", queries.vectors if isinstance(queries, Embeddings) else queries, array.shape[1])
    asked = np.ascontiguousarray(check_finite("queries", asked)[asked.any(1)], np.float32)
    if not len(asked) or not len(array):
        raise InvalidValue("Recall needs vectors, and at least one query that is not all zeros.")
    for index in named.values():
        if isinstance(index, LSHIndex):
            index.check_source(vectors)
            if len(index) != len(array):
                raise InvalidValue(f"{index.path} has grown to {len(index):,} rows; compare on index.vectors.")
    k, max_scanned = min(check_int("k", k), len(array)), check_float("max_scanned", max_scanned, 0, 1)
    test, rows = RecallTest(array, asked, k, Filter()), []
    sweeps: dict[str, _Sweep] = {
        label: _sweep_lsh(index, asked, k)
        if isinstance(index, LSHIndex)
        else _sweep_faiss(index, array, asked, k, seed)
        for label, index in named.items()
    }
    sweeps.setdefault("exact", iter([("", partial(exact_search, array, asked, k), 1.0)]))
    for label, sweep in sweeps.items():
        for setting, search, scanned in sweep:
            began = time.perf_counter()
            _, found = search()
            ms = 1000 * (time.perf_counter() - began) / len(asked)
            recall = test.recall_of(found).mean
            rows.append((label, setting, recall, scanned, ms))
            if recall >= _ENOUGH_RECALL or scanned >= max_scanned:
                break
    return IndexComparison(pd.DataFrame(rows, columns=["index", "setting", "recall", "scanned", "ms"]), k)
