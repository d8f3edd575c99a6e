"""Embedders, the embeddings that they leave on disk, and indexes over those."""

from workbench.retrieval.builder import IndexBuilder
from workbench.retrieval.embeddings import Embeddings

__all__ = ["Embeddings", "IndexBuilder"]
