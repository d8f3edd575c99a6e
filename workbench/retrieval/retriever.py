"""A retriever joins blocks, their vectors and an index, and finds the best blocks for a text."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench import launch, store
from workbench.errors import InvalidValue, check_int
from workbench.retrieval.blocks import Blocks, as_blocks, row_ranges, sample_texts
from workbench.retrieval.builder import IndexBuilder
from workbench.retrieval.embedders import Embedder, load_embedder
from workbench.retrieval.embeddings import Embeddings
from workbench.retrieval.indexes import Database, Filter, Found, Queries, as_index, build_and_open
from workbench.retrieval.indexes.lsh import LSHIndex
from workbench.retrieval.own_state import state_of
from workbench.retrieval.vectors import as_vectors

_QUERIES_AT_ONCE = 4096


def block_table(blocks: Blocks, rows: np.ndarray) -> pd.DataFrame:
    ids = blocks.ids
    columns = {"row": rows, "id": rows if ids is None else ids[rows]}
    return pd.DataFrame(columns | {"title": blocks.titles(rows) or [""] * len(rows), "text": blocks.texts(rows)})


class QueryEmbedder:
    """Embeds queries into the space of some vectors. The model is loaded for the first query."""

    def __init__(self, source: Any, dim: int, device: str = "auto") -> None:
        self._source, self._dim = source, dim
        self._device = launch.check_device(device)

    @cached_property
    def _ready(self) -> Embedder:
        embedder = self._source.embedder if isinstance(self._source, Embeddings) else load_embedder(self._source)
        return embedder.on(launch.resolve_device(self._device) if embedder.runs_model else "cpu")

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return as_vectors("The embedded query", self._ready.embed(texts, queries=True), self._dim)


class Retriever:
    """Searches ``blocks`` by text: with BM25 if there are no ``embeddings``, and otherwise by inner product.

    Args:
        blocks: The texts to search, in any form that ``IndexBuilder`` takes.
        embeddings: What ``IndexBuilder`` made of these blocks, or its folder.
        index: ``"exact"``, ``"bm25"``, ``"hybrid"``, ``"lsh"``, ``"auto"``, a faiss factory string, or an ``LSHIndex``
            of the embeddings. One that is given by name is built now, and lasts as long as this object.
        recall: The recall@10 that an approximate index, given by name, must reach. The default is ``build_retro``'s.
        embedder: What embeds the queries, if the embeddings cannot name it: your own function, or the checkpoint of
            vectors that were imported from Megatron.
        device: Where queries are embedded: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``.
    """

    def __init__(
        self,
        blocks: Any,
        embeddings: Any = None,
        index: Any = None,
        *,
        recall: float | None = None,
        embedder: Any = None,
        device: str = "auto",
    ) -> None:
        self.blocks = as_blocks(blocks)
        self.embeddings = embeddings if isinstance(embeddings, Embeddings | None) else Embeddings(embeddings)
        if index is None:
            index = "bm25" if self.embeddings is None else "exact"
        self._index = as_index("lsh" if isinstance(index, LSHIndex) else index, len(self.blocks), recall)
        if isinstance(index, LSHIndex) and recall is not None:
            raise InvalidValue(f"recall={recall!r} does not apply to an LSHIndex; call its tune(recall) instead.")
        vectors = None
        if self._index.uses_vectors:
            if self.embeddings is None:
                raise InvalidValue(f"index={self._index.name!r} searches vectors; pass the blocks' embeddings too.")
            if isinstance(index, LSHIndex):
                index.check_source(self.embeddings)
                self.blocks = index.aligned(self.blocks, self.embeddings)
            else:
                self.blocks = self.embeddings.aligned(self.blocks)
            vectors, source = self.embeddings.vectors, self.embeddings if embedder is None else self._checked(embedder)
            self._embed = QueryEmbedder(source, vectors.shape[1], device)
        self._given = index, embedder
        if isinstance(index, LSHIndex):
            self._search = index.as_search()
            return
        folder, database = Path(tempfile.mkdtemp(prefix="workbench-index-")), Database(self.blocks, vectors)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._search = build_and_open(self._index, database, folder)

    def _checked(self, given: Any) -> Embedder | Embeddings:
        """The given embedder, if it is the one that made the embeddings. Any other is refused."""
        assert self.embeddings is not None
        record = self.embeddings.record
        embedder = load_embedder(given).for_searching(record).probing(sample_texts(self.blocks, 4)).known_as(record)
        if embedder.type == record["type"] == "tfidf":
            return self.embeddings  # Only the stored TF-IDF has been fitted.
        if record["fingerprint"] not in (None, embedder.fingerprint):
            raise InvalidValue(
                f"{self.embeddings.path} was embedded by {record['name']}, and this {embedder.name} gives other "
                "vectors; pass that embedder, or embed the blocks with this one."
            )
        return embedder

    @classmethod
    def build(
        cls,
        embedder: Any,
        blocks: Any,
        out: store.StrPath,
        index: Any = "exact",
        *,
        recall: float | None = None,
        device: str = "auto",
        **options: Any,
    ) -> Self:
        """Embed the blocks, or reuse their stored vectors, and return a retriever over them.

        Args:
            embedder: What embeds the blocks and the queries, as for ``IndexBuilder``.
            blocks: The texts to search, as for ``IndexBuilder``.
            out: The folder for the vectors.
            index: How they are searched, as for ``Retriever``.
            recall: The recall@10 that an approximate index must reach.
            device: Where the embedder runs: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``.
            options: Further arguments of ``IndexBuilder``, such as ``workers`` or ``overwrite``.
        """
        embedder, blocks = load_embedder(embedder), as_blocks(blocks)
        embeddings = IndexBuilder(embedder, blocks, out, device=device, **options).build_and_save_index()
        return cls(blocks, embeddings, index, recall=recall, embedder=embedder, device=device)

    def reranked(self, model: Any, candidates: int = 50, *, device: str = "auto") -> "Retriever":
        """A retriever that puts this one's best ``candidates`` in the order that a cross-encoder gives them.

        Args:
            model: A cross-encoder's hub name or folder, a ``CrossEncoder``, or a function from a list of (query,
                passage) pairs to their scores.
            candidates: How many blocks are reranked. Any further ones follow in their old order.
            device: Where a named model runs: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``.
        """
        from workbench.retrieval.reranking import RerankedRetriever

        return RerankedRetriever(self, model, candidates, device)

    @property
    def fingerprint(self) -> str:
        """Equal for retrievers that give the same results."""
        index, embedder = self._given
        state = [repr(index.setting), len(index)] if isinstance(index, LSHIndex) else state_of(index)
        vectors = self.embeddings and [
            self.embeddings.fingerprint,
            self.embeddings.record["type"] == "own" and state_of(embedder),
        ]
        return store.fingerprint(self.blocks.fingerprint, vectors, self._index.name, self._index.recall, state)

    def search_many(self, texts: Sequence[str], k: int = 10) -> Found:
        """The scores and rows of the best ``k`` blocks for ``texts``: (text, k), best first. A missing row is -1."""
        if isinstance(texts, str):
            raise InvalidValue("texts is one string; give a list of them, or use search.")
        queries, k, parts = as_blocks(texts, "texts"), check_int("k", k), []
        for part in map(queries.texts, row_ranges(len(queries), _QUERIES_AT_ONCE)):
            asked = Queries(self._embed(part) if self._index.uses_vectors else None, part)
            parts.append(self._search(asked, k, Filter()))
        return np.concatenate([scores for scores, _ in parts]), np.concatenate([rows for _, rows in parts])

    def at_most(self, k: int) -> int:
        """``k``, or the number of blocks if that is smaller."""
        return min(k, len(self.blocks))

    def search(self, text: str, k: int = 10) -> pd.DataFrame:
        """The best ``k`` blocks for ``text``, as a table of ``row``, ``id``, ``score``, ``title`` and ``text``."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidValue(f"text={text!r:.80} cannot be searched for; give a string with some words.")
        (scores,), (rows,) = self.search_many([text], self.at_most(check_int("k", k)))
        table = block_table(self.blocks, rows[rows >= 0])
        table.insert(2, "score", scores[rows >= 0])
        return table

    def __repr__(self) -> str:
        return f"Retriever(blocks={len(self.blocks):_}, index={self._index.name!r})"
