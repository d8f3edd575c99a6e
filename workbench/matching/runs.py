"""The runs of tokens that some texts share with indexed documents: the longest, its source, and what they cover."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from workbench.matching.shard import WINDOW, Shard, as_stream


def in_runs(lengths: np.ndarray, least: int | np.ndarray) -> np.ndarray:
    """Which tokens lie in a run of at least ``least``, given the length of the match that starts at each."""
    positions = np.arange(len(lengths))
    return np.asarray(np.maximum.accumulate(np.where(lengths >= least, positions + lengths, 0)) > positions)


class SharedRuns:
    """The arrays have an entry for each text. Shards are read once and in order, so they may be made on the way.

    Of a text's longest runs the first counts, and of its sources the first. It starts at token ``start`` of the text,
    and at ``position`` in shard number ``shard``, in the (dataset, document) ``source``. Without a run, all are -1.
    """

    def __init__(self, texts: Sequence[Sequence[int] | np.ndarray], shards: Iterable[Shard], dtype: np.dtype) -> None:
        self.sizes = np.array(list(map(len, texts)), np.int64)
        self._firsts, stream = np.cumsum(self.sizes + 1) - self.sizes - 1, as_stream(texts, dtype)
        self.lengths = np.zeros(len(stream) - WINDOW, np.int64)  # For each token, and for the stop after each text.
        self.longest = np.zeros(len(texts), np.int64)
        self.start, self.shard, self.position = np.full((3, len(texts)), -1)
        self.source = np.full((len(texts), 2), -1)
        for number, shard in enumerate(shards if len(texts) else ()):
            self._add(number, shard, stream)

    def _add(self, number: int, shard: Shard, stream: np.ndarray) -> None:
        lengths = shard.longest(stream)
        np.maximum(self.lengths, lengths, out=self.lengths)
        longest = np.maximum.reduceat(lengths, self._firsts)
        places = np.flatnonzero(lengths == np.repeat(longest, self.sizes + 1))
        start = places[places.searchsorted(self._firsts)] - self._firsts
        better = np.flatnonzero((longest > self.longest) | ((longest == self.longest) & (start < self.start)))
        ranks = zip(*shard.many_ranks(stream, (self._firsts + start)[better], longest[better]), strict=True)
        self.longest[better], self.start[better], self.shard[better] = longest[better], start[better], number
        self.position[better] = [shard.suffixes[low:high].min() for low, high in ranks]
        found = shard.documents[shard.documents["start"].searchsorted(self.position[better], "right") - 1]
        self.source[better] = np.stack([found["dataset"], found["document"]], 1)

    def covered(self, least: int | np.ndarray) -> np.ndarray:
        """How many of each text's tokens lie in runs of at least ``least``, which may differ between the texts."""
        inside = in_runs(self.lengths, np.repeat(np.broadcast_to(least, self.sizes.shape), self.sizes + 1))
        return np.add.reduceat(inside, self._firsts, dtype=np.int64)
