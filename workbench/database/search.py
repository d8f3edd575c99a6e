"""Searching a database for new text."""

import pickle
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from workbench import launch
from workbench.database.base import ChunkDatabase, Sample, Split
from workbench.database.folder import FolderDatabase
from workbench.database.project import Searcher
from workbench.database.retrieved import plain_text
from workbench.errors import InvalidValue
from workbench.retrieval import Embeddings
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.embedders import Embedder, OwnEmbedder
from workbench.retrieval.indexes import Found, Queries
from workbench.retrieval.indexes.postings import Postings
from workbench.retrieval.own_state import state_of


class Search(ABC):
    """Nothing is loaded before the first search."""

    database: ChunkDatabase
    device: str
    _given: Embedder | None

    def __reduce__(self) -> tuple[Any, ...]:
        """The user's embedder travels along, even a lambda. One that cannot be pickled must be given again."""
        try:
            given = cloudpickle.dumps(self._given)
        except (pickle.PicklingError, TypeError):
            given = pickle.dumps(None)
        return _unpickled, (type(self), self.database, given, self.device)

    @abstractmethod
    def __call__(self, texts: list[str], k: int, *, queries: bool = True) -> Found:
        """Scores and database ids, (text, k). With ``queries=False`` the texts are embedded as the chunks were."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """The token ids that the embedder reads."""

    def candidates(self, split: Split, sample: Sample, chunk: int, depth: int) -> tuple[np.ndarray, bool]:
        """Those of a chunk's best ``depth`` neighbors that its sample may read, and whether there may be more."""
        text = plain_text(self.database, sample.tokens[chunk], sample.mask[chunk])
        ids = self([text], depth, queries=False)[1][0]
        found = self.database.chunks(ids)
        own = (found.dataset == sample.dataset) & np.isin(found.document, split.doc_ids(sample))
        return ids[(ids >= 0) & ~own], bool(ids[-1] >= 0)

    @property
    def fingerprint(self) -> str | None:
        """Identifies the embedder that the user gave, if any. The rest is part of the database."""
        if isinstance(self._given, OwnEmbedder):
            return state_of(self._given.source)
        return self._given.fingerprint if self._given else None

    def _placed(self, embedder: Embedder) -> Embedder:
        return embedder.on(launch.resolve_device(self.device) if embedder.runs_model else "cpu")


def _unpickled(kind: Any, database: ChunkDatabase, embedder: bytes, device: str) -> Any:
    return kind(database, pickle.loads(embedder), device)


class FolderSearch(Search):
    database: FolderDatabase

    def __init__(self, database: FolderDatabase, embedder: Embedder | None, device: str) -> None:
        self.database, self.device = database, device
        # A TF-IDF embedder is fitted to the text, so only the stored one gives the stored vectors.
        self._given = None if embedder is None or embedder.type == "tfidf" else embedder
        self._of_split: dict[str, tuple[Searcher, Any]] = {}  # For each split, its searcher and its stored vectors.

    @cached_property
    def embeddings(self) -> Embeddings:
        self.database.check_unchanged("embed")
        return Embeddings(self.database.project.folder("embed", "train"))

    @property
    def embedder(self) -> Embedder:
        return self._given.for_searching(self.embeddings.record) if self._given else self.embeddings.embedder

    @property
    def checked_embedder(self) -> Embedder:
        """The embedder, which is loaded only if the user gave one that must be compared with the stored vectors."""
        if self._given and (self._given.opaque or self._given.fingerprint != self.embeddings.record["fingerprint"]):
            _ = self.loaded_embedder
        return self.embedder

    @cached_property
    def loaded_embedder(self) -> Embedder:
        """The embedder on its device. One that the user gave must reproduce some stored vectors."""
        loaded = self._placed(self.embedder)
        if self._given is not None:
            rows = sample_rows(len(self.database), 4, 0)
            given, stored = loaded.embed(self.database.table.texts(rows)), self.embeddings.vectors[rows]
            if given.shape != stored.shape or np.linalg.norm(given - stored) > 0.05 * np.linalg.norm(stored):
                raise InvalidValue(
                    f"The embedder {loaded.name} gives other vectors than those in {self.database.path}, which have "
                    f"{stored.shape[1]} dimensions; pass the one that built it."
                )
        return loaded

    @cached_property
    def _searcher(self) -> Searcher:
        self.database.check_unchanged("embed", "index")
        project = self.database.project
        return Searcher(project.stored_index(len(self.database)), project)

    @cached_property
    def _bm25(self) -> Postings:
        self.database.check_unchanged("index")
        return Postings(self.database.project.folder("index"))

    def __call__(self, texts: list[str], k: int, *, queries: bool = True) -> Found:
        vectors = self.loaded_embedder.embed(texts, queries=queries) if self._searcher.index.uses_vectors else None
        return self._searcher(Queries(vectors, texts), k)

    def candidates(self, split: Split, sample: Sample, chunk: int, depth: int) -> tuple[np.ndarray, bool]:
        """As the build searched: with the chunk's stored vector, its fields for ``where``, and its sample's groups."""
        database, own = self.database, self.database.splits[split.name]
        if split.name not in self._of_split:
            asking = Searcher(self._searcher.index, database.project, asking=own.table)
            self._of_split[split.name] = asking, database.project.vectors(split.name)
        (searcher, vectors), rows = self._of_split[split.name], own.table_rows(int(sample.number))
        asked = rows[chunk : chunk + 1]
        queries = Queries(None if vectors is None else np.asarray(vectors[asked], np.float32), own.table.texts(asked))
        ids = searcher(queries, depth, asked)[1][0]
        foreign = ~np.isin(database.table.groups(ids.clip(0)), own.table.groups(rows[rows >= 0]))
        return ids[(ids >= 0) & foreign], bool(ids[-1] >= 0)

    def tokenize(self, text: str) -> list[int]:
        stages = self.database.project.stages
        if "index" in stages and "embed" not in stages:
            return [int(word) for word in self._bm25.vocabulary.look_up([text])[0]]
        return self.embedder.tokenize(text)
