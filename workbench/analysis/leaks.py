"""A validation document and the database document with which it shares text."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.analysis.survey import Place
from workbench.database import ChunkDatabase, Split
from workbench.database.exact import locate
from workbench.matching.hits import Hit
from workbench.matching.quoting import SHORTEST_RUN, matches_in
from workbench.matching.runs import in_runs


def _name(hit: Hit) -> str:
    dataset = "" if hit.dataset == "corpus" else f"{hit.dataset} "
    return f"{dataset}document {hit.document}" + (f" {hit.title!r:.80}" if hit.title else "")


class Leak(Place):
    """The validation chunk in which the longest shared run starts. ``retro.browse(leak)`` opens both documents there.

    ``valid`` and ``source`` are that run in the validation document and in the database's: each has a ``dataset``,
    ``document``, ``title``, ``offset`` and ``length``. ``sample_id`` is -1 if no sample of Megatron's holds the run.
    """

    valid: Hit
    source: Hit

    def shared_tokens(self) -> list[np.ndarray]:
        """For each of the two documents, a mask of the tokens that lie in long runs which the other has too."""
        texts, least = (self.valid.tokens, self.source.tokens), min(SHORTEST_RUN, self.valid.length)
        return [in_runs(matches_in(*pair), least) for pair in (texts, texts[::-1])]

    def __repr__(self) -> str:
        return f"Leak(valid {_name(self.valid)} shares {self.valid.length:,} tokens with train {_name(self.source)})"


def _text(split: Split, dataset: int, document: int) -> np.ndarray:
    return next(split.documents()[dataset].only([document]).texts())


def leak_between(database: ChunkDatabase, document: tuple[int, int], source: tuple[int, int]) -> Leak:
    """The leak of a validation (dataset, document) into one of the database."""
    valid = database.split("valid")
    ours, theirs = _text(valid, *document), _text(database.train, *source)
    start = int((lengths := matches_in(ours, theirs)).argmax())
    run = ours[start : start + lengths[start]]
    offset = int(matches_in(theirs, run).argmax())

    def hit(split: Split, name: tuple[int, int], at: int, tokens: Any) -> Hit:
        return Hit(split.datasets[name[0]], name[1], split.title(*name), at, len(run), tokens)

    found = locate(valid, hit(valid, document, start, ours))
    leak = Leak(
        -1 if found.sample_id is None else found.sample_id, (found.position or 0) // database.chunk_length, "valid"
    )
    leak.valid, leak.source = found.hit, hit(database.train, source, offset, theirs)
    return leak
