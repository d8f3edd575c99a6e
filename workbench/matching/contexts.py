"""The counts of an ∞-gram model: each token's longest context that occurs, and what follows that context."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from workbench.matching.shard import Shard, as_stream, run_starts


@dataclass(frozen=True)
class Contexts:
    """An entry for each token of a sequence. The context of token ``i`` is ``ids[i - lengths[i] : i]``.

    It is the longest run before the token that occurs in the corpus with some token after it. It may be empty, and then
    the counts are those of single tokens. So ``counts / totals`` is the ∞-gram's probability, and no total is 0.
    """

    lengths: np.ndarray
    totals: np.ndarray  # How often the context occurs with a token after it.
    counts: np.ndarray  # How often that is this token.
    sparse: np.ndarray  # Whether it is always one and the same token, be it this one or another.


def longest_matches(shards: Sequence[Shard], stream: np.ndarray, *, continued: bool = False) -> np.ndarray:
    """``Shard.longest``, over all shards."""
    lengths = shards[0].longest(stream, continued=continued)
    for shard in shards[1:]:
        np.maximum(lengths, shard.longest(stream, continued=continued), out=lengths)
    return lengths


def contexts_of(shards: Sequence[Shard], ids: np.ndarray) -> Contexts:
    stream, positions = as_stream([ids], shards[0].tokens.dtype), np.arange(len(ids))
    starts = np.searchsorted(positions + longest_matches(shards, stream, continued=True)[:-1], positions)
    lengths = positions - starts
    totals, counts = np.zeros((2, len(ids)), np.int64)
    follower, sparse = np.zeros(len(ids), np.int64), np.ones(len(ids), bool)
    for shard in shards:
        low, high = shard.many_ranks(stream, starts, lengths, continued=True)
        rows = np.flatnonzero(low < high)
        first, last = (shard.tokens_after(ranks[rows], lengths[rows]) for ranks in (low, high - 1))
        sparse[rows] &= (first == last) & ((totals[rows] == 0) | (first == follower[rows]))
        follower[rows], totals = first, totals + high - low
        same, mixed = rows[(first == last) & (first == ids[rows])], rows[first != last]
        counts[same] += (high - low)[same]
        low, high = shard.many_ranks(stream, starts[mixed], lengths[mixed] + 1)
        counts[mixed] += high - low
    return Contexts(lengths, totals, counts, sparse)


def followers(shards: Sequence[Shard], contexts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The ids that follow any of these contexts, and their counts: the commonest first, and then by id."""
    tokens, counts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for shard in shards:
        for context in contexts:
            if ranks := shard.ranks(context.tobytes(), continued=True):
                after = partial(shard.tokens_after, lengths=len(context))
                starts, found = run_starts(ranks.start, ranks.stop, after)
                tokens.append(found)
                counts.append(np.diff(starts, append=ranks.stop))
    ids, rows = np.unique(np.concatenate(tokens), return_inverse=True)
    sums = np.bincount(rows, np.concatenate(counts)).astype(np.int64)
    order = np.argsort(-sums, kind="stable")
    return ids[order], sums[order]
