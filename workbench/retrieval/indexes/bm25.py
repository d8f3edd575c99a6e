"""BM25 over words, and the hybrid of BM25 and inner products."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from workbench import launch
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import row_ranges, sample_rows, titled_texts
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
from workbench.retrieval.indexes.postings import Postings, write_postings
from workbench.retrieval.indexes.pruning import budgets_needed, search_pruned
from workbench.retrieval.indexes.ranking import nothing_found, probe_until_full
from workbench.retrieval.indexes.selection import Best
from workbench.retrieval.indexes.tuning import QUERIES, Recall, other_groups

_EXACT_UP_TO_ROWS, _MOST_HYBRID_ROWS = 100_000, 2_000_000
_LEAST_BUDGET, _TIED_NEIGHBORS, _QUERIES_AT_ONCE = 100, 32, 16
_SCORES_AT_ONCE, _ROWS_AT_ONCE = 1 << 23, 1 << 15


def _best_rows(
    score: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int], k: int, only: Filter, above: float, step: int
) -> Found:
    """The best of the rows that score ``above`` a value. ``score`` gives every row's score for ``step`` queries."""
    scores, rows = nothing_found(shape[0], k)
    for part in row_ranges(shape[0], max(1, step)):
        every, best, start = score(part), Best(len(part), k, only.take(part), above), 0
        while start < shape[1]:  # The first rows set a floor, which few of the later ones pass.
            stop = min(shape[1], max(2048, 6 * start))
            best.offer_block(np.arange(len(part)), every[:, start:stop], np.arange(start, stop))
            start = stop
        scores[part], rows[part] = best.found()
    return scores, rows


def _exact(postings: Postings, queries: Queries, k: int, only: Filter) -> Found:
    """A row that shares no word with the query scores 0, and is not returned."""
    counts, step = postings.counts(queries.texts), min(_QUERIES_AT_ONCE, _SCORES_AT_ONCE // postings.size)
    return _best_rows(lambda part: postings.scores(counts[part]), (len(queries), postings.size), k, only, 0, step)


def _pruned(postings: Postings, budget: int) -> Search:
    """Reading half of the rows word by word takes as long as exact search, so that is the largest budget."""

    def search(queries: Queries, k: int, only: Filter, width: int) -> Found:
        if width >= postings.size // 2:
            return _exact(postings, queries, k, only)
        return search_pruned(postings, postings.counts(queries.texts), k, only, width)

    return partial(probe_until_full, search, probes=budget, most=postings.size // 2, size=postings.size)


def _tune(postings: Postings, database: Database, task: Task) -> Summary:
    """The least budget that reaches the recall. A row that ties with a query's tenth neighbor is as good as that."""
    sample = sample_rows(postings.size, QUERIES, task.seed)
    queries, only = Queries(texts=titled_texts(database.blocks, sample)), other_groups(database.documents, sample)
    scores, rows = _exact(postings, queries, _TIED_NEIGHBORS, only)
    least, wanted = np.where(rows >= 0, scores, np.inf)[:, :10].min(1, keepdims=True), (rows[:, :10] >= 0).sum(1)
    needed = budgets_needed(postings, postings.counts(queries.texts), np.where(scores >= least, rows, -1))
    budget = _LEAST_BUDGET
    while Recall.of((needed <= budget).sum(1), wanted).assured < task.recall:
        budget = math.ceil(1.05 * budget)
    found = _pruned(postings, budget)(queries, 10, only)[0]
    return {"recall": Recall.of((found >= (1 - 1e-6) * least).sum(1), wanted).mean, "budget": budget}


class Bm25Index(Index):
    """Exact, except that a large database prunes when its queries are chunks like those on which it was tuned."""

    name = "bm25"
    uses_vectors = False
    uses_texts = True

    def build(self, task: Task) -> Summary:
        database = task.open_database()
        prunes = database.chunks_ask and len(database.blocks) > _EXACT_UP_TO_ROWS and task.recall < 1
        write_postings(database.blocks, task.job.path, by_row=prunes)
        return _tune(Postings(task.job.path), database, task) if prunes else {}

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        if database.chunks_ask and "budget" in summary:
            return _pruned(Postings(folder), summary["budget"])
        return partial(_exact, Postings(folder))

    def schedule(self, rows: int, queries: int, device: str) -> Schedule:
        shard = 8192 if rows <= _EXACT_UP_TO_ROWS else 2 * shard_for_lists(rows)  # Most words' lists are short.
        return Schedule("cpu", launch.usable_cores(), shard)


class HybridIndex(Bm25Index):
    """Standardizes a query's BM25 scores and its inner products over all rows (z-scores), and adds the two."""

    name = "hybrid"
    uses_vectors = True

    def check(self, rows: int) -> None:
        if rows > _MOST_HYBRID_ROWS:
            raise InvalidValue(
                f"A hybrid search scores every row for every query, so it takes at most {_MOST_HYBRID_ROWS:,} rows, "
                f"and there are {rows:,}; use index='auto' or 'bm25'."
            )

    def build(self, task: Task) -> Summary:
        write_postings(task.open_database().blocks, task.job.path, by_row=False)
        return {}

    def open(self, database: Database, folder: Path, summary: Summary, device: str = "cpu") -> Search:
        return partial(_hybrid, Postings(folder), np.asarray(database.vectors))


def _standardize(scores: np.ndarray) -> np.ndarray:
    """Turn each query's scores into z-scores, in place. If they are all equal, they become zeros."""
    scores -= scores.mean(1, np.float64, keepdims=True)
    spread = np.sqrt(np.einsum("qr,qr->q", scores, scores) / scores.shape[1])[:, None]
    scores *= np.divide(1, spread, np.zeros_like(spread), where=spread > 1e-12)
    return scores


def _hybrid(postings: Postings, vectors: np.ndarray, queries: Queries, k: int, only: Filter) -> Found:
    counts, asked = postings.counts(queries.texts), np.asarray(queries.vectors, np.float32)

    def score(part: np.ndarray) -> np.ndarray:
        total = np.empty((len(part), len(vectors)), np.float32)
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            total[:, block] = asked[part] @ vectors[block].astype(np.float32, copy=False).T
        lexical = np.vstack([postings.scores(counts[part[some]]) for some in row_ranges(len(part), _QUERIES_AT_ONCE)])
        total = _standardize(total) + _standardize(lexical)
        total[~total.any(1)] = -np.inf  # Every row is equally good for this query, so it finds none.
        return total

    return _best_rows(score, (len(queries), len(vectors)), k, only, -np.inf, _SCORES_AT_ONCE // len(vectors))
