"""LSH tables on disk: building, searching and tuning. A table is its rows sorted by bucket, and each bucket's start."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from workbench import launch, store
from workbench.retrieval.blocks import row_ranges, spanned
from workbench.retrieval.indexes.base import Database, Filter, Found, Index, Queries, Schedule, Search, Summary, Task
from workbench.retrieval.indexes.exact import scan
from workbench.retrieval.indexes.hashing import CrossPolytope, HashSettings
from workbench.retrieval.indexes.ranking import (
    SPARE_CANDIDATES,
    Rescored,
    inner_products,
    nothing_found,
    probe_until_full,
    rerank,
)
from workbench.retrieval.indexes.selection import Best
from workbench.retrieval.indexes.stacked import Stacked
from workbench.retrieval.indexes.tuning import Recall, RecallTest
from workbench.retrieval.vectors import check_finite

_ENTRIES_AT_ONCE, _PAIRS_AT_ONCE, _QUERY_BITS = 1 << 22, 1 << 14, 9
SHARD_ROWS = 1 << 16
_TABLES, _MOST_BUCKETS, _ROWS_PER_BUCKET = 8, 8192, 16  # The size of ``index="lsh"``.
_FEW_BUCKETS, _MOST_SHARE = 32, 0.06  # Reading more buckets than both of these takes longer than scanning every row.
# The tuner's cost model: scoring one row takes as long as 4 of the hash's dot products, or reading 4 bucket entries.
_PROJECTIONS_PER_ROW, _ENTRIES_PER_ROW = 4, 4


@dataclass(frozen=True)
class Setting:
    """Search ``probes`` buckets in each of ``tables``. That gave this ``recall`` and share of rows ``scanned``."""

    tables: int
    probes: int
    recall: float
    scanned: float

    def __repr__(self) -> str:
        return (
            f"Setting(tables={self.tables}, probes={self.probes}, recall={self.recall:.3f}, scanned={self.scanned:.2%})"
        )


def hash_shards(job: store.Build, open_vectors: Callable[[], np.ndarray], workers: int) -> None:
    """Hash the vectors in resumable shards, with the hash that the job's step ``"input"`` has saved."""

    def hash_shard(shard: int, folder: Path) -> None:
        hasher, vectors = CrossPolytope.load(job.step_path("input")), open_vectors()
        rows = np.arange(shard * SHARD_ROWS, min((shard + 1) * SHARD_ROWS, len(vectors)))
        np.save(folder / "hashes.npy", hasher.hash(check_finite("vectors", vectors[rows], rows)).T.astype(np.int32))

    count = math.ceil(len(open_vectors()) / SHARD_ROWS)
    launch.run_shards(job, count, lambda _device: hash_shard, workers=workers, description="Hashing")


def merge_shards(job: store.Build, rows: int) -> None:
    """Write the tables from what ``hash_shards`` left. Only one table is in memory at a time."""
    files = [job.step_path(launch.shard_name(shard)) / "hashes.npy" for shard in range(math.ceil(rows / SHARD_ROWS))]
    hasher = CrossPolytope.load(job.step_path("input"))
    hasher.save(job.path)
    with (
        store.ArrayWriter(job.path / "rows.npy", np.int32 if rows < 2**31 else np.int64, (rows,)) as members,
        store.ArrayWriter(job.path / "offsets.npy", np.int64, (hasher.buckets + 1,)) as offsets,
    ):
        for table in range(len(hasher.matrix)):
            buckets = np.concatenate([np.array(store.load_array(file)[table]) for file in files])
            buckets = buckets.astype(np.min_scalar_type(hasher.buckets - 1))
            members.append(np.argsort(buckets, kind="stable")[None])
            offsets.append([np.concatenate([[0], np.cumsum(np.bincount(buckets, minlength=hasher.buckets))])])


_Candidates = tuple[np.ndarray, np.ndarray, int]


class Members(NamedTuple):
    """Which of some consecutive rows each bucket holds."""

    rows: np.ndarray  # (table, row), sorted by bucket
    offsets: np.ndarray  # (table, buckets + 1), where each bucket starts

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(*(np.asarray(store.load_array(folder / f"{name}.npy")) for name in cls._fields))

    def hashes(self) -> np.ndarray:
        """(table, row): every row's bucket."""
        buckets = np.stack([np.repeat(np.arange(len(sizes)), sizes) for sizes in np.diff(self.offsets)])
        return np.take_along_axis(buckets, np.argsort(self.rows), 1)

    def spans(self, buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ``buckets`` of shape (query, table, probe): where each starts in the flattened rows, and its size."""
        each = np.arange(buckets.shape[1])[:, None]
        starts = self.offsets[each, buckets]
        return starts + each * self.rows.shape[1], self.offsets[each, buckets + 1] - starts

    def keys(self, starts: np.ndarray, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """``row << _QUERY_BITS | query`` for each row in these spans."""
        keys = self.rows.reshape(-1).take(spanned(starts.ravel(), counts.ravel())).astype(dtype, copy=False)
        keys <<= _QUERY_BITS
        keys |= np.repeat(np.arange(len(counts), dtype=dtype), counts.sum((1, 2)))
        return keys


class Tables:
    """The stored tables, with the vectors that they index. The rows in the probed buckets are scored exactly."""

    def __init__(self, hasher: CrossPolytope, members: Sequence[Members], vectors: Stacked) -> None:
        self.hasher, self._members, self.vectors = hasher, members, vectors

    @classmethod
    def load(cls, folder: Path, vectors: np.ndarray) -> Self:
        return cls(CrossPolytope.load(folder), [Members.load(folder)], Stacked([vectors]))

    @property
    def occupancy(self) -> np.ndarray:
        return np.diff(np.sum([part.offsets for part in self._members], 0))

    def bucket(self, table: int, bucket: int) -> np.ndarray:
        """The rows in one bucket, in ascending order."""
        pieces = [rows[table, offsets[table, bucket] : offsets[table, bucket + 1]] for rows, offsets in self._members]
        return np.concatenate(pieces, dtype=np.int64)

    def _candidates(self, queries: np.ndarray, tables: int, probes: int) -> Iterator[_Candidates]:
        """Yield the numbers of some queries, their candidates' keys, and how many bucket entries were read.

        Sorting the keys removes what several tables found, and lets all the queries share one pass over the vectors.
        """
        dtype = np.dtype(np.int32 if len(self.vectors) << _QUERY_BITS < 2**31 else np.int64)
        for numbers in row_ranges(len(queries), min(1 << _QUERY_BITS, max(1, _ENTRIES_AT_ONCE // (tables * probes)))):
            buckets = self.hasher.probe(queries[numbers], tables, probes)
            spans = [(part, *part.spans(buckets)) for part in self._members]
            totals = np.sum([counts.sum((1, 2)) for _, _, counts in spans], 0)
            edges = [0, *(np.flatnonzero(np.diff(np.cumsum(totals) // _ENTRIES_AT_ONCE)) + 1).tolist(), len(totals)]
            for low, high in itertools.pairwise(edges):
                keys = np.concatenate([part.keys(starts[low:high], n[low:high], dtype) for part, starts, n in spans])
                keys.sort()
                first = np.ones(len(keys), bool)
                np.not_equal(keys[1:], keys[:-1], out=first[1:])
                yield numbers[low:high], keys.compress(first), len(keys)

    def work(self, queries: np.ndarray, tables: int, probes: int) -> tuple[float, float]:
        """How many distinct rows a query scores, and how many bucket entries it reads, on average."""
        counts = [(len(keys), entries) for _, keys, entries in self._candidates(queries, tables, probes)]
        rows, entries = np.sum(counts, 0) / len(queries)
        return float(rows), float(entries)

    def best(self, tables: int, queries: Queries, k: int, only: Filter, probes: int) -> Found:
        """The best of the allowed rows in the probed buckets."""
        (scores, rows), asked = nothing_found(len(queries), k), np.asarray(queries.vectors)
        for part, keys, _ in self._candidates(asked, tables, probes):
            best, vectors = Best(len(part), k, only.take(part)), np.ascontiguousarray(asked[part], np.float32)
            for start in range(0, len(keys), _PAIRS_AT_ONCE):
                pairs = keys[start : start + _PAIRS_AT_ONCE].astype(np.int64, copy=False)
                numbers, found = pairs & ((1 << _QUERY_BITS) - 1), pairs >> _QUERY_BITS
                for stored, inside, own_rows in self.vectors.locate(found):
                    asking = numbers[inside]
                    best.offer_pairs(asking, inner_products(stored, own_rows, vectors, asking), found[inside])
            scores[part], rows[part] = best.found()
        return scores, rows

    def search(self, queries: np.ndarray, k: int, tables: int, probes: int) -> Found:
        kept = min(k + SPARE_CANDIDATES, len(self.vectors))
        return rerank(self.vectors, queries, self.best(tables, Queries(queries), kept, Filter(), probes)[1], k)

    def probes_needed(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(query, target, table): the fewest probes that find each of ``rows``, using the tables up to that one."""
        buckets = self.hasher.hash(self.vectors[rows.ravel()]).reshape(*rows.shape, -1)
        return np.minimum.accumulate(self.hasher.probes_needed(queries, buckets), axis=2)

    def tune(self, test: RecallTest, recall: float) -> Setting:
        """The cheapest setting whose recall in the test, minus two standard errors, meets the target."""
        asked = (test.true_rows >= 0).any(1)
        if not asked.any():  # No query has a neighbor to find.
            return Setting(1, self.hasher.buckets, 1.0, 1.0)
        sample, real = test.queries[asked], test.true_rows[asked] >= 0
        needed, wanted, options = self.probes_needed(sample, test.true_rows[asked]), real.sum(1), []
        choices = np.geomspace(1, len(self.hasher.matrix), 12).round().astype(int)
        for tables in np.unique(choices)[::-1].tolist():
            levels = needed[..., tables - 1]
            for probes in np.unique(levels[levels >= np.quantile(levels[real], recall, method="lower")]).tolist():
                if (reached := Recall.of((real & (levels <= probes)).sum(1), wanted)).assured >= recall:
                    break
            scanned, entries = self.work(sample[:: -(-len(sample) // 100)], tables, probes)
            cost = scanned + entries / _ENTRIES_PER_ROW + tables * self.hasher.buckets / 2 / _PROJECTIONS_PER_ROW
            options.append((cost, Setting(tables, probes, reached.mean, scanned / len(self.vectors))))
            if cost > 2 * min(cost for cost, _ in options):  # With even fewer tables, the cost would only grow.
                break
        return min(options, key=lambda option: option[0])[1]


def buckets_for(rows: int) -> int:
    """Hashing a query costs in proportion to the buckets, and reading one in inverse proportion."""
    return int(2 ** max(1, round(math.log2(min(rows / _ROWS_PER_BUCKET, 8 * math.sqrt(rows), _MOST_BUCKETS)))))


class TunedLsh(Index):
    """``index="lsh"``: the same tables as in ``LSHIndex``, sized for a database and without a copy of its vectors."""

    name = "lsh"

    def prepare(self, task: Task) -> None:
        def draw(folder: Path) -> None:
            vectors = task.open_vectors()
            store.require_space(folder, 8 * _TABLES * len(vectors), "Hashing")
            buckets = buckets_for(len(vectors))
            HashSettings(vectors.shape[1], buckets, _TABLES, task.seed).draw(vectors).save(folder)

        task.job.step("input", draw)
        hash_shards(task.job, task.open_vectors, task.workers or launch.usable_cores())

    def build(self, task: Task) -> Summary:
        database, folder = task.open_database(), task.job.path
        merge_shards(task.job, len(database.vectors))
        test = RecallTest.of_own_rows(database.vectors, database.documents, task.seed)
        setting = Tables.load(folder, database.vectors).tune(test, task.recall)
        summary = {"settings": {"tables": setting.tables, "probes": setting.probes}}
        return {"recall": test.measure(self.open(database, folder, summary)).mean, **summary}

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        stored, settings = Tables.load(folder, database.vectors), summary["settings"]
        tables = settings.get("tables", _TABLES)  # Release 0.1.0 did not record it, and used every table.

        size, buckets = len(database.vectors), stored.hasher.buckets

        def search(queries: Queries, k: int, only: Filter, probes: int) -> Found:
            if tables * probes > max(_FEW_BUCKETS, _MOST_SHARE * buckets):
                return scan(database.vectors, False, queries, k, only)
            return stored.best(tables, queries, k, only, probes)

        propose = partial(probe_until_full, search, probes=settings["probes"], most=buckets, size=size)
        return Rescored(propose, database.vectors)

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        return Schedule(workers=launch.usable_cores() if queries > 100_000 else 1)
