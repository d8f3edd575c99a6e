"""``RetroInspector``: reading a Retro folder, without torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import store
from workbench.corpus import Blend, Corpus, Tokenizer, as_blend
from workbench.errors import InvalidValue, check_bool, check_choice, check_int
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.embedders import as_embedder
from workbench.retro.backend import Backend
from workbench.retro.folder import FolderBackend
from workbench.retro.model_methods import ModelMethods
from workbench.retro.retrieved import neighbor_table, overlap_table

if TYPE_CHECKING:
    import pandas as pd

    from workbench.views.neighbor_browser import NeighborBrowser


class RetroInspector(ModelMethods):
    """The samples, database and neighbours of a Retro folder. Opening takes the same time at any size.

    Args:
        seq_length: Another sample length than the stored default; any multiple of the chunk length.
        embedder: For ``search``, where the folder was built with your own embedder, or its model has moved.
    """

    def __init__(
        self, path: store.StrPath, seq_length: int | None = None, *, embedder: Any = None, device: str = "auto"
    ) -> None:
        self._backend: Backend = FolderBackend(store.as_path("path", path), seq_length)
        device = check_choice("device", device, ("auto", "cpu", "cuda"))
        self._backend.lend(None if embedder is None else as_embedder(embedder), device)

    def __reduce__(self) -> tuple[Any, ...]:
        return RetroInspector, (self.path, self.seq_length)

    @property
    def path(self) -> Path:
        return self._backend.path

    @property
    def chunk_length(self) -> int:
        return self._backend.chunk_length

    @property
    def seq_length(self) -> int:
        return self._backend.seq_length

    @property
    def num_neighbors(self) -> int:
        return self._backend.num_neighbors

    @property
    def tokenizer(self) -> Tokenizer:
        return self._backend.tokenizer

    def neighbors(self, sample_id: int, chunk_id: int, data_key: str = "train") -> pd.DataFrame:
        """A chunk's neighbours, best first. A missing neighbour has no row.

        ``overlap`` is the longest run of tokens that the chunk shares with the neighbour and its continuation.
        ``next_overlap`` is the same for the following chunk, which Retro predicts from these neighbours.
        """
        sample, at = self._sample(data_key, sample_id), self._chunk_id(chunk_id)
        pair = slice(at, at + 2)
        return neighbor_table(
            self._backend, sample.neighbors[at], sample.scores[at], sample.tokens[pair], sample.mask[pair]
        )

    def search(self, text: str, k: int = 10) -> pd.DataFrame:
        """The database chunks nearest to any text, in the columns of ``neighbors``."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidValue(f"text={text!r:.80} cannot be searched for; give a string with some words.")
        scores, ids = self._backend.search([text], min(check_int("k", k), self._backend.num_chunks))
        tokens = np.array([self.tokenizer.encode(text) or [-1]] * 2)
        return neighbor_table(self._backend, ids[0], scores[0], tokens, np.array([[True], [False]]))

    def overlaps(
        self,
        data_key: str = "train",
        *,
        k: int = 10,
        limit: int | None = 2000,
        seed: int = 0,
        random_neighbors: bool = False,
    ) -> pd.DataFrame:
        """A row for each chunk: its largest ``overlap`` and ``next_overlap`` over its first ``k`` neighbours.

        About ``limit`` chunks are measured, from randomly chosen samples; ``None`` measures all.
        ``random_neighbors`` draws the neighbours at random, as a baseline.
        """
        count = self.get_pt_num_samples(data_key)
        wanted = count if limit is None else -(-check_int("limit", limit) * self.chunk_length // self.seq_length)
        samples = sample_rows(count, wanted, check_int("seed", seed, 0))
        chance = np.random.default_rng(seed) if random_neighbors else None
        return overlap_table(self._backend, data_key, samples, check_int("k", k), chance)

    def plot_overlaps(self, ax: Any = None, *, k: int = 10, limit: int | None = 2000) -> Any:
        """Plot the share of chunks that share a run of each length with a neighbour, beside random chunks."""
        from workbench.views.overlap_plot import plot_overlaps

        return plot_overlaps(self, ax, k, limit)

    def neighbors_for(
        self, corpus: Corpus | Blend, out: store.StrPath, *, workers: int | None = None, overwrite: bool = False
    ) -> RetroInspector:
        """An inspector whose ``"valid"`` split is all of ``corpus``, with neighbours from this database.

        ``out`` is a whole Retro folder. It shares the database's files by hard links, where the disk allows.
        """
        from workbench.retro.new_text import build_for_new_text

        root = store.as_path("out", out)
        embedder = build_for_new_text(
            self._backend, as_blend(corpus), root, workers, check_bool("overwrite", overwrite)
        )
        return RetroInspector(root, self.seq_length, embedder=embedder, device=self._backend.device)

    def summary(self) -> pd.DataFrame:
        """The folder's settings and counts."""
        import pandas as pd

        backend = self._backend
        facts = {
            "chunk_length": self.chunk_length,
            "seq_length": self.seq_length,
            "database chunks": backend.num_chunks,
        }
        facts |= {f"{split} samples": backend.num_samples(split) for split in backend.splits}
        return pd.Series(facts | backend.describe(), dtype=object).to_frame("value")

    def browse(
        self,
        sample_id: int = 0,
        chunk_id: int = 0,
        data_key: str | None = None,
        *,
        num_neighbors: int = 4,
        model: Any = None,
        **options: Any,
    ) -> NeighborBrowser:
        """A widget for reading samples beside their neighbours.

        With a ``model`` it starts on the validation split, and shows what the neighbours did to each token's loss.
        """
        if model is not None:
            from workbench.views.explain_browser import ExplainBrowser

            return ExplainBrowser(self, sample_id, chunk_id, data_key or "valid", num_neighbors, model=model, **options)
        from workbench.views.neighbor_browser import NeighborBrowser

        return NeighborBrowser(self, sample_id, chunk_id, data_key or "train", num_neighbors, **options)

    def __repr__(self) -> str:
        samples = "".join(f", {split}_samples={self._backend.num_samples(split):_}" for split in self._backend.splits)
        return f"RetroInspector(chunks={self._backend.num_chunks:_}, chunk_length={self.chunk_length}{samples})"
