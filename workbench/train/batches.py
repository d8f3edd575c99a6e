"""Data loading: which samples each step reads, and prefetching them to the device."""

import itertools
import math
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from workbench.corpus.samples import Batched, Samples, shuffled, training_order
from workbench.train.config import TrainConfig
from workbench.train.objective import Batch, Objective

Arrays = dict[str, np.ndarray]

_TRAIN, _VALID = 0, 1  # Part of each sample's random seed.
_TOKENS_AT_ONCE = 1 << 14  # Small batches are read several at a time, which is much faster than one by one.


def _stack(samples: Samples, indices: np.ndarray, seeds: list[tuple[int, ...]]) -> Arrays:
    if isinstance(samples, Batched):
        return dict(samples.batch(indices), sample=indices)
    rows = [samples.sample(int(i), np.random.default_rng(seed)) for i, seed in zip(indices, seeds, strict=True)]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} | {"sample": indices}


def _positions(config: TrainConfig, number: int, rows: slice) -> np.ndarray:
    """The positions of these rows of batch ``number``, counted from the start of the data order."""
    return number * config.global_batch_size + np.arange(config.global_batch_size)[rows]


def _train_batches(samples: Samples, config: TrainConfig, steps: range, rows: slice) -> list[Arrays]:
    positions = np.concatenate([_positions(config, step - 1, rows) for step in steps])
    indices = training_order(samples, positions, config.seed)
    arrays = _stack(samples, indices, [(config.seed, _TRAIN, position) for position in positions.tolist()])
    arrays["real"] = np.ones(len(indices), bool)
    size = len(indices) // len(steps)
    return [{name: array[at : at + size] for name, array in arrays.items()} for at in range(0, len(indices), size)]


def train_batch(samples: Samples, config: TrainConfig, step: int, rows: slice = slice(None)) -> Arrays:
    """Rows of a step's global batch. They depend on the seed and the step alone."""
    return _train_batches(samples, config, range(step, step + 1), rows)[0]


def _valid_count(samples: Samples, config: TrainConfig) -> int:
    return min(len(samples), config.val_samples or len(samples))


def valid_batch(samples: Samples, config: TrainConfig, number: int, rows: slice = slice(None)) -> Arrays:
    """Rows of a validation batch, the same for every seed. The last batch is padded with rows that are not ``real``."""
    positions = _positions(config, number, rows)
    indices = shuffled(positions, len(samples), 0)
    batch = _stack(samples, indices, [(0, _VALID, index) for index in indices])
    return batch | {"real": positions < _valid_count(samples, config)}


def _ignore_sigterm(_: int) -> None:
    """A job scheduler sends SIGTERM to every process, but the rank needs its loaders until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@dataclass
class Loader:
    """Yields one replica's ``rows`` of each global batch, as a list of micro-batches on the device."""

    objective: Objective
    rows: slice
    micro_batch_size: int
    device: torch.device

    def train(self, steps: range) -> Iterator[list[Batch]]:
        return self._load(True, steps)

    def valid(self, limit: int | None = None) -> Iterator[list[Batch]]:
        config = self.objective.config
        count = math.ceil(_valid_count(self.objective.valid, config) / config.global_batch_size)
        return self._load(False, range(count)[:limit])

    def _read(self, training: bool, numbers: range) -> list[list[Batch]]:
        objective, size = self.objective, self.micro_batch_size
        if training:
            batches = _train_batches(objective.train, objective.config, numbers, self.rows)
        else:
            batches = [valid_batch(objective.valid, objective.config, number, self.rows) for number in numbers]
        return [
            [
                objective.prepare({name: torch.from_numpy(array[at : at + size]) for name, array in arrays.items()})
                for at in range(0, len(arrays["real"]), size)
            ]
            for arrays in batches
        ]

    def _load(self, training: bool, numbers: range) -> Iterator[list[Batch]]:
        workers = self.objective.config.loader_workers
        if workers is None:
            workers = 2 if self.device.type != "cpu" and sys.platform == "linux" else 0  # Forking is unsafe on macOS.
        count = max(1, _TOKENS_AT_ONCE // self.objective.tokens_per_step)
        loader = DataLoader(
            cast(Dataset, numbers),
            batch_size=None,
            sampler=(slice(start, start + count) for start in range(0, len(numbers), count)),
            collate_fn=partial(self._read, training),  # It gets a slice of the numbers, in a loader process.
            num_workers=workers,
            pin_memory=self.device.index is not None,
            worker_init_fn=_ignore_sigterm,
            multiprocessing_context="fork" if workers else None,  # Spawn cannot import a class from a notebook.
        )
        for batches in itertools.chain.from_iterable(loader):
            yield [{name: value.to(self.device, non_blocking=True) for name, value in b.items()} for b in batches]
