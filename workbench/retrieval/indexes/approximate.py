"""Any faiss index, tuned to a recall target, with its candidates scored exactly from the stored vectors."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil

from workbench import launch, store
from workbench.errors import Damaged
from workbench.retrieval.indexes import inverted
from workbench.retrieval.indexes.base import (
    Database,
    Filter,
    Found,
    Index,
    Queries,
    Schedule,
    Search,
    Summary,
    Task,
    shard_for_lists,
)
from workbench.retrieval.indexes.exact import scan
from workbench.retrieval.indexes.faiss_index import Faiss, check_rows, explaining_errors, structure_of
from workbench.retrieval.indexes.ranking import Rescored, post_filter, probe_until_full
from workbench.retrieval.indexes.tuning import RecallTest

AUTOMATIC = "approximate"  # The name of a factory string that is chosen later, when the dimension is known.
_USUAL_DIM = 768  # Stands in for the real dimension, so that a factory string is checked before anything is embedded.
_MOST_DEPTH = 32
SHARD_ROWS = 1 << 19
_MOST_SHARDS = 512  # The merge maps every shard at once.
_FLAT_QUANTIZER_ROWS = 20_000_000


def is_factory(text: str) -> bool:
    """Whether faiss can parse the string. Any other error may depend on the dimension, so it is left for the build."""
    try:
        structure_of(text, _USUAL_DIM)
    except RuntimeError as error:
        return text == AUTOMATIC or "could not parse" not in str(error)
    return True


def choose_factory(rows: int, dim: int, memory: int) -> str:
    """IVF with 8-bit scalar quantization if that fits in half of ``memory``, and otherwise product quantization."""
    lists = 2 ** max(0, round(math.log2(2 * math.sqrt(rows))))
    if rows <= _FLAT_QUANTIZER_ROWS and rows * (dim + 8) <= memory / 2:
        return f"IVF{lists},SQ8"
    size = 2 ** int(math.log2(max(1, min(64, dim // 4))))
    while size > 32 and rows * (size + 8) > memory / 2:
        size //= 2
    return f"OPQ{size}_{min(4 * size, dim)},IVF{lists}_HNSW32,PQ{size}"


class FaissIndex(Index):
    """A large IVF index is trained once, filled shard by shard, and merged. Any other is built in one process."""

    def __init__(self, factory: str) -> None:
        self.name = factory

    def check(self, rows: int) -> None:
        if self.name != AUTOMATIC:
            with suppress(RuntimeError):  # The string may suit only the real dimension. The build checks again.
                check_rows(self.name, rows, _USUAL_DIM)

    def prepare(self, task: Task) -> None:
        job, vectors = task.job, task.open_vectors()
        chosen = choose_factory(len(vectors), vectors.shape[1], psutil.virtual_memory().total)
        # The choice is a stored step, because nodes with different amounts of memory must agree on it.
        job.step("choice", lambda _: chosen if self.name == AUTOMATIC else self.name)
        if not (shards := _shards(task)):
            return
        job.step("trained", lambda folder: _train(task).write(folder))
        left = sum(not job.is_done(name) for name in shards) / len(shards)
        size = len(vectors) * Faiss.read(job.step_path("trained")).row_bytes
        store.require_space(job.root, int(size * (1 + left)), "Indexing")
        workers, fill = task.workers or launch.usable_cores(), partial(_fill_shard, _shard_rows(len(vectors)), task)
        launch.run_shards(job, len(shards), lambda _: fill, workers=workers, description="Indexing")

    def build(self, task: Task) -> Summary:
        job, vectors, factory = task.job, task.open_vectors(), task.job.result("choice")
        if shards := _shards(task):
            Faiss.read(job.step_path("trained")).write_merged([job.step_path(name) for name in shards], job.path)
            filled = Faiss.read(job.path)
            if (rows := filled.index.ntotal) != sum(map(job.result, shards)):
                raise Damaged(f"The index shards in {job.path} hold {rows:,} rows; delete it, and run again.")
        else:
            filled = _train(task)
            store.require_space(job.path, len(vectors) * filled.row_bytes, "Indexing")
            with explaining_errors(factory):
                filled.fill(vectors)
            filled.write(job.path)
        return {"factory": factory, **_tune(filled, task)}

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        filled = Faiss.read(folder, mapped=True)
        return _open(filled, database, summary["effort"], summary["depth"], summary.get("skips", False))

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        return Schedule("cpu", launch.usable_cores() if queries > 100_000 else 1, shard_for_lists(rows))


def _train(task: Task) -> Faiss:
    return Faiss.train(task.job.result("choice"), task.open_vectors(), task.seed, task.open_database().by_distance)


def _shard_rows(rows: int) -> int:
    return max(SHARD_ROWS, -(-rows // _MOST_SHARDS))


def _shards(task: Task) -> list[str]:
    """The names of the steps that fill the index. There are none if it is filled at once."""
    factory, (rows, dim) = task.job.result("choice"), task.open_vectors().shape
    count = -(-rows // _shard_rows(rows))
    with explaining_errors(factory):
        return list(map(launch.shard_name, range(count))) if count > 1 and structure_of(factory, dim).merges else []


def _fill_shard(size: int, task: Task, shard: int, folder: Path) -> int:
    part, vectors = Faiss.read(task.job.step_path("trained")), task.open_vectors()
    part.fill(vectors, range(shard * size, min((shard + 1) * size, len(vectors))))
    part.write(folder)
    return int(part.index.ntotal)


def _in_order(find: Callable[[np.ndarray, int], Found], numbers: np.ndarray, fetch: int) -> Found:
    """The rows that faiss's own search finds, with scores that only give their order."""
    rows = find(numbers, fetch)[1]
    return np.broadcast_to(-np.arange(fetch, dtype=np.float32), rows.shape), rows


def _search_other(filled: Faiss, database: Database, queries: Queries, count: int, only: Filter, width: int) -> Found:
    def exactly(numbers: np.ndarray) -> Found:
        return scan(database.vectors, database.by_distance, queries.take(numbers), count, only.take(numbers))

    find = partial(_in_order, lambda numbers, fetch: filled.search(np.asarray(queries.vectors)[numbers], fetch, width))
    return post_filter(find, len(queries), count, only, len(database.vectors), exactly)


def _search_lists(probes: inverted.Probes, queries: int, count: int, only: Filter, size: int) -> Found:
    """Every path reads the same lists, so the tuner's few queries have the recall of a shard's many."""
    if probes.are_shared:
        return probes.by_list(count, only)
    find = partial(_in_order, probes.by_query)
    return post_filter(find, queries, count, only, size, lambda part: probes.by_list(count, only.take(part), part))


def _open(filled: Faiss, database: Database, effort: int, depth: int, skips: bool, repeats: bool = True) -> Search:
    lists, size = filled.structure.lists, len(database.vectors)

    def usual(count: int) -> int:
        return effort + 2 * count * lists // size

    def search(queries: Queries, count: int, only: Filter, width: int) -> Found:
        if not inverted.has_plain_lists(filled.index):
            return _search_other(filled, database, queries, count, only, width)
        filled.set_effort(width, count)
        probes = inverted.Probes(filled.index, np.asarray(queries.vectors), skips and width == usual(count))
        return _search_lists(probes, len(queries), count, only, size)

    def propose(queries: Queries, count: int, only: Filter) -> Found:
        return probe_until_full(search, queries, count, only, usual(count), lists or effort, size, repeats)

    return Rescored(propose, database.vectors, depth, database.by_distance)


def _tune(filled: Faiss, task: Task) -> Summary:
    """Raise ``effort`` (nprobe or efSearch) or ``depth`` (reranking), whichever helps more, to the target recall.

    Far lists are skipped if that reaches the target with fewer rows. A query that finds too few is not repeated here,
    because how much that helps depends on the number of neighbors.
    """
    database, most = task.open_database(), max(filled.structure.lists, 64)
    test = RecallTest.of_own_rows(database.vectors, database.documents, task.seed, by_distance=database.by_distance)
    recall = cache(lambda effort, depth, skips: test.measure(_open(filled, database, effort, depth, skips, False)))

    def rows_read(effort: int, skips: bool) -> int:
        filled.set_effort(effort, 1)
        return inverted.Probes(filled.index, test.queries, skips).rows_read

    effort = depth = 1
    while (reached := recall(effort, depth, False).assured) < task.recall:
        factor = 2 if 1 - reached > 4 * (1 - task.recall) else 1.2
        wider = [(min(most, math.ceil(factor * effort)), depth)] if effort < most else []
        deeper = [(effort, 2 * depth)] if depth < _MOST_DEPTH else []
        if not wider + deeper:
            break
        # Doubling the depth is expensive, so it must gain a little more recall than searching more widely does.
        effort, depth = max(wider + deeper, key=lambda step: recall(*step, False).mean - 0.003 * (step[1] > depth))
    while (less := effort - 1 - effort // 20) and recall(less, depth, False).assured >= task.recall:
        effort = less
    skips = False
    if inverted.has_plain_lists(filled.index):
        width, budget = effort, rows_read(effort, False)
        while width < most and rows_read(width, True) < budget:
            if recall(width, depth, True).assured >= task.recall:
                effort, skips = width, True
                break
            width = math.ceil(1.1 * width)
    return {"recall": recall(effort, depth, skips).mean, "effort": effort, "depth": depth, "skips": skips}
