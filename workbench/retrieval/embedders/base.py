"""What the builders ask of an embedder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import InvalidValue


class Embedder:
    """Small and picklable until ``on`` loads it. Vectors are compared by inner product."""

    type: str
    name: str
    runs_model = False  # Whether it needs torch, and can use a GPU.
    shard_rows = 8192
    truncated = 0  # How many texts it has cut to its model's length.

    @property
    def fingerprint(self) -> str:
        raise NotImplementedError

    def probing(self, texts: Sequence[str]) -> Embedder:
        """The same embedder, whose fingerprint may rest on what it gives for these texts."""
        return self

    def record(self) -> dict[str, Any]:
        return {"type": self.type, "name": self.name, "fingerprint": self.fingerprint}

    def save(self, folder: Path, sample: Callable[[], list[str]], seed: int) -> None:
        """Write what is needed to embed more text later, fitting it on ``sample()`` if it is not fitted yet."""

    def on(self, device: str, folder: Path | None = None) -> Embedder:
        """An embedder that is ready to run. ``folder`` is where ``save`` wrote."""
        return self

    def embed(self, texts: Sequence[str], *, queries: bool = False, batch_size: int = 128) -> np.ndarray:
        """(text, dimension), float32."""
        raise NotImplementedError

    def tokenize(self, text: str) -> list[int]:
        raise InvalidValue(f"The embedder {self.name} has no token ids; give it a tokenize(text) method.")

    def __repr__(self) -> str:
        return f"Embedder({self.name!r})"


def normalize(vectors: np.ndarray) -> np.ndarray:
    unit: np.ndarray = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit
