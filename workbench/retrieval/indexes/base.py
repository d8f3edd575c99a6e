"""The ``Index`` protocol, and the values that pass through it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench import store
from workbench.retrieval.blocks import Blocks

Found = tuple[np.ndarray, np.ndarray]  # Scores and rows, (query, k), best first. A missing row is -1.
Summary = dict[str, Any]  # What a build records in its manifest, as JSON.


@dataclass(frozen=True)
class Queries:
    """A batch of queries. It holds vectors, texts or both, according to what the index uses."""

    vectors: np.ndarray | None = None
    texts: list[str] | None = None

    def __len__(self) -> int:
        return len(self.texts or []) if self.vectors is None else len(self.vectors)

    def take(self, numbers: np.ndarray) -> Queries:
        return Queries(
            None if self.vectors is None else self.vectors[numbers],
            None if self.texts is None else [self.texts[number] for number in numbers],
        )


@dataclass(frozen=True)
class Filter:
    """Which rows each query may find. The default allows every row."""

    # From query numbers (query,) and rows to a mask. The rows are (query, candidate), or (1, candidate) for all alike.
    allows: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda numbers, rows: rows >= 0
    # (query, 2): the start and end of the query's own document, whose rows ``allows`` refuses. It only saves time.
    own: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> Filter:
        """The filter for ``queries.take(chosen)``."""
        own = None if self.own is None else self.own[chosen]
        return Filter(lambda numbers, rows: self.allows(chosen[numbers], rows), own)

    def own_sizes(self, queries: int) -> np.ndarray:
        return np.zeros(queries, np.int64) if self.own is None else self.own[:, 1] - self.own[:, 0]


Search = Callable[[Queries, int, Filter], Found]  # Gives the best k rows that the filter allows.


class Documents(Protocol):
    """For each of some rows: its group, whose rows must not find each other, and its document's start and end."""

    def groups(self, rows: np.ndarray) -> np.ndarray: ...

    def document_spans(self, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Database:
    """What is searched. ``vectors`` is a memory map, or None if the index does not use vectors."""

    blocks: Blocks | Any  # An index that uses no texts needs only its length.
    vectors: Any = None
    documents: Documents | None = None
    by_distance: bool = False  # Score by minus the squared L2 distance. Only exact search and faiss's indexes can.
    chunks_ask: bool = False  # The queries are chunks like the rows, and not typed text.


@dataclass(frozen=True)
class Task:
    """One build of an index. It is small and picklable, so each worker opens the database for itself."""

    job: store.Build
    open_database: Callable[[], Database]
    recall: float  # The recall@10 to tune for.
    seed: int
    workers: int | None

    def open_vectors(self) -> np.ndarray:
        return np.asarray(self.open_database().vectors)


class Schedule(NamedTuple):
    """How to run a large batch of queries. One process is enough for a search that already uses every core."""

    device: str = "cpu"
    workers: int = 1
    shard_queries: int = 8192


def shard_for_lists(rows: int) -> int:
    """So many queries that many of them read each inverted list, and can score its rows together."""
    return int(np.clip(2 ** round(math.log2(48 * math.sqrt(rows))), 1 << 13, 1 << 17))


class Index:
    """A kind of index. It holds settings and no data, so it can be sent to workers. Only ``open`` is required."""

    name: str  # Stored plans hold this name, so it must never change.
    uses_vectors = True
    uses_texts = False
    recall: float | None = None  # The recall@10 that the user asked for, if any.

    def check(self, rows: int) -> None:
        """Refuse a database of this size, before any work is done."""

    def prepare(self, task: Task) -> None:
        """Run the resumable steps of the build. Every node calls this, so the steps are shared between nodes."""

    def build(self, task: Task) -> Summary:
        """Write the files into ``task.job.path``, on node 0. An approximate index reports its measured ``recall``."""
        return {}

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        """Load what ``build`` wrote and returned."""
        raise NotImplementedError

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        """Plan this many queries on a database of ``rows``. ``device`` is what the user asked for."""
        return Schedule()
