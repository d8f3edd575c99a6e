"""Reranking a retriever's best candidates with a cross-encoder, which reads the query and the passage together."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from workbench import launch, store
from workbench._lazy import is_instance
from workbench.errors import InvalidValue, check_int
from workbench.retrieval.blocks import as_blocks, row_ranges, titled_texts
from workbench.retrieval.indexes import Found
from workbench.retrieval.own_state import state_of
from workbench.retrieval.retriever import Retriever
from workbench.store.hub import model_folder

_PAIRS_AT_ONCE = 2048


class RerankedRetriever(Retriever):
    """The scores are the cross-encoder's logits. Blocks beyond the candidates score 1, 2 and so on below the last."""

    def __init__(self, first: Retriever, model: Any, candidates: int, device: str) -> None:
        self._first, self._model, self._candidates = first, model, check_int("candidates", candidates)
        self._device = launch.check_device(device)
        self.blocks, self.embeddings, self._folder = first.blocks, first.embeddings, None
        if not isinstance(model, str | os.PathLike):
            if not callable(model):
                raise InvalidValue(f"model={model!r:.80} is not valid; give a cross-encoder's name, or a function.")
            return
        self._folder = model_folder(os.fspath(model), ("weights", "tokenizer", "sentence"), parameter="model")
        classes = store.read_json(self._folder / "config.json").get("architectures") or []
        if not any(name.endswith("ForSequenceClassification") for name in classes):  # It would get a random head.
            raise InvalidValue(
                f"model={str(model)!r} has no head that scores a pair of texts; give a cross-encoder, such as "
                "'cross-encoder/ms-marco-MiniLM-L6-v2'."
            )

    @cached_property
    def _score(self) -> Callable[[list[tuple[str, str]]], Any]:
        if self._folder is None and not is_instance(self._model, "sentence_transformers", "CrossEncoder"):
            return self._model
        import torch
        from sentence_transformers import CrossEncoder

        from workbench.checkpoints.huggingface.read import quietly, reading

        model = self._model
        if self._folder is not None:
            with reading(self._folder), quietly():
                options = {"local_files_only": True, "trust_remote_code": False, "model_kwargs": {"dtype": "float32"}}
                model = CrossEncoder(str(self._folder), device=launch.resolve_device(self._device), **options)
        return partial(model.predict, activation_fn=torch.nn.Identity(), show_progress_bar=False)

    @property
    def fingerprint(self) -> str:
        files = sorted(file for file in self._folder.iterdir() if file.is_file()) if self._folder else []
        model = list(map(store.fingerprint_file, files)) or state_of(self._model)
        return store.fingerprint(self._first.fingerprint, model, self._candidates)

    def at_most(self, k: int) -> int:
        return self._first.at_most(k)

    def search_many(self, texts: Sequence[str], k: int = 10) -> Found:
        rows = self._first.search_many(texts, max(k := check_int("k", k), self.at_most(self._candidates)))[1]
        scores, queries = np.full(rows.shape, -np.inf, np.float32), as_blocks(texts, "texts")
        asking, place = np.nonzero(rows[:, : self._candidates] >= 0)
        with launch.progress(len(asking), "Reranking", "pair", quiet=len(asking) <= _PAIRS_AT_ONCE) as bar:
            for part in row_ranges(len(asking), _PAIRS_AT_ONCE):
                passages = titled_texts(self.blocks, rows[asking[part], place[part]])
                given = np.asarray(self._score(list(zip(queries.texts(asking[part]), passages, strict=True))))
                if given.shape != part.shape or given.dtype.kind not in "fiub" or not np.isfinite(given).all():
                    raise InvalidValue(
                        f"The reranker gave {given!r:.80} for {len(part):,} pairs; use one that gives a single finite "
                        "score for each."
                    )
                scores[asking[part], place[part]] = given
                bar.update(len(part))
        head, tail = np.split(scores, [self._candidates], axis=1)
        tail[:] = head.min(1, keepdims=True) - np.arange(1, tail.shape[1] + 1)
        order = np.argsort(-np.where(rows >= 0, scores, -np.inf), axis=1, kind="stable")[:, :k]
        rows = np.take_along_axis(rows, order, 1)
        return np.where(rows >= 0, np.take_along_axis(scores, order, 1), -np.inf), rows

    def __repr__(self) -> str:
        name = store.short_name(self._model) if self._folder else getattr(self._model, "__name__", "...")
        return f"{self._first!r}.reranked({name!r}, candidates={self._candidates})"
