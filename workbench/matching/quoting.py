"""Documents that are quoted inside other documents, or joined from their passages, which MinHash does not notice.

Nothing is stored. Hashes first rule out the documents that can share no long run, so that few are left to be sorted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench import launch
from workbench.corpus.duplicates import Documents
from workbench.corpus.splitting import mix
from workbench.matching.building import SHARD_TOKENS, Layout
from workbench.matching.runs import SharedRuns
from workbench.matching.shard import DOCUMENT, Shard, as_stream, id_type

PASSAGE = 50  # A shared run of this many tokens is a quoted passage. Shorter ones are often stock phrases.
SHORTEST_RUN = 13
WHOLE = 0.8  # The share of a document's tokens from which it is quoted as a whole.
_TOKENS_AT_ONCE = 1 << 17


class Quote(NamedTuple):
    """A document that shares a passage with ``source``, or is quoted as a ``whole``. Both are (dataset, document)."""

    document: tuple[int, int]
    source: tuple[int, int]
    whole: bool


def _least_run(sizes: np.ndarray) -> np.ndarray:
    """A document that is too short for a passage is quoted if most of it is one run."""
    return np.clip(np.ceil(WHOLE * sizes).astype(np.int64), SHORTEST_RUN, PASSAGE)


def _hashes(documents: Documents, size: int, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of the hashes of ``size`` tokens from every ``step``-th token of each document, with their documents."""
    (starts, sizes), ids = documents.text_spans(), np.asarray(documents.ids, np.int64)
    counts, weights = np.maximum(0, (sizes - size) // step + 1), mix(np.arange(size), 1) | np.uint64(1)
    ends = np.cumsum(counts)
    for first in range(0, counts.sum(), block := _TOKENS_AT_ONCE // step):
        owners = ends.searchsorted(grams := np.arange(first, min(first + block, ends[-1])), "right")
        positions = starts[owners] + (grams - ends[owners] + counts[owners]) * step
        yield ids[owners], sliding_window_view(documents.tokens, size)[positions].astype(np.uint64) @ weights


def _holding(
    datasets: Sequence[Documents], size: int, step: int, wanted: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each dataset's documents that have one of the sorted hashes ``wanted``, and the hashes that they have."""
    found, met = [], np.zeros(len(wanted), bool)
    for documents in datasets:
        owners = [np.empty(0, np.int64)]
        for ids, hashes in _hashes(documents, size, step) if len(wanted) else ():
            places = wanted.searchsorted(hashes).clip(max=len(wanted) - 1)
            met[places[same := wanted[places] == hashes]] = True
            owners.append(np.unique(ids[same]))
        found.append(np.unique(np.concatenate(owners)))
    return found, wanted[met]


def _candidates(datasets: Sequence[Documents], among: Sequence[Documents]) -> list[list[Documents]]:
    """Both sides without the documents that can share no run of the least length.

    A run of 2n - 1 tokens holds one of the n-grams that start at every n-th token of its source.
    """
    kept = [[np.empty(0, np.int64) for _ in side] for side in (datasets, among)]
    shorts = [_least_run(documents.text_spans()[1]) < PASSAGE for documents in datasets]
    for short, size in ((False, (PASSAGE + 1) // 2), (True, (SHORTEST_RUN + 1) // 2)):
        asked = [d.only(np.asarray(d.ids, np.int64)[mask == short]) for d, mask in zip(datasets, shorts, strict=True)]
        wanted = np.concatenate([np.empty(0, np.uint64), *(h for d in asked for _, h in _hashes(d, size, 1))])
        wanted.sort()
        sources, met = _holding(among, size, size, wanted)
        found = _holding(asked, size, 1, met)[0], sources
        kept = [list(map(np.union1d, *pair)) for pair in zip(kept, found, strict=True)]
    return [list(map(Documents.only, side, ids)) for side, ids in zip((datasets, among), kept, strict=True)]


def find_quotes(datasets: Sequence[Documents], among: Sequence[Documents], vocab_size: int) -> list[Quote]:
    """The documents of ``datasets`` that share a passage with one of ``among``, or are quoted there as a whole."""
    if not any(len(documents.ids) for documents in among):
        return []
    asked, sources = _candidates(datasets, among)
    if not (names := [(number, int(each)) for number, documents in enumerate(asked) for each in documents.ids]):
        return []
    layout = Layout(sources, SHARD_TOKENS)
    with launch.progress(len(layout), "Finding quoted text", "shard", quiet=len(layout) < 2) as bar:

        def shards() -> Iterator[Shard]:
            for number in range(len(layout)):
                yield layout.sort(number, vocab_size)
                bar.update()

        runs = SharedRuns([text for documents in asked for text in documents.texts()], shards(), id_type(vocab_size))
    covered = runs.covered(_least_run(runs.sizes))
    rows = zip(names, map(tuple, runs.source.tolist()), (covered >= WHOLE * runs.sizes).tolist(), strict=True)
    return [Quote(*row) for row, count in zip(rows, covered, strict=True) if count]


def matches_in(text: np.ndarray, source: np.ndarray) -> np.ndarray:
    """For each token of ``text``, how many tokens from there occur in ``source``."""
    vocab_size = int(max(text.max(), source.max())) + 1
    shard = Shard.sort([source], np.zeros(1, DOCUMENT), len(source), vocab_size)
    return shard.longest(as_stream([text], shard.tokens.dtype))[:-1]
