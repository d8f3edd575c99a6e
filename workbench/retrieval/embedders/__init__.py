"""What turns text into vectors: the built-in TF-IDF, a Hugging Face encoder, or the user's own."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from workbench.errors import InvalidValue
from workbench.retrieval.embedders.base import Embedder
from workbench.retrieval.embedders.hub import HubEmbedder
from workbench.retrieval.embedders.own import OwnEmbedder
from workbench.retrieval.embedders.tfidf import TfidfEmbedder

__all__ = ["Embedder", "as_embedder", "stored_embedder"]


def as_embedder(embedder: Any) -> Embedder:
    if isinstance(embedder, Embedder):
        return embedder
    if embedder is None:
        return TfidfEmbedder()
    if isinstance(embedder, str) and (match := re.fullmatch(r"tfidf(?:-(\d+))?", embedder)):
        return TfidfEmbedder(int(match[1] or 256))
    if isinstance(embedder, str | os.PathLike):
        return HubEmbedder(os.fspath(embedder))
    return OwnEmbedder(embedder)


def stored_embedder(record: dict[str, Any], folder: Path) -> Embedder:
    """The embedder that wrote ``folder``, from what its ``record()`` left in the manifest."""
    if record["type"] == "tfidf":
        return TfidfEmbedder(record["dim"], folder)
    if record["type"] == "own":
        raise InvalidValue(f"These vectors come from your own {record['name']}, which is not stored; pass embedder=.")
    embedder = as_embedder(record["name"])
    if embedder.fingerprint != record["fingerprint"]:
        raise InvalidValue(
            f"{record['name']} has changed since it embedded {folder}; pass the earlier model as embedder=, or build "
            "again with overwrite=True."
        )
    return embedder
