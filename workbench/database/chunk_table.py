"""Reading what the chunk stage wrote: one split's documents, as rows of ``chunk_length`` tokens.

A document ends with one end token, and its last row is filled with more of them. The table holds its own tokens,
titles and tokenizer, so a Retro folder does not need its corpus.
"""

from __future__ import annotations

import bisect
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.corpus.building import METADATA
from workbench.corpus.duplicates import Documents
from workbench.corpus.splitting import SplitRecord
from workbench.database.base import Chunks
from workbench.errors import NotFound

KIND, VERSION = "retro-chunks", 1
# ``document`` indexes the corpus that was given. Documents of one ``group`` never retrieve each other.
DOCUMENT = np.dtype([("dataset", "<i4"), ("document", "<i8"), ("group", "<u8"), ("start", "<i8"), ("end", "<i8")])


class ChunkTable:
    """``owners`` gives each row's index in ``documents``. The embed stage reads the table as ``Blocks``."""

    def __init__(self, path: Path) -> None:
        self._folder = folder = store.open_folder(path, KIND, VERSION)
        names = "tokens", "lengths", "owners", "documents"
        self.tokens, self.lengths, self.owners, self.documents = (np.asarray(folder.array(name)) for name in names)
        self.document_titles = store.Strings(path, "titles")
        self.kept = None
        if METADATA in folder.files:
            from workbench.corpus.metadata import Metadata

            self.kept = Metadata(path / METADATA)  # A row for each of ``documents``.
        self.path, self.fields = path, list(self.kept.types) if self.kept else []
        self.datasets: list[str] = list(folder.summary["datasets"])
        self.records = [record and SplitRecord(**record) for record in folder.summary["datasets"].values()]
        self.fingerprint = folder.fingerprint
        self.inputs = list(folder.inputs.values())
        self.unlike = folder.parameters["unlike"]  # The inputs whose near copies were left out of this table.
        self.edges = np.array(folder.summary["edges"])  # Dataset d has the rows from edges[d] to edges[d + 1].
        self.dropped: int = folder.summary["dropped"]
        self.end_token: int = folder.summary["end_token"]
        self.group_salt: int | None = folder.summary.get("group_salt")

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkTable, (self._folder.path,)

    def __len__(self) -> int:
        return len(self.tokens)

    def expect_random_reads(self) -> None:
        titles = self.document_titles
        store.expect_random_reads(self.tokens, self.lengths, self.owners, self.documents, titles.data, titles.ends)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self._folder.path.is_dir():
            raise NotFound(f"{self._folder.path.parents[1]} was rebuilt or moved after it was opened; open it again.")
        return Tokenizer.load(self._folder.path)

    def read(self, rows: np.ndarray) -> Chunks:
        """The row -1 gives padding."""
        real, rows, length = rows >= 0, np.maximum(rows, 0), self.tokens.shape[1]
        mask = np.arange(length) < np.where(real, self.lengths[rows], 0)[..., None]
        tokens, owners = self.tokens[rows].astype(np.int64), self.documents[self.owners[rows]]
        dataset, document = (np.where(real, owners[name], -1) for name in ("dataset", "document"))
        offset = (rows - owners["start"]) * length
        return Chunks(np.where(mask, tokens, self.end_token), mask, dataset, document, offset)

    def groups(self, rows: np.ndarray) -> np.ndarray:
        return self.documents.take(self.owners.take(rows))["group"].copy()

    def document_spans(self, rows: np.ndarray) -> np.ndarray:
        """(row, 2): the rows at which each row's document starts and ends."""
        documents = self.documents[self.owners[rows]]
        return np.column_stack([documents["start"], documents["end"]])

    def find(self, dataset: int, document: int) -> int:
        """The row of ``documents`` at which this document is, or would be."""
        return bisect.bisect_left(self.documents, (dataset, document), key=lambda row: (row[0], row[1]))

    def row_at(self, dataset: int, document: int, offset: int) -> int:
        """The row that starts at this token of this document, or -1."""
        place, (chunk, within) = self.find(dataset, document), divmod(int(offset), self.tokens.shape[1])
        for found in self.documents[place : place + 1]:
            same = (found["dataset"], found["document"]) == (dataset, document)
            if same and not within and 0 <= chunk < found["end"] - found["start"]:
                return int(found["start"]) + chunk
        return -1

    def spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where these rows of ``documents`` start and end in the flattened tokens, with their end token."""
        found, length = self.documents[documents], self.tokens.shape[1]
        starts = found["start"] * length
        return starts, np.maximum(starts, (found["end"] - 1) * length + self.lengths[found["end"] - 1])

    def as_documents(self, dataset: int) -> Documents:
        first = self.find(dataset, 0)
        numbers = self.documents["document"][first : self.find(dataset + 1, 0)]

        def spans(documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self.spans(first + np.searchsorted(numbers, documents))

        return Documents(self.tokens.reshape(-1), numbers, spans, self.end_token)

    def field(self, name: str) -> Any:
        """A kept field of every document, as an Arrow array."""
        assert self.kept is not None
        return self.kept.column(name)

    def dropped_documents(self) -> list[Documents]:
        if "dropped_edges.npy" not in self._folder.files:
            return []
        tokens, edges = self._folder.array("dropped_tokens"), self._folder.array("dropped_edges")
        return [Documents(tokens, range(len(edges) - 1), lambda rows: (edges[rows], edges[rows + 1]), self.end_token)]

    def text_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Lengths without the end token. A row with only that token has no text, and takes no part in retrieval."""
        return self.lengths[rows] - (self.documents["end"][self.owners[rows]] == rows + 1)

    def has_text(self, rows: np.ndarray) -> np.ndarray:
        """``text_lengths(rows) > 0``, with a third as many random reads."""
        found = self.lengths[rows] > 1
        found[~found] = self.text_lengths(rows[~found]) > 0
        return found

    ids = None  # For the ``Blocks`` protocol: a chunk's id is its row, and it has no title.

    def titles(self, rows: np.ndarray) -> None:
        return None

    def texts(self, rows: np.ndarray) -> list[str]:
        return self.tokenizer.decode_rows(self.tokens[rows], self.text_lengths(rows))
