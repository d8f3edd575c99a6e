"""Searching a faiss IVF index list by list, for many queries at once.

faiss takes one query at a time through its lists. When many queries probe each list, it is several times faster to
decode the list once and score them all in a matrix product, and an index on disk is then read in order.
"""

from typing import Any

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist
from threadpoolctl import threadpool_limits

from workbench.retrieval.indexes.base import Filter, Found
from workbench.retrieval.indexes.selection import Best

_LEAST_QUERIES_PER_LIST = 24
_SCORES_AT_ONCE = 1 << 17  # This many scores fit in the processor's cache.
_ROWS_AT_ONCE = 2048


def split_transforms(index: Any) -> tuple[list[Any], Any]:
    """The transforms, such as OPQ, that are applied to every vector first, and the index behind them."""
    if isinstance(index, faiss.IndexPreTransform):
        return [index.chain.at(i) for i in range(index.chain.size())], faiss.downcast_index(index.index)
    return [], index


def is_faster(index: Any, queries: int) -> bool:
    """Whether ``search_by_list`` is faster than faiss for this many queries, at the current ``nprobe``."""
    ivf = split_transforms(index)[1]
    decodable = type(ivf) in (faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ)
    return bool(decodable and queries * ivf.nprobe >= _LEAST_QUERIES_PER_LIST * ivf.nlist)


def _decoded(ivf: Any, number: int, codes: np.ndarray) -> np.ndarray:
    """Decode a list's codes. An extra column makes the product with (query, 1) rank rows as the index's metric does."""
    prefix = np.frombuffer(number.to_bytes(ivf.coarse_code_size(), "little"), np.uint8)
    vectors = ivf.sa_decode(np.hstack([np.broadcast_to(prefix, (len(codes), len(prefix))), codes]))
    weight = -0.5 if ivf.metric_type == faiss.METRIC_L2 else 0.0
    return np.column_stack([vectors, weight * np.einsum("rd,rd->r", vectors, vectors)])


def search_by_list(index: Any, queries: np.ndarray, k: int, only: Filter) -> Found:
    """The same rows as ``index.search(queries, k)``. The scores give their order, but are not faiss's own."""
    transforms, ivf = split_transforms(index)
    for transform in transforms:
        queries = transform.apply(queries)
    probed = ivf.quantizer.search(queries, ivf.nprobe)[1].reshape(-1)
    order = np.argsort(probed, kind="stable")
    edges, askers = np.searchsorted(probed[order], np.arange(ivf.nlist + 1)), order // ivf.nprobe
    extended = np.pad(queries, ((0, 0), (0, 1)), constant_values=1)
    best = Best(len(queries), k, only)
    with threadpool_limits(1):  # The products are small, and NumPy's threads would compete with faiss's.
        for number in np.flatnonzero(np.diff(edges)).tolist():
            rows, codes = get_invlist(ivf.invlists, number)
            asking = askers[edges[number] : edges[number + 1]]
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                block = slice(first, first + _ROWS_AT_ONCE)
                vectors = _decoded(ivf, number, codes[block])
                step = _SCORES_AT_ONCE // len(vectors)
                for start in range(0, len(asking), step):
                    part = asking[start : start + step]
                    best.offer_block(part, extended[part] @ vectors.T, rows[block])
    return best.found()
