"""The objective of Retro, and of the GPT that is its baseline on the same samples."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from workbench.analysis.seen import are_unseen, seen_chunks, seen_documents
from workbench.checkpoints.history import History, SeesPadding
from workbench.corpus.duplicates import near_copies
from workbench.corpus.samples import IGNORE, Batched, Mixture, Sample
from workbench.database import ChunkDatabase, Split, database_of, open_database
from workbench.database.agreement import check_chunks, check_neighbor_count, check_tokenizer
from workbench.database.padding import visible_neighbors, visible_text
from workbench.database.retrieved import retrieve
from workbench.errors import InvalidValue
from workbench.models import ModelConfig, is_retrieval_tensor
from workbench.train.config import GATE_LR
from workbench.train.engine import Engine
from workbench.train.objective import Batch, LeftOut, Metrics, Objective, Outputs, Task, check_ids

_NEIGHBORS = ("neighbor_tokens", "neighbor_mask")


class RetroSamples(Batched, Mixture):
    """A split's samples, with their first ``num_neighbors`` neighbors. Padding is not scored."""

    def __init__(self, split: Split, num_neighbors: int, sees_padding: SeesPadding) -> None:
        ranges: list[Any] = split.sampling  # The mixture only needs their lengths, to order the samples.
        super().__init__(ranges)
        self.split, self._num_neighbors, self._sees_padding = split, num_neighbors, sees_padding

    def batch(self, indices: np.ndarray) -> Sample:
        database, samples = self.split.database, self.split.read(indices)
        text, real = (a.reshape(len(indices), -1)[:, : database.seq_length + 1] for a in (samples.tokens, samples.mask))
        arrays = {"input_ids": text[:, :-1].copy(), "labels": np.where(real[:, 1:], text[:, 1:], IGNORE)}
        arrays["attention_mask"] = visible_text(real[:, :-1].copy(), self._sees_padding)
        if self._num_neighbors:
            found = retrieve(database, samples.neighbors[..., : self._num_neighbors])
            arrays["neighbor_tokens"] = found.tokens
            arrays["neighbor_mask"] = visible_neighbors(found.mask, self._sees_padding)
        return arrays


class _UnseenSamples:
    """The validation samples that hold any unseen text. The chunks of seen documents are not scored."""

    def __init__(self, samples: RetroSamples, seen: list[list[int]]) -> None:
        self._samples = samples
        self._seen = {(dataset, document): "seen" for dataset, ids in enumerate(seen) for document in ids}
        chunks = map(samples.split.chunk_documents, range(len(samples)))
        fair = [
            any(are_unseen(dataset, chunk, self._seen) for chunk in documents[:-1]) for dataset, documents in chunks
        ]
        self._numbers = np.flatnonzero(fair)

    def __len__(self) -> int:
        return len(self._numbers)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        split, number = self._samples.split, int(self._numbers[index])
        sample = self._samples.sample(number, rng)
        seen = np.repeat(list(map(bool, seen_chunks(split, number, self._seen))), split.database.chunk_length)
        return sample | {"labels": np.where(seen[1 : split.database.seq_length + 1], IGNORE, sample["labels"])}


def _at_length(database: ChunkDatabase, seq_length: int | None) -> ChunkDatabase:
    return database if seq_length in (None, database.seq_length) else open_database(database.path, seq_length)


class RetroLM(Objective):
    """Next-token prediction on the ``RetroInspector`` in ``task``. A Retro also reads each chunk's neighbors.

    Validation reports a Retro's loss with its neighbors as "val_loss", and without them as "val_loss_off".
    """

    def __init__(self, task: Task) -> None:
        data = valid = _at_length(database_of("data", task.data, "wb.build_retro(corpus, out)"), task.config.seq_length)
        if task.valid is not None:
            valid = _at_length(database_of("valid", task.valid, "data.neighbors_for(corpus, out)"), data.seq_length)
        super().__init__(replace(task, data=data, config=replace(task.config, seq_length=data.seq_length)))
        if not self.model.causal:
            raise InvalidValue(f"kind={self.model.kind!r} cannot train on Retro samples; use 'retro' or 'gpt'.")
        self.tokenizer, self.vocab_size = data.tokenizer, data.tokenizer.vocab_size
        if task.tokenizer is not None:
            check_tokenizer(data, "The model", task.tokenizer)
        check_tokenizer(valid, f"A model for {data.path}", self.tokenizer)
        if self.model.kind == "retro":
            self.model = self._fitted(self.model, data, valid)
        count = self.model.num_neighbors if self.model.kind == "retro" else 0
        self.train = RetroSamples(data.train, count, task.sees_padding)
        validating = task.valid is not None or (task.valid_fraction > 0 and "valid" in data.splits)
        self._held_out, self.valid = valid, []  # type: ignore[assignment]
        if validating:
            samples = RetroSamples(valid.split("valid"), count, task.sees_padding)
            self.valid = _UnseenSamples(samples, task.left_out["valid"]) if task.left_out else samples
        self.inputs = {"data": data.fingerprint, "valid": valid.fingerprint if validating else None}

    @staticmethod
    def _fitted(model: ModelConfig, data: ChunkDatabase, valid: ChunkDatabase) -> ModelConfig:
        if model.num_neighbors == ModelConfig.num_neighbors:  # Lower the default if the data stores fewer.
            model = model.replace(num_neighbors=min(model.num_neighbors, data.num_neighbors))
        model = model.replace(chunk_length=model.chunk_length or data.chunk_length)
        for database in (data, valid):
            check_chunks(database, "The model", model)
            check_neighbor_count(database, model.num_neighbors)
        return model

    def find_leaks(self, ancestors: History) -> LeftOut:
        """Only validation documents are dropped, because the Retro folder fixes the training samples."""
        if not len(self.valid):
            return {}
        split = self._held_out.split("valid")
        seen, held_out = set(seen_documents(split, [ancestors])), split.documents()
        if self._held_out is not self.text:
            for dataset, ids in enumerate(near_copies(held_out, self.documents())):
                seen.update((dataset, document) for document in ids.tolist())
        datasets = [sorted(each for dataset, each in seen if dataset == number) for number in range(len(held_out))]
        return {"valid": datasets} if seen else {}

    def is_frozen(self, name: str) -> bool:
        return bool(self.config.freeze_base) and not is_retrieval_tensor(name)

    def lr_factor(self, name: str) -> float:
        """Gates need a rate that would destroy any other weight, so beside those they keep their own."""
        is_gate = self.model.shares_attention and is_retrieval_tensor(name)
        return GATE_LR / self.config.lr if is_gate and self.config.lr and not self.config.freeze_base else 1.0

    def prepare(self, batch: Batch) -> Batch:
        check_ids(batch, self.vocab_size)
        padded = (~batch["attention_mask"]).any(1) | self.fixed_shapes
        return super().prepare(batch) | {"padded_rows": padded.nonzero()}

    def forward(self, engine: Engine, batch: Batch, *carried: Tensor) -> Outputs | Tensor | tuple[Tensor, ...]:
        # Without a mask, attention uses its fastest kernel. A tensor's length is known without waiting for the GPU.
        model, real = engine.model, batch["attention_mask"] if len(batch["padded_rows"]) else None
        hidden = model.embedding(batch["input_ids"], attention_mask=real) if engine.first else carried[0]
        if "neighbor_tokens" not in batch:
            passed_on = hidden = model.run_layers(hidden, real)
        else:
            neighbors = model.embed_neighbors(batch["neighbor_tokens"]) if engine.first else carried[1]
            if self.model.shares_attention and self.config.freeze_base:  # They have passed no weight that is trained.
                neighbors = neighbors.detach()
            hidden, _ = passed_on = model.run_stage(hidden, neighbors, real, batch["neighbor_mask"])
        return {"loss": engine.token_loss(hidden, batch["labels"])} if engine.last else passed_on

    def evaluate(self, engine: Engine, batches: list[Batch]) -> Metrics:
        metrics = super().evaluate(engine, batches)
        if self.model.kind == "retro":
            bare = [{name: value for name, value in batch.items() if name not in _NEIGHBORS} for batch in batches]
            metrics |= {f"{name}_off": value for name, value in super().evaluate(engine, bare).items()}
        return metrics
