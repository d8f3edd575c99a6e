"""The base class of every format's writer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.checkpoints.pieces import Piece, Shape
from workbench.checkpoints.source import Source
from workbench.errors import InvalidValue
from workbench.models import ModelConfig, split_problem, tensor_specs

_ALIGNMENT = 64
_USUAL_CONTEXT = 2048  # What transformers assumes for a Llama.


@dataclass(frozen=True)
class Target:
    """What the user asked a conversion for. These fields are part of its stored plan."""

    tp: int
    pp: int
    dtype: torch.dtype | None  # None keeps each tensor's type.
    core: bool  # Whether to write Megatron Core's tensor names.


def with_context(config: ModelConfig, source: Source) -> ModelConfig:
    """Give a rotary model the ``max_positions`` that other programs need: at least the length that it trained on."""
    if config.positions != "rotary":
        return config
    trained = (source.info.state or {}).get("train_config", {}).get("seq_length") or 0
    return config.replace(max_positions=max(config.max_positions or 0, trained) or _USUAL_CONTEXT)


class Scratch:
    """A reusable buffer for tensors. Fresh memory would cost a page fault for every page."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)

    def empty(self, *kinds: tuple[Shape, torch.dtype]) -> list[torch.Tensor]:
        """Return an empty tensor for each (shape, dtype). The next call reuses their memory."""
        starts = [0]
        for shape, dtype in kinds:
            starts.append(starts[-1] + -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        if len(self.memory) < starts[-1]:
            self.memory = np.empty(starts[-1], np.uint8)
        # Each tensor gets its own storage, because torch.save writes whole storages.
        return [
            torch.frombuffer(self.memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape)
            if all(shape)
            else torch.empty(shape, dtype=dtype)
            for (shape, dtype), start in zip(kinds, starts, strict=False)
        ]


class Writer(ABC):
    """Writes a source in one format. The constructor refuses what the format cannot hold, before any file is written.

    ``config`` is the model as it will be stored, with the vocabulary padded for the target.
    """

    has_layout = True  # Whether the format stores tensor-parallel and pipeline shards.
    keeps_optimizer = False  # Whether it keeps the optimizer state of a source in the same format.
    needs_tokenizer = False  # Whether a ``vocab_file`` is copied into the result, if the source has no tokenizer.

    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        if problem := split_problem(config, target.tp, target.pp):
            raise InvalidValue(f"tp={target.tp}, pp={target.pp} is not possible: {problem}; choose other sizes.")
        self.source, self.config, self.target = source, config, target
        self.specs = tensor_specs(config)
        self.names = list({**self.specs, **source.pieces} if self.keeps_optimizer else self.specs)  # What is written.
        self.notes: list[str] = []  # Warnings about the result.
        self.summary: dict[str, Any] = {}  # What the manifest says about the result.
        self.reset_buffers()

    def reset_buffers(self) -> None:
        """One buffer is for reading a tensor, and the other is for assembling tensors as the format stores them."""
        self.scratch, self.assembly = Scratch(), Scratch()

    @abstractmethod
    def shard_name(self, stage: int, rank: int) -> str:
        """Return the relative path of the weights of one pipeline stage and tensor-parallel rank."""

    @abstractmethod
    def write_shard(self, stage: int, rank: int, file: Path) -> None: ...

    @abstractmethod
    def finish(self, folder: Path) -> Source:
        """Write the remaining files into the folder that holds the shards, and open it. It has no manifest yet."""

    def dtype(self, name: str) -> torch.dtype:
        stored = self.source.dtype(name)
        return (self.target.dtype or stored) if name in self.specs and stored.is_floating_point else stored

    def read(self, name: str, offsets: Shape, sizes: Shape) -> torch.Tensor:
        """Return a block of a target tensor. Its values are valid only until the next read."""
        (block,) = self.scratch.empty((sizes, self.dtype(name)))
        return self.source.read_into(name, block, offsets, self.config)

    def piece(self, name: str, offsets: Shape, sizes: Shape) -> Piece:
        return Piece(offsets, sizes, self.dtype(name), partial(self.read, name, offsets, sizes))

    def size(self) -> int:
        """Estimate how many bytes the result takes."""
        return sum(math.prod(self.source.shape(name)) * self.dtype(name).itemsize for name in self.names)
