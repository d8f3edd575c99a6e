"""Reading our own Retro folders. Samples are not stored: each is a run of whole chunks from one dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents, near_copies
from workbench.database.base import ChunkDatabase, Chunks, Sample, Split, check_seq_length
from workbench.database.chunk_table import ChunkTable
from workbench.database.project import SPLITS, Project, Searcher
from workbench.errors import Conflict, Damaged
from workbench.retrieval import Embeddings
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.indexes import Queries
from workbench.retrieval.indexes.exact import ExactIndex
from workbench.retrieval.indexes.ranking import rerank

_RECALL_CHUNKS = 500


class FolderDatabase(ChunkDatabase):
    splits: dict[str, FolderSplit]

    def __init__(self, path: Path, seq_length: int | None) -> None:
        self.path, self.project = path, Project.open(path)
        defaults, tables = self.project.defaults, {name: self.project.table(name) for name in SPLITS}
        self.table = tables["train"]
        self.chunk_length, self.end_token = self.table.tokens.shape[1], self.table.end_token
        length = defaults["seq_length"] if seq_length is None else seq_length
        self.seq_length = check_seq_length(length, self.chunk_length)
        self.datasets = [(defaults["weights"][name], name) for name in self.table.datasets]
        self.splits = {name: FolderSplit(self, name, table) for name, table in tables.items()}
        self.compares_with_query = bool((where := self.project.restriction) and where.uses_query)
        self._content = {stage: self.project.content(stage) for stage in self.project.stages}

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderDatabase, (self.path, self.seq_length)

    def __len__(self) -> int:
        return len(self.table)

    def check_unchanged(self, *stages: str) -> None:
        """Call this before opening a stage's files. Files that are already memory-mapped keep their content."""
        for stage in stages:
            if self.project.content(stage) != self._content.get(stage):
                raise Conflict(f"{self.path} was rebuilt, moved or damaged after it was opened; open it again.")

    @property
    def fingerprint(self) -> str:
        splits = self.splits.values()
        neighbors = [split.neighbors.fingerprint for split in splits if split.neighbors]
        return store.fingerprint([split.table.fingerprint for split in splits], neighbors, self.datasets)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.table.tokenizer

    @property
    def num_neighbors(self) -> int:
        return int(self.project.stage("query")["parameters"]["num_neighbors"])

    def chunks(self, ids: np.ndarray) -> Chunks:
        return self.table.read(ids)

    def with_continuation(self, ids: np.ndarray, count: int | None = None) -> np.ndarray:
        ends = self.table.documents["end"][self.table.owners[np.maximum(ids, 0)]]
        read = ids[..., None] + np.arange(count or 2)
        return np.where((ids[..., None] >= 0) & (read < ends[..., None]), read, -1)

    def document_chunks(self, chunk: int) -> range:
        document = self.table.documents[self.table.owners[chunk]]
        return range(int(document["start"]), int(document["end"]))

    def first_chunk(self, dataset: int, document: int) -> int:
        return self.table.row_at(dataset, document, 0)

    def index_folder(self) -> Path:
        self.check_unchanged("chunk")
        return self.project.folder("chunk")

    def dropped_documents(self) -> list[Documents]:
        if self.table.dropped:
            self.check_unchanged("chunk")
        return self.table.dropped_documents()

    def describe(self) -> dict[str, Any]:
        stages = self.project.stages
        facts: dict[str, Any] = {"stages": ", ".join(stages)}
        self.check_unchanged("embed", "index")
        if stages["chunk"]["parameters"]["drop_leaks"]:
            facts["leaking documents dropped"] = self.table.dropped
        for stage in list(stages)[1:]:
            facts |= {name: value for name, value in stages[stage]["parameters"].items() if name != "recall"}
        if "embed" in stages and (cut := sum(Embeddings(path).truncated for path in self.project.results("embed"))):
            facts["chunks cut to the embedder's length"] = cut
        if "index" in stages and "recall" in (index := store.open_folder(self.project.folder("index")).summary):
            facts["index"] = index.get("factory", facts["index"])
            facts["recall@10"] = round(index["recall"], 3)
        if self.table.fields:
            facts["kept fields"] = ", ".join(self.table.fields)
        for name, split in self.splits.items():
            if split.neighbors:
                counts = split.neighbors.summary["chunks_by_neighbors_found"]
                facts[f"{name} chunks short of neighbors"] = sum(counts[: self.num_neighbors])
        return facts | {name: value for name, value in store.flatten(self.project.origin).items() if name not in facts}


class FolderSplit(Split):
    database: FolderDatabase
    num_files = 1

    def __init__(self, database: FolderDatabase, name: str, table: ChunkTable) -> None:
        self.database, self.name, self.table = database, name, table
        self.datasets, self.records, self.fields = table.datasets, table.records, table.fields
        # Dataset d has the samples from _edges[d] to _edges[d + 1].
        self._edges = np.cumsum([0, *-(-np.diff(table.edges) // database.chunks_per_sample)])
        self.num_samples = self.num_distinct = int(self._edges[-1])
        ranges = itertools.starmap(range, itertools.pairwise(self._edges.tolist()))
        weights = (database.project.defaults["weights"].get(dataset, 1.0) for dataset in table.datasets)
        filled = [(numbers, weight) for numbers, weight in zip(ranges, weights, strict=True) if numbers]
        self.sampling = [(numbers, weight / sum(weight for _, weight in filled)) for numbers, weight in filled]
        table.expect_random_reads()
        self.neighbors = self._open_neighbors() if "query" in database.project.stages else None

    def _open_neighbors(self) -> store.Folder:
        folder = self.database.project.neighbors(self.name)
        if list(folder.inputs.values()) != [self.database.table.fingerprint, self.table.fingerprint]:
            raise Damaged(f"{folder.path} holds the neighbors of other chunks; build again with overwrite=True.")
        self._ids, self._scores = np.asarray(folder.array("ids")), np.asarray(folder.array("scores"))
        store.expect_random_reads(self._ids, self._scores)
        return folder

    def _rows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's dataset, and its rows of the table with the one after them. A row past the dataset is -1."""
        dataset = np.searchsorted(self._edges, numbers, side="right") - 1
        first = self.table.edges[dataset] + (numbers - self._edges[dataset]) * self.database.chunks_per_sample
        rows = first[:, None] + np.arange(self.database.chunks_per_sample + 1)
        return dataset, np.where(rows < self.table.edges[dataset + 1][:, None], rows, -1)

    def table_rows(self, number: int) -> np.ndarray:
        return np.asarray(self._rows(np.array([number]))[1][0])

    def _usable(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and scores of the best stored neighbors that come from none of their sample's documents."""
        count, real = self.database.num_neighbors, rows >= 0
        rows = np.where(real, rows, rows[:, :1])
        ids, scores = self._ids[rows[:, :-1]].astype(np.int64), self._scores[rows[:, :-1]]
        if ids.min() < -1 or ids.max() >= len(self.database) or (np.isfinite(scores) != (ids >= 0)).any():
            folder = self.database.project.folder("query", self.name)
            raise Damaged(f"{folder} holds corrupt neighbors; build again with overwrite=True.")
        own = self.table.groups(rows)[:, None, None, :]
        foreign = (self.database.table.groups(np.maximum(ids, 0))[..., None] != own).all(-1)
        usable = (ids >= 0) & real[:, :-1, None] & foreign
        order = np.argsort(~usable, axis=-1, kind="stable")[..., :count]  # The usable ones move to the front.
        ids, scores = np.where(usable, ids, -1), np.where(usable, scores, np.nan)
        return np.take_along_axis(ids, order, -1), np.take_along_axis(scores, order, -1)

    def read(self, numbers: np.ndarray) -> Sample:
        dataset, rows = self._rows(numbers)
        text = self.table.read(rows)
        return Sample(numbers, dataset, text.tokens, text.mask, text.document, text.offset, *self._usable(rows))

    def documents(self) -> list[Documents]:
        return [self.table.as_documents(dataset) for dataset in range(len(self.datasets))]

    def title(self, dataset: int, document: int) -> str:
        return self.table.document_titles[self.table.find(dataset, document)]

    def metadata(self, dataset: Any, document: Any) -> Any:
        if self.table.kept is None:
            return None
        pairs = list(zip(np.ravel(dataset).tolist(), np.ravel(document).tolist(), strict=True))
        rows = {pair: self.table.find(*pair) for pair in set(pairs)}
        return self.table.kept.take(np.array([rows[pair] for pair in pairs], np.int64))

    def doc_ids(self, sample: Sample) -> np.ndarray:
        return np.unique(sample.documents[sample.documents >= 0])

    def chunk_documents(self, number: int) -> tuple[int, list[list[int]]]:
        dataset, rows = self._rows(np.array([number]))
        return int(dataset[0]), [[each] if each >= 0 else [] for each in self.table.read(rows[0]).document.tolist()]

    @property
    def text_fingerprint(self) -> str:
        return self.table.fingerprint

    def find_token(self, dataset: int, document: int, offset: int) -> Iterator[tuple[int, int]]:
        length = self.database.chunk_length
        if (row := self.table.row_at(dataset, document, offset - offset % length)) >= 0:
            number, chunk = divmod(row - int(self.table.edges[dataset]), self.database.chunks_per_sample)
            yield int(self._edges[dataset]) + number, chunk * length + offset % length

    @cached_property
    def leaks(self) -> list[np.ndarray]:
        dropped_by_build = self.database.table.unlike == self.table.inputs
        return near_copies(self.documents(), [] if dropped_by_build else self.database.train.documents())

    @cached_property
    def divided(self) -> list[np.ndarray]:
        train, documents = self.database.table, self.table.documents
        # Only a split keeps groups whole. Validation text that was given separately may share them.
        if self.name == "train" or train.group_salt is None or not any(self.records):
            return []
        found = documents[np.isin(documents["group"], train.documents["group"])]
        return [found["document"][found["dataset"] == dataset] for dataset in range(len(self.datasets))]

    def own_document_counts(self, samples: Sample) -> np.ndarray:
        rows = self._rows(samples.number)[1][:, :-1]
        ids = self._ids[rows]
        own = self.database.table.groups(np.maximum(ids, 0)) == self.table.groups(rows)[..., None]
        return np.asarray((own & (ids >= 0)).sum(-1) * (rows >= 0))

    def unreadable(self) -> Iterator[tuple[str, range]]:
        project = self.database.project
        if self.neighbors:
            if project.content("query") is not None or not project.folder("query").exists():
                self.database.check_unchanged("query")  # Otherwise the stage is damaged, which is reported below.
            for problem in self.neighbors.problems(content=True):
                yield f"{problem}; build again with overwrite=True.", range(self.num_samples)

    def missed_neighbors(self, seed: int) -> Iterator[tuple[int, int, int, int]]:
        database, project = self.database, self.database.project
        if not self.neighbors or project.stored_index(len(database)).uses_texts:
            return
        numbers = sample_rows(self.num_samples, -(-_RECALL_CHUNKS // database.chunks_per_sample), seed)
        rows = self._rows(numbers)[1][:, :-1]
        samples, chunks = np.nonzero((rows >= 0) & self.table.has_text(np.maximum(rows, 0)))
        if len(rows := rows[samples, chunks]):
            database.check_unchanged("embed", "index")
            missed, wanted = self._missed(rows, min(10, database.num_neighbors))
            yield from zip(numbers[samples].tolist(), chunks.tolist(), missed.tolist(), wanted.tolist(), strict=True)

    def _missed(self, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how many of its ``k`` exact neighbors are not stored, and how many there are."""
        project, ids = self.database.project, self._ids[rows, :k]
        queries = np.asarray(project.vectors(self.name)[rows], np.float32)
        best, true = Searcher(ExactIndex(), project, asking=self.table)(Queries(queries), k, rows)
        stored, _ = rerank(project.vectors("train"), queries, np.where(ids < len(self.database), ids, -1), k)
        wanted = (true >= 0).sum(1)
        worst = np.where(true >= 0, best, np.inf).min(1, keepdims=True)  # A neighbor that ties with this one is a hit.
        hits = ((stored >= worst) | np.isclose(stored, worst, 1e-5, 0)).sum(1)
        return np.maximum(wanted - hits, 0), wanted
