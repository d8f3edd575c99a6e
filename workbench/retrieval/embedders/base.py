"""The interface of an embedder, and the batching that all neural embedders share."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus import ICTBlocks
from workbench.errors import Conflict, InvalidValue
from workbench.retrieval.blocks import Blocks, titled_texts

Tokens = Sequence[Sequence[int] | np.ndarray]
Record = dict[str, Any]  # What a manifest stores about the embedder that made its vectors.
# The most tokens in a batch on a CPU. The activations of a larger batch no longer fit in the processor's cache.
CPU_BATCH_TOKENS = 2048
# Threads that embed form a pipeline: while one runs the model, the next tokenizes, and the last writes its vectors.
TOKENIZING, _RUNNING = threading.Lock(), threading.Lock()


class Embedder:
    """Turns texts into vectors that are compared by inner product. It is small and picklable until ``on`` loads it."""

    type: str
    name: str
    runs_model = False  # Whether it needs torch, and can use a GPU.
    shard_rows = 8192
    truncated = 0  # How many texts it has cut to its model's length.
    pad_id = -1
    opaque = False  # Whether it is the user's code, which can change while its fingerprint stays the same.

    @cached_property
    def fingerprint(self) -> str:
        """Embedders with the same fingerprint give the same vectors."""
        raise NotImplementedError

    def probing(self, texts: Sequence[str]) -> Embedder:
        """This embedder, with a fingerprint made from its vectors for these texts if it has no better one."""
        return self

    def known_as(self, record: Record) -> Embedder:
        """This embedder, with the recorded name and fingerprint if it gives the same vectors as the recorded one."""
        return self

    def for_searching(self, record: Record) -> Embedder:
        """This embedder as it ran when it stored the vectors with this record. Version 0.1.0 ignored some settings."""
        return self

    @property
    def origin(self) -> dict[str, Any]:
        """This embedder, as entries of a result's origin."""
        revision = self.record().get("revision")
        return {"embedder": store.cite(self.name)} | ({"embedder revision": revision} if revision else {})

    def record(self) -> Record:
        name = Path(self.name).name if Path(self.name).is_absolute() else self.name
        return {"type": self.type, "name": name, "fingerprint": self.fingerprint}

    def save(self, folder: Path, sample: Callable[[], list[str]], seed: int) -> None:
        """Write what is needed to embed more text later. An embedder that needs fitting is fitted on ``sample()``."""

    def note_location(self, folder: Path) -> None:
        """Leave in a finished result where this embedder's files are, if they are outside it."""

    def saved_in(self, folder: Path) -> Embedder:
        """A light copy to send to workers, which reads the files that ``save`` wrote to ``folder``."""
        return self

    def on(self, device: str) -> Embedder:
        """An embedder that is ready to run on this device."""
        return self

    def embed(self, texts: Sequence[str], *, queries: bool = False, batch_size: int = 128) -> np.ndarray:
        """The vectors of documents, or of queries: (text, dimension), float32."""
        raise NotImplementedError

    def tokenize(self, text: str) -> list[int]:
        raise InvalidValue(f"The embedder {self.name} has no token ids; give it a tokenize(text) method.")

    def encode(self, texts: Sequence[str], queries: bool) -> Tokens:
        """The token ids from which ``embed`` computes its vectors. A model cuts them, and adds to ``truncated``."""
        return [self.tokenize(text) for text in texts]

    def embed_blocks(self, blocks: Blocks, rows: np.ndarray, batch_size: int, queries: bool = False) -> np.ndarray:
        """The vectors of these blocks, or of the query that each gives."""
        return self.embed(_block_texts(blocks, rows, queries), queries=queries, batch_size=batch_size)

    def block_tokens(self, blocks: Blocks, rows: np.ndarray, queries: bool = False) -> Tokens:
        """The token ids from which ``embed_blocks`` computes its vectors."""
        return self.encode(_block_texts(blocks, rows, queries), queries)

    def __repr__(self) -> str:
        return f"Embedder({self.name!r})"


def _block_texts(blocks: Blocks, rows: np.ndarray, queries: bool) -> list[str]:
    """An ICT block's query is one of its sentences. Any other block is its own query, without its title."""
    if queries and isinstance(blocks, ICTBlocks):
        return blocks.decode([blocks.cloze(row)[1] for row in rows])
    return blocks.texts(rows) if queries else titled_texts(blocks, rows)


class ModelEmbedder(Embedder):
    """A neural network over token ids. Texts are batched by length, so that a batch has little padding."""

    runs_model = True
    shard_rows = 2048
    device = "cpu"

    def on(self, device: str) -> Embedder:
        ready = copy.copy(self)
        ready.load(device)
        return ready

    def load(self, device: str) -> None:
        """Prepare this object to run on the device. ``on`` calls it on a copy."""
        raise NotImplementedError

    def _forward(self, ids: Any, mask: Any, queries: bool) -> Any:
        """The vectors of one batch. ``ids`` and ``mask`` are (text, token), padded on the right, longest text first."""
        raise NotImplementedError

    def _batches(self, lengths: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        order, start = np.argsort(-lengths, kind="stable"), 0
        while start < len(order):
            fitting = max(1, CPU_BATCH_TOKENS // max(1, int(lengths[order[start]])))
            size = min(batch_size, fitting) if self.device == "cpu" else batch_size
            yield order[start : start + size]
            start += size

    def embed_tokens(self, tokens: Tokens, queries: bool, batch_size: int) -> np.ndarray:
        import torch

        batches = list(self._batches(np.fromiter(map(len, tokens), np.int64, len(tokens)), batch_size))
        padded = [pad_rows([tokens[row] for row in rows], self.pad_id) for rows in batches]
        masks = [np.arange(ids.shape[1]) < np.maximum(lengths, 1)[:, None] for ids, lengths in padded]

        def on_device(arrays: list[np.ndarray]) -> list[Any]:
            """One copy for all batches, because a copy from ordinary memory waits for the work before it."""
            joined = torch.from_numpy(np.concatenate(arrays, axis=None)).to(self.device)
            parts = joined.split([array.size for array in arrays])
            return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]

        with _RUNNING, torch.inference_mode():
            inputs = zip(on_device([ids for ids, _ in padded]), on_device(masks), strict=True)
            vectors = torch.cat([self._forward(ids, mask, queries) for ids, mask in inputs]).float().cpu().numpy()
        return vectors[np.argsort(np.concatenate(batches))]

    def embed_blocks(self, blocks: Blocks, rows: np.ndarray, batch_size: int, queries: bool = False) -> np.ndarray:
        with TOKENIZING:
            tokens = self.block_tokens(blocks, rows, queries)
        return self.embed_tokens(tokens, queries, batch_size)

    def embed(self, texts: Sequence[str], *, queries: bool = False, batch_size: int = 128) -> np.ndarray:
        return self.embed_tokens(self.encode(texts, queries), queries, batch_size)


class StoredFile:
    """An embedder's file in a folder of vectors. It is read on first use, when the folder may have been rebuilt."""

    def __init__(self, path: Path) -> None:
        self._path, self.checksum = path, store.fingerprint_file(path)

    def read(self, reader: Callable[[Path], Any]) -> Any:
        """Return ``reader(path)``, or raise if the file has changed."""
        try:
            return reader(self._path)
        finally:  # The check comes last, so that it also sees a change during the read.
            if store.fingerprint_file(self._path) != self.checksum:
                raise Conflict(f"{self._path.parent} was rebuilt after it was opened; open it again.")


def pad_rows(tokens: Tokens, pad: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids as a (row, token) matrix that is padded on the right, and each row's length."""
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    ids = np.full((len(tokens), lengths.max(initial=1)), pad, np.int64)
    ids[np.arange(ids.shape[1]) < lengths[:, None]] = np.concatenate(tokens)
    return ids, lengths
