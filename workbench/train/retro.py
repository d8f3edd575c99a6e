"""The objective of Retro, and of the GPT that is its baseline on the same samples."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from workbench.corpus.samples import IGNORE, Mixture, Sample, Samples
from workbench.errors import InvalidValue
from workbench.models import ModelConfig, is_retrieval_tensor
from workbench.retro import RetroInspector
from workbench.retro.lm.agreement import check_chunks, check_neighbor_count, check_tokenizer
from workbench.retro.retrieved import retrieve
from workbench.train.language import check_ids
from workbench.train.objective import Batch, Metrics, Objective, Outputs, Task

if TYPE_CHECKING:
    from workbench.train.engine import Engine

_NEIGHBORS = ("neighbor_tokens", "neighbor_mask")


class RetroSamples(Mixture):
    """A split's samples, with their first ``num_neighbors`` neighbours. Padding is no target."""

    def __init__(self, retro: RetroInspector, split: str, num_neighbors: int) -> None:
        parts: list[Any] = [(ids, weight) for weight, ids in retro._backend.sampling(split)]
        super().__init__(parts)
        self._retro, self._split, self._num_neighbors = retro, split, num_neighbors

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return {name: array[0] for name, array in self.batch(np.array([index])).items()}

    def batch(self, indices: np.ndarray) -> Sample:
        backend = self._retro._backend
        tokens, mask, neighbors = backend.batch(self._split, indices)
        text, real = (array.reshape(len(indices), -1)[:, : backend.seq_length + 1] for array in (tokens, mask))
        arrays = {"input_ids": text[:, :-1].copy(), "labels": np.where(real[:, 1:], text[:, 1:], IGNORE)}
        if self._num_neighbors:
            found = retrieve(backend, neighbors[..., : self._num_neighbors])
            arrays |= {"neighbor_tokens": found.tokens, "neighbor_mask": found.mask}
        return arrays


def _at_length(name: str, retro: object, seq_length: int | None) -> RetroInspector:
    if not isinstance(retro, RetroInspector):
        maker = "wb.build_retro(corpus, out)" if name == "data" else "data.neighbors_for(corpus, out)"
        raise InvalidValue(f"{name}={retro!r:.80} has no neighbours; give a RetroInspector, such as {maker}.")
    return retro if seq_length in (None, retro.seq_length) else RetroInspector(retro.path, seq_length)


class RetroLM(Objective):
    """Predict each next token of a ``RetroInspector``'s samples; a Retro also reads each chunk's neighbours.

    Validation reports a Retro's loss with its neighbours as "val_loss", and without them as "val_loss_off".
    """

    def __init__(self, task: Task) -> None:
        data = _at_length("data", task.data, task.config.seq_length)
        valid = data if task.valid is None else _at_length("valid", task.valid, data.seq_length)
        super().__init__(replace(task, config=replace(task.config, seq_length=data.seq_length)))
        if not self.model.causal:
            raise InvalidValue(f"kind={self.model.kind!r} cannot train on Retro samples; use 'retro' or 'gpt'.")
        self.tokenizer, self.vocab_size = data.tokenizer, data.tokenizer.vocab_size
        if task.tokenizer is not None:
            check_tokenizer(data._backend, "The model", task.tokenizer)
        check_tokenizer(valid._backend, f"A model for {data.path}", self.tokenizer)
        if self.model.kind == "retro":
            self.model = self._fitted(self.model, data, valid)
        self.split_record = data._backend.split_record("train")
        self.train = self._samples(data, "train")
        validating = task.valid is not None or (task.valid_fraction > 0 and "valid" in data._backend.splits)
        self.valid = self._samples(valid, valid._split("valid")) if validating else []  # type: ignore[assignment]
        self.inputs = {"data": data._backend.fingerprint, "valid": valid._backend.fingerprint if validating else None}

    @staticmethod
    def _fitted(model: ModelConfig, data: RetroInspector, valid: RetroInspector) -> ModelConfig:
        if model.num_neighbors == ModelConfig.num_neighbors:  # The default gives way to a folder with fewer.
            model = model.replace(num_neighbors=min(model.num_neighbors, data.num_neighbors))
        model = model.replace(chunk_length=model.chunk_length or data.chunk_length)
        for retro in (data, valid):
            check_chunks(retro._backend, "The model", model)
            check_neighbor_count(retro._backend, model.num_neighbors)
        return model

    def _samples(self, retro: RetroInspector, split: str) -> Samples:
        return RetroSamples(retro, split, self.model.num_neighbors if self.model.kind == "retro" else 0)

    def is_frozen(self, name: str) -> bool:
        return self.config.freeze_base and not is_retrieval_tensor(name)

    def prepare(self, batch: Batch) -> Batch:
        check_ids(batch, self.vocab_size)
        return super().prepare(batch)

    def forward(self, engine: Engine, batch: Batch, *carried: Tensor) -> Outputs | Tensor | tuple[Tensor, ...]:
        model = engine.model
        hidden = model.embedding(batch["input_ids"]) if engine.first else carried[0]
        if "neighbor_tokens" not in batch:
            passed_on = hidden = model.run_layers(hidden)
        else:
            neighbors = model.embed_neighbors(batch["neighbor_tokens"]) if engine.first else carried[1]
            hidden, _ = passed_on = model.run_stage(hidden, neighbors, neighbor_mask=batch["neighbor_mask"])
        return {"loss": engine.token_loss(hidden, batch["labels"])} if engine.last else passed_on

    def evaluate(self, engine: Engine, batches: list[Batch]) -> Metrics:
        metrics = super().evaluate(engine, batches)
        if self.model.kind == "retro":
            bare = [{name: value for name, value in batch.items() if name not in _NEIGHBORS} for batch in batches]
            metrics |= {f"{name}_off": value for name, value in super().evaluate(engine, bare).items()}
        return metrics
