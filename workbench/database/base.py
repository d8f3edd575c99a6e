"""The interface of a chunk database. Our Retro folders and Megatron's work directories both implement it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents, near_copies
from workbench.corpus.splitting import SplitRecord
from workbench.database.exact import ExactSearch
from workbench.errors import InvalidValue, check_choice, check_id, check_int
from workbench.matching.quoting import Quote, find_quotes
from workbench.retrieval.blocks import HasBlocks


def check_seq_length(seq_length: object, chunk_length: int) -> int:
    length = check_int("seq_length", seq_length)
    if length % chunk_length:
        lower = max(1, length // chunk_length) * chunk_length
        raise InvalidValue(
            f"seq_length={length} is not a multiple of chunk_length={chunk_length}; choose {lower} or "
            f"{lower + chunk_length}."
        )
    return length


@dataclass(frozen=True)
class Chunks:
    """Database chunks, for ids of any shape. The id -1 gives a chunk of padding, whose dataset is -1."""

    tokens: np.ndarray  # (..., token), padded with the end token
    mask: np.ndarray  # (..., token), false on padding
    dataset: np.ndarray
    document: np.ndarray
    offset: np.ndarray  # The position of the first token in its document.


@dataclass(frozen=True)
class Sample:
    """A sample with its neighbors, or a batch of them along a first axis. Index a batch to get one sample.

    The text has one chunk more than the sample, because the last token's target lies in that chunk.
    """

    number: np.ndarray
    dataset: Any  # An integer, or an array of them.
    tokens: np.ndarray  # (..., chunk + 1, token)
    mask: np.ndarray  # (..., chunk + 1, token), false on padding
    documents: np.ndarray  # (..., chunk + 1), the document in which each chunk starts, or -1 for padding
    offsets: np.ndarray  # (..., chunk + 1), the position in that document
    neighbors: np.ndarray  # (..., chunk, neighbor), database ids, best first, or -1 where one is missing
    scores: np.ndarray  # (..., chunk, neighbor), NaN where a neighbor is missing or has no stored score

    def __getitem__(self, index: Any) -> Sample:
        return Sample(*(array[index] for array in vars(self).values()))

    @staticmethod
    def stack(samples: list[Sample]) -> Sample:
        return Sample(*map(np.stack, zip(*(vars(sample).values() for sample in samples), strict=True)))


class Split(ABC):
    """The samples of one split, such as ``"train"``, with their stored neighbors."""

    database: ChunkDatabase
    name: str
    datasets: list[str]
    records: list[SplitRecord | None]  # For each dataset, how its documents were split off, if that is known.
    fields: Sequence[str] = ()  # The names of the documents' kept fields.
    num_samples: int
    num_distinct: int  # The samples from this number on repeat the first ones.
    sampling: list[tuple[range, float]]  # Consecutive ranges of sample numbers, with their weights in training.
    num_files: int  # How many files should hold the neighbors.

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkDatabase.split, (self.database, self.name)

    @abstractmethod
    def read(self, numbers: np.ndarray) -> Sample:
        """A batch of samples."""

    def sample(self, number: int) -> Sample:
        return self.read(np.array([check_id(f"{self.name} sample", number, self.num_samples)]))[0]

    @abstractmethod
    def documents(self) -> list[Documents]:
        """Each dataset's documents. Those of ``"train"`` are the database's."""

    @abstractmethod
    def title(self, dataset: int, document: int) -> str: ...

    def metadata(self, dataset: Any, document: Any) -> Any:
        """The kept fields of one or several documents as an Arrow table, or None if there are no fields."""
        return None

    @abstractmethod
    def doc_ids(self, sample: Sample) -> np.ndarray:
        """The documents that the sample's first ``seq_length + 1`` tokens touch."""

    @abstractmethod
    def chunk_documents(self, number: int) -> tuple[int, list[list[int]]]:
        """A sample's dataset, and the documents that have tokens in each of its chunks and in the one after them."""

    @property
    @abstractmethod
    def text_fingerprint(self) -> str:
        """Identifies the documents and their tokens."""

    @abstractmethod
    def find_token(self, dataset: int, document: int, offset: int) -> Iterator[tuple[int, int]]:
        """Each sample that holds this token of this document, with the token's position in it."""

    def find_chunk(self, dataset: int, document: int, offset: int) -> Iterator[tuple[int, int]]:
        """Each (sample, chunk) that starts at this token of this document."""
        length = self.database.chunk_length
        return ((number, at // length) for number, at in self.find_token(dataset, document, offset) if not at % length)

    @cached_property
    def quotes(self) -> list[Quote]:
        """The documents of a held-out split that share a passage with the database."""
        return find_quotes(self.documents(), self.database.train.documents(), self.database.tokenizer.vocab_size)

    @cached_property
    def leaks(self) -> list[np.ndarray]:
        """For each dataset of a held-out split, the documents that have a near copy in the database."""
        return near_copies(self.documents(), self.database.train.documents())

    @property
    def divided(self) -> list[np.ndarray]:
        """For each dataset of a held-out split, the documents whose group has joined the database in an update."""
        return []

    # The audit checks the stored neighbors with the next three methods.

    @abstractmethod
    def own_document_counts(self, samples: Sample) -> np.ndarray:
        """(sample, chunk): how many stored neighbors come from a document that the search should have excluded."""

    @abstractmethod
    def unreadable(self) -> Iterator[tuple[str, range]]:
        """For each file of neighbors that cannot be read, the reason and the samples that it affects."""

    def missed_neighbors(self, seed: int) -> Iterator[tuple[int, int, int, int]]:
        """Recall of some chunks' neighbors, as (sample, chunk, missed, wanted). It is empty without stored vectors."""
        return iter(())


class ChunkDatabase(ABC):
    """The chunks that can be retrieved, and the splits whose samples retrieve them. It pickles as its path."""

    path: Path
    chunk_length: int
    seq_length: int
    end_token: int
    datasets: list[tuple[float, str]]  # (weight, name)
    splits: Mapping[str, Split]
    compares_with_query = False  # Whether ``where`` needs the fields of the query's document, which typed text lacks.

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    @abstractmethod
    def num_neighbors(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the samples and their neighbors. It does not change when the folder is moved."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of chunks."""

    @property
    def chunks_per_sample(self) -> int:
        return self.seq_length // self.chunk_length

    @property
    def train(self) -> Split:
        return self.splits["train"]

    def split(self, data_key: str) -> Split:
        return self.splits[check_choice("data_key", data_key, tuple(self.splits))]

    @abstractmethod
    def chunks(self, ids: np.ndarray) -> Chunks: ...

    ids = None  # For the ``Blocks`` protocol: a chunk's id is its row, and it has no title.

    def titles(self, rows: np.ndarray) -> None:
        return None

    def texts(self, rows: np.ndarray) -> list[str]:
        """The text of these chunks, without end tokens. With this method a database can be embedded as blocks."""
        chunks = self.chunks(np.asarray(rows, np.int64))
        return list(map(self.tokenizer.decode, map(np.extract, chunks.tokens != self.end_token, chunks.tokens)))

    @abstractmethod
    def with_continuation(self, ids: np.ndarray, count: int | None = None) -> np.ndarray:
        """(..., count): each id and the ids after it. Megatron's run on into the next document; ours give -1 there."""

    @abstractmethod
    def document_chunks(self, chunk: int) -> range:
        """The ids of all the chunks of this chunk's document."""

    @abstractmethod
    def first_chunk(self, dataset: int, document: int) -> int:
        """The id of a document's first chunk, or -1 if the database does not hold the document."""

    @cached_property
    def exact(self) -> ExactSearch:
        return ExactSearch(self)

    def index_folder(self) -> Path | None:
        """Where the splits' suffix indexes belong, or None if nothing may be written here."""
        return None

    def dropped_documents(self) -> list[Documents]:
        """The training documents that were left out of the database as leaks."""
        return []

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The settings and counts that can be read without a pass over the data."""


class HasDatabase(HasBlocks):
    """A base class of ``RetroInspector``, by which the packages that may not import it can recognize one."""

    database: ChunkDatabase
    searcher: Any  # A ``Search``.


def database_of(name: str, value: object, example: str = "RetroInspector(path)") -> ChunkDatabase:
    """The database of an argument that must be a ``RetroInspector``."""
    if not isinstance(value, HasDatabase):
        raise InvalidValue(f"{name}={value!r:.80} has no neighbors; give a RetroInspector, such as {example}.")
    return value.database
