"""Stored vectors, a row for each block."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from workbench import store
from workbench.retrieval.embedders import Embedder, stored_embedder

KIND, VERSION = "embeddings", 1


class Embeddings:
    """What ``IndexBuilder`` wrote: ``vectors`` is a memory map, and ``ids`` names its rows, both in input order."""

    def __init__(self, path: store.StrPath) -> None:
        self._folder = store.open_folder(path, KIND, VERSION)
        self.path = self._folder.path
        self.vectors: np.ndarray = self._folder.array("vectors")

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def ids(self) -> np.ndarray:
        return np.arange(len(self))

    @property
    def fingerprint(self) -> str:
        return self._folder.fingerprint

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder of these vectors. Pass it to ``IndexBuilder`` to put more text into the same space."""
        return stored_embedder(self._folder.summary["embedder"], self.path)

    def __repr__(self) -> str:
        return f"Embeddings(rows={len(self):_}, dim={self.vectors.shape[1]}, dtype={self.vectors.dtype})"
