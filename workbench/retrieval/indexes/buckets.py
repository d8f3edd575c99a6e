"""Hash tables as arrays: the rows sorted by bucket, and where each bucket starts. Candidates are scored exactly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench import store
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import row_ranges, sample_rows
from workbench.retrieval.indexes.base import Found, rerank
from workbench.retrieval.indexes.exact import exact_search
from workbench.retrieval.indexes.hashing import CrossPolytope

_ENTRIES_AT_ONCE = 1 << 20
_SPARE_CANDIDATES = 8
_TUNING_QUERIES = 1000
# Scoring a scattered row costs about as much as this many of the hash's dot products, or of a bucket's entries.
_PROJECTIONS_PER_ROW, _ENTRIES_PER_ROW = 4, 4


@dataclass(frozen=True)
class Setting:
    """How widely to search, with the recall and the share of rows scanned that were measured for it."""

    tables: int
    probes: int
    recall: float
    scanned: float

    def __repr__(self) -> str:
        return (
            f"Setting(tables={self.tables}, probes={self.probes}, recall={self.recall:.3f}, scanned={self.scanned:.2%})"
        )


def write_tables(folder: Path, hasher: CrossPolytope, rows: int, hashes: Callable[[int], np.ndarray]) -> None:
    """``hashes(table)`` gives every row's bucket. Only one table is in memory at a time."""
    hasher.save(folder)
    with (
        store.ArrayWriter(folder / "rows.npy", np.int32 if rows < 2**31 else np.int64, (rows,)) as members,
        store.ArrayWriter(folder / "offsets.npy", np.int64, (hasher.buckets + 1,)) as offsets,
    ):
        for table in range(len(hasher.matrix)):
            buckets = hashes(table).astype(np.min_scalar_type(hasher.buckets - 1))
            members.append(np.argsort(buckets, kind="stable")[None])
            offsets.append([np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=hasher.buckets))])])


def _inner_products(vectors: np.ndarray, rows: np.ndarray, queries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Of each pair of a row and a query."""
    scores = np.empty(len(rows), np.float32)
    if vectors.dtype == np.float32 and vectors.flags.c_contiguous:  # faiss reads the rows where they lie.
        import faiss

        faiss.pairwise_indexed_inner_product(
            vectors.shape[1], len(rows), *map(faiss.swig_ptr, (vectors, rows, queries, numbers, scores))
        )
        return scores
    for part in row_ranges(len(rows), 2048):
        scores[part] = np.einsum("rd,rd->r", vectors[rows[part]].astype(np.float32), queries[numbers[part]])
    return scores


class Tables:
    def __init__(self, folder: Path, vectors: np.ndarray) -> None:
        self.hasher, self.vectors = CrossPolytope.load(folder), np.asarray(vectors)
        self.rows, self.offsets = (np.asarray(store.load_array(folder / f"{n}.npy")) for n in ("rows", "offsets"))

    def hashes(self, table: int) -> np.ndarray:
        """Every row's bucket."""
        buckets = np.empty(len(self.vectors), np.int32)
        buckets[self.rows[table]] = np.repeat(np.arange(self.hasher.buckets), np.diff(self.offsets[table]))
        return buckets

    def probes_for(self, rows: float, tables: int) -> int:
        """The probes that would meet this many rows if all buckets were equally full."""
        return min(self.hasher.buckets, math.ceil(self.hasher.buckets * rows / len(self.vectors) / tables))

    def _candidates(self, queries: np.ndarray, tables: int, probes: int) -> Iterator[tuple[slice, np.ndarray, int]]:
        """For some of the queries at a time: the distinct ``query * size + row``, ascending, and the entries read."""
        size, each = len(self.vectors), np.arange(tables)[:, None]
        step = max(1, _ENTRIES_AT_ONCE // (tables * probes))
        for first in range(0, len(queries), step):
            buckets = self.hasher.probe(queries[first : first + step], tables, probes)
            starts = self.offsets[each, buckets]
            counts = self.offsets[each, buckets + 1] - starts
            totals = counts.sum((1, 2))
            edges = [0, *(np.flatnonzero(np.diff(np.cumsum(totals) // _ENTRIES_AT_ONCE)) + 1).tolist(), len(totals)]
            for low, high in itertools.pairwise(edges):
                lengths = counts[low:high].ravel()
                shifts = (starts[low:high] + each * size).ravel() - np.cumsum(lengths) + lengths
                rows = self.rows.reshape(-1)[np.repeat(shifts, lengths) + np.arange(lengths.sum())]
                keys = np.repeat(np.arange(high - low) * size, totals[low:high]) + rows
                keys.sort()
                yield slice(first + low, first + high), keys[np.diff(keys, prepend=-1) > 0], len(keys)

    def work(self, queries: np.ndarray, tables: int, probes: int) -> tuple[float, float]:
        """For the mean query: the distinct rows that it scores, and the entries that it reads, with repeats."""
        counts = [(len(keys), entries) for _, keys, entries in self._candidates(queries, tables, probes)]
        rows, entries = np.sum(counts, 0) / len(queries)
        return float(rows), float(entries)

    def search(self, queries: np.ndarray, k: int, tables: int, probes: int) -> Found:
        size, kept = len(self.vectors), min(k + _SPARE_CANDIDATES, len(self.vectors))
        best, single = np.full((len(queries), kept), -1), np.ascontiguousarray(queries, np.float32)
        for part, keys, _ in self._candidates(queries, tables, probes):
            if not len(keys):
                continue
            numbers, rows = np.divmod(keys, size)
            scores = _inner_products(self.vectors, rows, single[part], numbers)
            edges = numbers.searchsorted(np.arange(part.stop - part.start + 1))
            padded = np.full((len(edges) - 1, max(kept, np.diff(edges).max())), -np.inf, np.float32)
            padded[numbers, np.arange(len(keys)) - edges[numbers]] = scores
            # All that tie with the last are kept, so that the lowest rows among equal vectors win.
            good = np.flatnonzero(scores >= np.partition(padded, -kept, axis=1)[numbers, -kept])
            good = good[np.lexsort((-scores[good], numbers[good]))]
            places = np.arange(len(good)) - numbers[good].searchsorted(numbers[good])
            good, places = good[places < kept], places[places < kept]
            best[part.start + numbers[good], places] = rows[good]
        return rerank(self.vectors, single, best, k)

    def probes_needed(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(query, target, table): the probes at which the tables up to that one first reach each of ``rows``."""
        buckets = self.hasher.hash(self.vectors[rows.ravel()]).reshape(*rows.shape, -1)
        return np.minimum.accumulate(self.hasher.probes_needed(queries, buckets), axis=2)

    def tune(self, recall: float, k: int, queries: np.ndarray | None, seed: int) -> Setting:
        """The cheapest setting whose recall on the sample, less two standard errors, meets the target."""
        size, own = len(self.vectors), queries is None
        rows = sample_rows(size if queries is None else len(queries), _TUNING_QUERIES, seed)
        sample = (self.vectors if queries is None else queries)[rows]
        sample, rows, k = sample[sample.any(1)], rows[sample.any(1)], min(k, size - own)
        if not len(sample) or not k:
            if not own:
                raise InvalidValue("queries holds only zero vectors, which have no nearest rows; give others.")
            return Setting(1, self.hasher.buckets, 1.0, 1.0)
        truth = exact_search(self.vectors, sample, k + own)[1]
        if own:  # Finding the query itself does not count.
            truth = np.take_along_axis(truth, np.argsort(truth == rows[:, None], axis=1, kind="stable"), 1)[:, :k]
        needed, options = self.probes_needed(sample, truth), []
        for tables in sorted({*np.geomspace(1, len(self.rows), 12).round().astype(int).tolist()}, reverse=True):
            levels = needed[..., tables - 1]
            for probes in np.unique(levels[levels >= np.quantile(levels, recall, method="lower")]).tolist():
                hits = (levels <= probes).mean(1)
                if hits.mean() - 2 * hits.std() / math.sqrt(len(hits)) >= recall:
                    break
            scanned, entries = self.work(sample[:: -(-len(sample) // 100)], tables, probes)
            cost = scanned + entries / _ENTRIES_PER_ROW + tables * self.hasher.buckets / 2 / _PROJECTIONS_PER_ROW
            options.append((cost, Setting(tables, probes, float(hits.mean()), scanned / size)))
            if cost > 2 * min(cost for cost, _ in options):  # Still fewer tables would only scan more.
                break
        return min(options, key=lambda option: option[0])[1]
