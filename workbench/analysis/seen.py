"""Seen text: validation documents that a model trained on, or that copy or quote text which it could read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents, near_copies
from workbench.corpus.splitting import SplitRecord, is_held_out, text_key
from workbench.database import Split
from workbench.matching.quoting import Quote, find_quotes

if TYPE_CHECKING:
    from workbench.checkpoints.history import History, Training

Seen = dict[tuple[int, int], str]
"""(dataset, document) -> why it is seen text."""

TRAINED, COPY, GROUP = "trained on", "nearly copied in the training text", "in a group of the training text"
QUOTED = "quoted in the training text"
_MOST_CHUNKS_SEARCHED = 1_000_000


def _by_split(training: Training, documents: Documents, record: SplitRecord, tokenizer: Tokenizer | None) -> Any:
    """Which documents a run trained on, if it recorded only its split. Where that cannot be told, all of them."""
    if training.data == store.fingerprint([("corpus", record.corpus, 1.0)]):  # The whole corpus, with no split.
        return True
    theirs = next((split for split in training.splits if split.corpus == record.corpus), None)
    if theirs is None:
        return False
    if theirs.side != "train" or theirs.depth or record.depth:
        return replace(theirs, side=record.side) != record or theirs.side == record.side
    if record.side == "valid" and theirs.seed == record.seed and theirs.fraction >= record.fraction:
        return False
    if tokenizer is None:
        return True
    keys = np.array([text_key(tokenizer.decode(tokens)) for tokens in documents.texts()], np.uint64)
    # With groups or a lossy tokenizer, these are not the keys of the split. Then they do not reproduce our side.
    if record.side != "valid" or not is_held_out(keys, record.fraction, record.seed).all():
        return True
    return ~is_held_out(keys, theirs.fraction, theirs.seed)


def trained_on(
    histories: Sequence[History], documents: Documents, record: SplitRecord | None, tokenizer: Tokenizer | None
) -> np.ndarray:
    """The ids of the documents on which any of these models trained. ``record`` names their side of a split."""
    seen = np.zeros(len(documents.ids), bool)
    for history in histories:
        if len(history.documents):
            # A corpus that was opened without its tokenizer is hashed with its end tokens.
            seen |= history.has(documents.hashes()) | history.has(documents.hashes(with_end=True))
        for training in history.trainings:
            if record and not training.hashed:
                seen |= _by_split(training, documents, record, tokenizer)
    return np.asarray(documents.ids, np.int64)[seen]


def _seen(
    split: Split, histories: Sequence[History], scored: list[Documents], leaks: list[np.ndarray], quotes: list[Quote]
) -> Seen:
    """Of the ``scored`` documents, those that a model trained on, and those that copy or quote such a one.

    ``leaks`` and ``quotes`` are what the database holds of them.
    """
    database = split.database
    trained = [trained_on(histories, *pair, database.tokenizer) for pair in zip(scored, split.records, strict=True)]
    known = [documents.only(ids) for documents, ids in zip(scored, trained, strict=True)]
    # What was dropped from the database as a leak may still have been in a model's training text.
    unknown = any(run.data and not run.hashed for history in histories for run in history.trainings)
    known += [d if unknown else d.only(trained_on(histories, d, None, None)) for d in database.dropped_documents()]
    copies = [] if split.name == "train" else near_copies(scored, known)
    if split.name != "train":
        others = [
            documents.only(np.setdiff1d(documents.ids, ids)) for documents, ids in zip(scored, trained, strict=True)
        ]
        quotes = quotes + find_quotes(others, known, database.tokenizer.vocab_size)
    return {quote.document: QUOTED for quote in quotes if quote.whole} | {
        (dataset, document): reason
        for reason, datasets in ((GROUP, split.divided), (COPY, copies), (COPY, leaks), (TRAINED, trained))
        for dataset, ids in enumerate(datasets)
        for document in ids.tolist()
    }


def seen_documents(split: Split, histories: Sequence[History]) -> Seen:
    """The documents of a split that are not a fair test of these models."""
    leaks, quotes = ([], []) if split.name == "train" else (split.leaks, split.quotes)
    return _seen(split, histories, split.documents(), leaks, quotes)


def are_unseen(dataset: int, documents: list[int], seen: Seen) -> bool:
    """Whether a chunk of these documents has text, and none that is seen."""
    return bool(documents) and not any((dataset, document) in seen for document in documents)


def seen_chunks(split: Split, number: int, seen: Seen) -> list[str]:
    """For each chunk of a sample and the one after it, why it is seen text, or an empty string."""
    dataset, documents = split.chunk_documents(number)
    return [next(filter(None, (seen.get((dataset, each), "") for each in chunk)), "") for chunk in documents]


class SeenLabels:
    """``seen_chunks`` for one model, quickly enough to turn a page.

    In a large database, a sample's near copies are sought only among the documents that it retrieved.
    """

    def __init__(self, history: History) -> None:
        self._histories = [history]
        self._of_split: dict[Split, Seen] = {}

    def __call__(self, split: Split, number: int) -> list[str]:
        if split.name == "train" or len(split.database) > _MOST_CHUNKS_SEARCHED:
            return seen_chunks(split, number, self._of_sample(split, number))
        if split not in self._of_split:
            self._of_split[split] = seen_documents(split, self._histories)
        return seen_chunks(split, number, self._of_split[split])

    def _of_sample(self, split: Split, number: int) -> Seen:
        (dataset, chunks), leaks, quotes = split.chunk_documents(number), [], []
        own = sorted({document for chunk in chunks for document in chunk})
        scored = [each.only(own if n == dataset else []) for n, each in enumerate(split.documents())]
        if split.name != "train":
            found, stored = split.database.chunks(split.sample(number).neighbors), split.database.train.documents()
            read = [each.only(np.unique(found.document[found.dataset == n])) for n, each in enumerate(stored)]
            leaks = near_copies(scored, read)
            quotes = find_quotes(scored, read, split.database.tokenizer.vocab_size)
        return _seen(split, self._histories, scored, leaks, quotes)
