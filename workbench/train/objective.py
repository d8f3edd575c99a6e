"""An objective supplies the samples and the loss. The loop supplies data order, devices, optimizer and logging."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from workbench.checkpoints.history import History, SeesPadding
from workbench.corpus import Blend, Corpus, Tokenizer, as_blend
from workbench.corpus.duplicates import Documents
from workbench.corpus.samples import IGNORE, Samples
from workbench.corpus.splitting import SplitRecord
from workbench.database import ChunkDatabase, HasDatabase
from workbench.errors import InvalidValue
from workbench.models import ModelConfig
from workbench.train.config import TrainConfig

if TYPE_CHECKING:
    from workbench.train.engine import Engine

Batch = dict[str, Tensor]
"""A micro-batch: the samples' stacked arrays, plus "sample" (their numbers) and "real". "real" is false for the rows
that pad the last validation batch, which must not be scored."""

Outputs = dict[str, Tensor]

Metrics = dict[str, tuple[Tensor | float, Tensor | float]]
"""Name -> (sum, count) over one replica's samples. The loop logs the sum of sums over the sum of counts."""

LeftOut = dict[str, list[list[int]]]
"""For "train" and "valid": the ids, for each dataset, of the documents that are dropped to prevent leakage."""

_SEQ_LENGTH = 128


@dataclass(frozen=True)
class Task:
    """What was passed to ``Trainer``. ``tokenizer`` is that of the checkpoint which the run starts from, if known."""

    model: ModelConfig
    data: Any
    valid: Any
    valid_fraction: float
    config: TrainConfig
    tokenizer: Tokenizer | None = None
    sees_padding: SeesPadding = "nowhere"  # Where that checkpoint attended to padding in training.
    left_out: LeftOut = field(default_factory=dict)


class Objective(ABC):
    """The samples and the loss of a run. Subclass it, and pass the class as ``Trainer(..., objective=)``.

    The constructor gets the trainer's arguments as ``task``, and should refuse bad input. It sets ``train``, ``valid``,
    ``vocab_size`` and ``inputs``, and may change ``model`` and ``config``. The objective is created in the calling
    process, and then pickled to every rank. Only ``forward`` has no default.
    """

    train: Samples
    valid: Samples  # Without samples, the run is not validated.
    vocab_size: int
    inputs: dict[str, Any]  # The data's fingerprints and the objective's settings. They must match on resuming.
    tokenizer: Tokenizer | None = None  # It is saved with each checkpoint.
    per_token = True  # Whether "loss" is in nats per token, and so gives bits per token and perplexity.
    fixed_shapes = False  # The worker sets it on a device that compiles each new shape. ``prepare`` should then pad.
    scored_share = 1.0  # The share of positions that reach the head, for estimates of memory and FLOPs.

    def __init__(self, task: Task) -> None:
        self.model, self.left_out = task.model, task.left_out
        self.seq_length = task.config.seq_length or min(_SEQ_LENGTH, task.model.context_length or _SEQ_LENGTH)
        self.config = replace(task.config, seq_length=self.seq_length)
        # Unless a subclass narrows it to one side of a split, all the text that was given counts as trained on.
        data = task.data.database if isinstance(task.data, HasDatabase) else task.data
        self.text = data if isinstance(data, Corpus | Blend | ChunkDatabase) else None

    def documents(self) -> list[Documents]:
        """The training text, which the checkpoints record."""
        if isinstance(self.text, ChunkDatabase):
            return self.text.train.documents()
        return [] if self.text is None else documents_of(self.text)

    @property
    def split_records(self) -> list[SplitRecord]:
        """The splits that the training text came from, which the checkpoints also record."""
        if isinstance(self.text, ChunkDatabase):
            return list(filter(None, self.text.train.records))
        parts = () if self.text is None else as_blend(self.text).parts.values()
        return [corpus.split_record for corpus, _ in parts if corpus.split_record]

    def find_leaks(self, ancestors: History) -> LeftOut:
        """The documents to drop, so that no validation text is trained on, by this run or by its ``ancestors``.

        The trainer then creates the objective again, with the result as ``task.left_out``.
        """
        return {}

    @property
    def tokens_per_step(self) -> int:
        return self.config.global_batch_size * self.seq_length

    def prepare(self, batch: Batch) -> Batch:
        """Preprocess the micro-batch ``batch`` on the CPU. Work that would block a GPU, like nonzero, belongs here."""
        if "labels" in batch:
            batch["labels"][~batch["real"]] = IGNORE
        return batch

    @abstractmethod
    def forward(self, engine: Engine, batch: Batch, *carried: Tensor) -> Outputs | Tensor | tuple[Tensor, ...]:
        """Run the micro-batch ``batch`` through ``engine.model``, which is one pipeline stage.

        The last stage returns a dict of sums over the micro-batch's targets, "loss" among them. An earlier stage
        returns the tensors that the next receives as ``carried``; their shapes may not change between steps.
        """

    def count(self, batch: Batch) -> Tensor:
        """The number of targets in ``batch``. Losses and metrics are divided by the total of these."""
        return (batch["labels"] != IGNORE).sum() if "labels" in batch else batch["real"].sum()

    def _count_all(self, batches: list[Batch]) -> Tensor:
        return torch.stack([self.count(batch) for batch in batches]).sum()

    def train_step(self, engine: Engine, batches: list[Batch]) -> Metrics:
        """Run this replica's ``batches`` through ``engine``, for the gradient of the global batch's mean loss."""
        count = self._count_all(batches)
        outputs = engine.forward_backward(batches, weight=1 / engine.sum_over_replicas(count).clamp(min=1))
        return _totals(outputs, count)

    def evaluate(self, engine: Engine, batches: list[Batch]) -> Metrics:
        """Run validation ``batches`` through ``engine``. Metrics get the prefix "val_"; "loss" picks the best step."""
        return _totals(engine.forward(batches), self._count_all(batches))

    def is_frozen(self, name: str) -> bool:
        """Whether the weight called ``name`` is excluded from training."""
        return False

    def lr_factor(self, name: str) -> float:
        """The learning rate of the weight called ``name``, as a multiple of the run's."""
        return 1.0


def check_ids(batch: Batch, vocab_size: int) -> None:
    """Refuse ids beyond the vocabulary, which a tensor-parallel embedding would silently turn into zeros."""
    for name in batch.keys() & {"input_ids", "labels", "neighbor_tokens", "query_ids", "context_ids"}:
        if (largest := int(batch[name].numpy().max())) >= vocab_size:
            raise InvalidValue(
                f"One of the samples {batch['sample'].tolist()} holds id {largest}, outside the vocabulary of "
                f"{vocab_size:,}; open the corpus with the tokenizer that wrote it."
            )


def documents_of(data: Corpus | Blend) -> list[Documents]:
    return [Documents.of(corpus) for corpus, _ in as_blend(data).parts.values()]


def _totals(outputs: list[Outputs], count: Tensor) -> Metrics:
    names = outputs[0] if outputs else ()
    return {name: (torch.stack([output[name] for output in outputs]).sum(), count) for name in names}
