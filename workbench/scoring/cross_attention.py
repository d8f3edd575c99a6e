"""Retro's way of reading: each whole chunk retrieves neighbors, to which the next chunk attends."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench import store
from workbench.database import database_of
from workbench.database.agreement import check_chunks, check_tokenizer
from workbench.database.padding import visible_neighbors
from workbench.database.retrieved import retrieve
from workbench.errors import InvalidValue, check_int
from workbench.inference.live import search_chunks
from workbench.scoring.method import Evidence, Method, Prediction, Readable
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.sources import DatabaseSource
from workbench.scoring.text import Text


class CrossAttention(Method):
    """Gives a Retro its neighbors. Each window is cut into chunks from its start, and searched like a sample.

    Args:
        retro: A ``RetroInspector`` with the model's tokenizer and chunk length.
        num_neighbors: By default as many as the model was trained with.
    """

    _is_control = False

    def __init__(self, retro: Any, num_neighbors: int | None = None) -> None:
        self._database = database_of("retro", retro)
        self._source, self.tokenizer = DatabaseSource(retro.searcher), self._database.tokenizer
        self.num_neighbors = None if num_neighbors is None else check_int("num_neighbors", num_neighbors)

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(repr(self), self._source.fingerprint)

    def readable(self, model: CausalModel, scored: Text) -> Iterator[Readable]:
        return self._source.readable(model.tokenizer, scored)

    def control(self, model: CausalModel) -> Method:
        return self.replace(_is_control=True)

    def check(self, model: CausalModel) -> None:
        if not model.network.is_retro:
            raise InvalidValue(f"{model.name} has no cross-attention; use wb.InContext, or add it with wb.retrofit.")
        check_chunks(self._database, model.name, model.network.module.config)
        check_tokenizer(self._database, model.name, model.tokenizer, model.network.vocab_rows)
        if model.window < (size := self._database.chunk_length):
            raise InvalidValue(f"window={model.window} holds no whole chunk, so nothing is read; give at least {size}.")

    def _neighbors(self, window: Window, chunks: np.ndarray, real: np.ndarray) -> np.ndarray:
        """The database ids, (chunk, neighbor)."""
        count = self.num_neighbors or window.model.network.module.config.num_neighbors
        if self._is_control:
            return np.random.default_rng(window.seed).integers(len(self._database), size=(len(chunks), count))
        known = window.memo.get(key := (id(self), window.start), np.empty((0, count), np.int64))
        new = search_chunks(self._source.searcher, chunks[len(known) :], real[len(known) :], count)
        window.memo[key] = np.concatenate([known, new])
        return np.asarray(window.memo[key][: len(chunks)])

    def predict(self, window: Window) -> Prediction:
        database, network, size = self._database, window.model.network, self._database.chunk_length
        # Neighbors serve the tokens after a whole chunk, so hidden padding moves a short prompt to a chunk's end.
        padding = max(size - window.prompt, 0) if window.start == 0 and window.prompt > window.lead else 0
        ids = np.pad(window.text[window.start :], (padding, 0), constant_values=database.end_token)
        real, whole = np.arange(len(ids)) >= padding, len(ids) // size * size
        words = real & (np.arange(len(ids)) >= padding + window.lead - window.start)
        found = retrieve(database, self._neighbors(window, *(each[:whole].reshape(-1, size) for each in (ids, words))))
        inputs = {
            "attention_mask": real,
            "neighbor_tokens": found.tokens,
            "neighbor_mask": visible_neighbors(found.mask, network.history.sees_padding),
        }
        rows, tensors = window.rows - window.start + padding, {k: network.tensor(v[None]) for k, v in inputs.items()}

        def evidence(_targets: np.ndarray) -> Evidence:
            chunks = ((rows + 1) // size - 1).tolist()
            read = {n: tuple(self._source.passages(found.ids[n][found.ids[n] >= 0])) for n in set(chunks) if n >= 0}
            return [read.get(chunk, ()) for chunk in chunks]

        return Prediction(window.model.run(ids, rows, window.keep, id(self), **tensors), evidence)
