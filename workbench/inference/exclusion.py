"""Reading samples as if the database lacked some documents: the next candidates take their neighbors' places."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.database import ChunkDatabase, Sample, Search, Split
from workbench.database.derived import named_documents
from workbench.errors import InvalidValue, OutOfRange

Document = tuple[int, int]  # Its dataset's number, and its number there.
_DOCUMENT_BITS = 44


def excluded_documents(database: ChunkDatabase, exclude: Any) -> list[Document]:
    """Those of the named documents that the database holds. A held-out or dropped one is in none of its chunks."""
    named = named_documents("exclude", () if exclude is None else exclude, database.train.datasets)
    held = [document for document in named if database.first_chunk(*document) >= 0]
    for dataset, document in sorted({*named} - {*held}):
        name, dropped = database.train.datasets[dataset], sum(len(each.ids) for each in database.dropped_documents())
        splits = (split for split in database.splits.values() if name in split.datasets)
        ids = np.concatenate([split.documents()[split.datasets.index(name)].ids for split in splits])
        if document not in ids and not (dropped and document <= ids.max() + dropped):
            raise OutOfRange(
                f"{database.path} has no document {document} in the dataset {name!r}; take it out of exclude."
            )
    if held and len(held) == sum(len(each.ids) for each in database.train.documents()):
        raise InvalidValue(f"exclude names every document of {database.path}; keep one, and see the condition 'off'.")
    return held


def is_of(database: ChunkDatabase, ids: np.ndarray, documents: Collection[Document]) -> np.ndarray:
    """Whether each of these database chunks belongs to one of the documents."""
    if not documents:
        return np.zeros(ids.shape, bool)
    found, keys = database.chunks(ids), [(dataset << _DOCUMENT_BITS) + document for dataset, document in documents]
    return (ids >= 0) & np.isin((found.dataset.astype(np.int64) << _DOCUMENT_BITS) + found.document, keys)


def without(search: Search, split: Split, samples: Sample, documents: Collection[Document], count: int) -> Sample:
    """The samples with their best ``count`` neighbors from other documents.

    The stored neighbors are used as far as they go, and after them the database is searched again.
    """
    database, stored = split.database, samples.neighbors
    gone = is_of(database, stored, documents)
    ids = np.take_along_axis(np.where(gone, -1, stored), np.argsort(gone, axis=-1, kind="stable"), -1)[..., :count]
    for sample, chunk in np.argwhere((gone.any(-1) & (ids[..., -1] < 0))[:, :-1]).tolist():  # The last serves no chunk.
        kept, depth, more = ids[sample, chunk][ids[sample, chunk] >= 0], stored.shape[-1], True
        while more and len(kept) < count:
            depth = min(4 * depth, len(database))
            found, more = search.candidates(split, samples[sample], chunk, depth)
            kept = np.append(kept, found[~is_of(database, found, documents) & ~np.isin(found, kept)])[:count]
            more &= depth < len(database)
        ids[sample, chunk, : len(kept)] = kept
    return replace(samples, neighbors=ids, scores=np.full(ids.shape, np.nan))


def random_chunks(
    database: ChunkDatabase, dice: np.random.Generator, shape: Any, excluded: Collection[Document]
) -> Any:
    ids = dice.integers(len(database), size=shape)
    while (again := is_of(database, ids, excluded)).any():
        ids[again] = dice.integers(len(database), size=again.sum())
    return ids
