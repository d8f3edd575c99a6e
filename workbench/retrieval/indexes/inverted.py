"""Searching a faiss IVF index list by list, for many queries at once.

faiss takes one query at a time through its lists. When many queries probe each list, it is several times faster to
decode the list once and score them all in a matrix product, and an index on disk is then read in order.
"""

from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist
from threadpoolctl import threadpool_limits

from workbench.retrieval.indexes.base import Filter, Found
from workbench.retrieval.indexes.selection import Best

_ALL = slice(None)
_LEAST_QUERIES_PER_LIST = 24
_SCORES_AT_ONCE, _ROWS_AT_ONCE = 1 << 17, 2048  # So many scores fit in the processor's cache.


def split_transforms(index: Any) -> tuple[list[Any], Any]:
    """The transforms, such as OPQ, that are applied to every vector first, and the index behind them."""
    if isinstance(index, faiss.IndexPreTransform):
        return [index.chain.at(i) for i in range(index.chain.size())], faiss.downcast_index(index.index)
    return [], index


def has_plain_lists(index: Any) -> bool:
    return type(split_transforms(index)[1]) in (faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ)


def _decoded(ivf: Any, number: int, codes: np.ndarray) -> np.ndarray:
    """Decode a list's codes. An extra column makes the product with (query, 1) rank rows as the index's metric does."""
    prefix = np.frombuffer(number.to_bytes(ivf.coarse_code_size(), "little"), np.uint8)
    vectors = ivf.sa_decode(np.hstack([np.broadcast_to(prefix, (len(codes), len(prefix))), codes]))
    weight = -0.5 if ivf.metric_type == faiss.METRIC_L2 else 0.0
    return np.column_stack([vectors, weight * np.einsum("rd,rd->r", vectors, vectors)])


def _askers(probed: np.ndarray, lists: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each list that is probed, and the queries that probe it."""
    askers, numbers = np.nonzero(real := probed >= 0)[0], probed[real].astype(np.min_scalar_type(lists))
    askers, edges = askers[np.argsort(numbers, kind="stable")], np.cumsum([0, *np.bincount(numbers)])
    return ((number, askers[edges[number] : edges[number + 1]]) for number in np.flatnonzero(np.diff(edges)).tolist())


class Probes:
    """The lists that some queries read, at the current ``nprobe``, in an index that ``has_plain_lists``.

    With ``skips``, a query leaves out lists that are much farther than its nearest. At the same recall it then reads a
    fifth to a third fewer rows, unless its own document fills the nearest lists.
    """

    def __init__(self, index: Any, queries: np.ndarray, skips: bool = False) -> None:
        transforms, self._ivf = split_transforms(index)
        for transform in transforms:
            queries = transform.apply(queries)
        self._queries, width = queries, self._ivf.nprobe
        self._distances, self._lists = self._ivf.quantizer.search(queries, width)
        if skips and self._ivf.metric_type == faiss.METRIC_L2 and width < self._ivf.nlist:
            reach = (2 * width / np.arange(1, width + 1, dtype=np.float32)) ** (1 / 4)
            self._lists[self._distances > reach * np.abs(self._distances[:, :1])] = -1

    @property
    def are_shared(self) -> bool:
        """Whether ``by_list`` is faster than ``by_query``."""
        return bool(np.count_nonzero(self._lists >= 0) >= _LEAST_QUERIES_PER_LIST * self._ivf.nlist)

    @property
    def rows_read(self) -> int:
        sizes = np.array([self._ivf.get_list_size(number) for number in range(self._ivf.nlist)])
        return int(sizes[self._lists[self._lists >= 0]].sum())

    def search(self, k: int) -> Found:
        return self.by_list(k, Filter()) if self.are_shared else self.by_query(_ALL, k)

    def by_query(self, numbers: np.ndarray | slice, k: int) -> Found:
        """faiss's own search of these queries' lists, which takes no filter."""
        return self._ivf.search_preassigned(self._queries[numbers], k, self._lists[numbers], self._distances[numbers])

    def by_list(self, k: int, only: Filter, numbers: np.ndarray | slice = _ALL) -> Found:
        """``only`` filters the chosen queries. The scores give the order of the rows, but are not faiss's own."""
        lists, extended = self._lists[numbers], np.pad(self._queries[numbers], ((0, 0), (0, 1)), constant_values=1)
        best = Best(len(lists), k, only)
        with threadpool_limits(1):  # The products are small, and NumPy's threads would compete with faiss's.
            for probed in (lists[:, :1], lists[:, 1:]):  # After the nearest list, few other rows matter.
                for number, asking in _askers(probed, self._ivf.nlist):
                    rows, codes = get_invlist(self._ivf.invlists, number)
                    for first in range(0, len(rows), _ROWS_AT_ONCE):
                        block = slice(first, first + _ROWS_AT_ONCE)
                        vectors = _decoded(self._ivf, number, codes[block])
                        for part in np.array_split(asking, -(-len(asking) * len(vectors) // _SCORES_AT_ONCE)):
                            best.offer_block(part, extended[part] @ vectors.T, rows[block])
        return best.found()
