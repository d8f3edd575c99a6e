"""Where passages come from: a Retro folder, a ``Retriever`` or a function. As text, they suit any model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.database import Search
from workbench.database.base import HasDatabase
from workbench.database.retrieved import plain_text, retrieve, source_columns
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import row_ranges
from workbench.retrieval.functions import FunctionRetriever, ReturnedBlocks
from workbench.retrieval.indexes import Found
from workbench.retrieval.retriever import Retriever
from workbench.scoring.method import Passage, Readable
from workbench.scoring.text import Text, Tokenized

_PROBE_TOKENS, _PROBE_DEPTH = 32, 4


class Source(ABC):
    tokenizer: Tokenizer | None = None
    size: int | None  # How many passages there are, if that is known.

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def _search(self, queries: list[str], k: int, questions: bool) -> Found: ...

    def search(self, queries: list[str], k: int, *, questions: bool = False) -> Found:
        """Scores and rows, (query, k), best first. A missing row is -1, as are all those of a query without words."""
        scores, rows = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
        if asked := [number for number, query in enumerate(queries) if query.strip()]:
            depth = min(k, self.size or k)
            scores[asked, :depth], rows[asked, :depth] = self._search([queries[n] for n in asked], depth, questions)
        return scores, rows

    @abstractmethod
    def passages(self, rows: np.ndarray) -> list[Passage]: ...

    def shown(self, passage: Passage) -> str:
        """The passage as a model reads it."""
        return f"{passage.title}\n{passage.text}" if passage.title else passage.text

    @abstractmethod
    def readable(self, tokenizer: Tokenizer, scored: Text) -> Iterator[Readable]: ...


class DatabaseSource(Source):
    """A passage is a chunk with its continuation."""

    def __init__(self, search: Search) -> None:
        self.searcher, self.database = search, search.database
        self.tokenizer, self.size = self.database.tokenizer, len(self.database)
        if self.database.compares_with_query:
            raise InvalidValue(
                f"The where= of {self.database.path} compares each neighbor with the query's fields, and a search by "
                "text has none; score with evaluate, or use a folder from update(remove=...)."
            )

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(self.database.fingerprint, self.searcher.fingerprint)

    def _search(self, queries: list[str], k: int, questions: bool) -> Found:
        return self.searcher(queries, k, queries=questions)

    def passages(self, rows: np.ndarray) -> list[Passage]:
        found = retrieve(self.database, rows)
        origins = source_columns(self.database, found.dataset, found.document)
        texts = (plain_text(self.database, *pair) for pair in zip(found.tokens, found.mask, strict=True))
        columns = zip(texts, origins["title"], origins["dataset"].tolist(), found.document.tolist(), strict=True)
        return [Passage(text, title, None, "", dataset, document) for text, title, dataset, document in columns]

    def shown(self, passage: Passage) -> str:
        """Without the title, which is no part of a chunk."""
        return passage.text

    def readable(self, tokenizer: Tokenizer, scored: Text) -> Iterator[Readable]:
        yield Readable(self.database.tokenizer, self.database.train.documents())


class RetrieverSource(Source):
    def __init__(self, retriever: Retriever) -> None:
        self._retriever, self._blocks = retriever, retriever.blocks
        self.size = None if isinstance(self._blocks, ReturnedBlocks) else len(self._blocks)
        # A function's state is read before it runs, which may fill its caches.
        self._state, self._probed = None if self.size else retriever.fingerprint, ""

    @property
    def fingerprint(self) -> str:
        """A function's state may not show what it searches, so its answers for the scored text count too."""
        return store.fingerprint(self._state or self._retriever.fingerprint, self._probed)

    def _search(self, queries: list[str], k: int, questions: bool) -> Found:
        return self._retriever.search_many(queries, k)

    def passages(self, rows: np.ndarray) -> list[Passage]:
        titles, numbers = (
            self._blocks.titles(rows) or [""] * len(rows),
            rows.tolist() if self.size else [None] * len(rows),
        )
        columns = zip(self._blocks.texts(rows), titles, numbers, strict=True)
        return [Passage(text, title, source_document=number) for text, title, number in columns]

    def _reachable(self, tokenizer: Tokenizer, scored: Text) -> np.ndarray:
        """A function's passages cannot be listed, so it is asked for those of each piece of the scored text."""
        tokens, rows = scored.tokens(tokenizer), set()
        for number in range(len(tokens)):
            pieces = np.split(tokens[number], range(_PROBE_TOKENS, len(tokens[number]), _PROBE_TOKENS))
            rows |= set(self.search(list(map(tokenizer.decode, pieces)), _PROBE_DEPTH)[1].flat)
        found = np.array(sorted(rows - {-1}), np.int64)
        self._probed = store.fingerprint(sorted(self._blocks.texts(found)))
        return found

    def readable(self, tokenizer: Tokenizer, scored: Text) -> Iterator[Readable]:
        rows = self._reachable(tokenizer, scored) if self.size is None else np.arange(self.size)
        texts = (self._blocks.texts(rows[part]) for part in row_ranges(len(rows)))
        encoded = (tokenizer.backend.encode_batch_fast(part, add_special_tokens=False) for part in texts)
        documents = (Tokenized.of(each.ids for each in part).documents(tokenizer) for part in encoded)
        yield Readable(tokenizer, documents, in_pieces=True)


def as_source(name: str, given: Any) -> Source:
    if isinstance(given, HasDatabase):
        return DatabaseSource(given.searcher)
    if not (isinstance(given, Retriever) or callable(given)):
        raise InvalidValue(
            f"{name}={given!r:.80} cannot be searched; give a RetroInspector, a Retriever, or a function from a list "
            "of queries to their passages."
        )
    return RetrieverSource(given if isinstance(given, Retriever) else FunctionRetriever(given))
