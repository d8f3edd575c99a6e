"""Searching while a model runs: for generated text, and in a random share of the database."""

from collections.abc import Collection

import numpy as np

from workbench.corpus.splitting import mix
from workbench.database import ChunkDatabase, Search
from workbench.database.retrieved import plain_text
from workbench.inference.exclusion import Document, is_of

_CANDIDATES_AT_ONCE = 1 << 15


def in_share(database: ChunkDatabase, ids: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Whether each chunk's document is in a random share of the database. A larger share holds every smaller one."""
    if share == 1:
        return ids >= 0
    distinct, back = np.unique(ids, return_inverse=True)
    found = database.chunks(distinct)
    keys = mix(mix(found.document.astype(np.uint64), seed) ^ found.dataset.astype(np.uint64), seed + 1)
    return (ids >= 0) & (keys / 2.0**64 < share)[back]


def search_chunks(
    search: Search,
    tokens: np.ndarray,
    mask: np.ndarray,
    k: int,
    share: float = 1.0,
    seed: int = 0,
    excluded: Collection[Document] = (),
) -> np.ndarray:
    """The ids, (chunk, k), of the neighbors of these chunks; -1 where there are too few, or a chunk has no text."""
    database = search.database
    texts = [plain_text(database, *pair) for pair in zip(tokens, mask, strict=True)]
    result = np.full((len(texts), k), -1)
    waiting, depth = [row for row, text in enumerate(texts) if text], k if share == 1 else int(2 * k / share)
    while waiting:
        depth = min(depth, len(database))
        asked, waiting, step = waiting, [], max(1, _CANDIDATES_AT_ONCE // depth)
        for start in range(0, len(asked), step):
            rows = asked[start : start + step]
            ids = search([texts[row] for row in rows], depth, queries=False)[1]  # Embedded as in the build.
            usable = in_share(database, ids, share, seed) & ~is_of(database, ids, excluded)
            for row, candidates, allowed in zip(rows, ids, usable, strict=True):
                best = candidates[allowed][:k]
                result[row, : len(best)] = best
                if len(best) < k and depth < len(database) and candidates[-1] >= 0:
                    waiting.append(row)
        depth *= 4
    return result
